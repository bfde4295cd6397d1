"""The backward kernel: a block keeps a tile of keys and streams the queries that see them past it.

Scores are held transposed, keys by queries, so dk and dv sum in registers over all the query heads
of a group. Each block adds its share of dq to an fp32 array. That takes five matmuls a tile where a
second kernel for dq would make it seven, but leaves the order of dq's sum to the hardware.

A tile of dq needs both warpgroups' scores. It is computed a step late, so that they need not keep
in step, and one can use the tensor cores during the other's softmax.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32

from pallas_kernels import _pipeline
from pallas_kernels._pipeline import (
    LOG2_E,
    PER_COLUMN,
    WARPGROUP_ROWS,
    Queue,
    product,
    span,
    swizzled,
)
from pallas_kernels._streaming import Ref
from pallas_kernels.flash_attention._walk import Walk, load_spans, locate_block, whole_swizzles
from pallas_kernels.flash_attention.masks import Spans, pad_to_multiple

_WARPGROUPS = 2
_KEYS = _WARPGROUPS * WARPGROUP_ROWS
_STAGES = 2
_DQ_SHARE = (WARPGROUP_ROWS, WARPGROUP_ROWS)  # each warpgroup's half of a tile of dq


@functools.partial(jax.jit, static_argnames="scale")
def gradients(
    q: Float[Array, "batch length heads head_dim"],
    k: Float[Array, "batch kv_length kv_heads head_dim"],
    v: Float[Array, "batch kv_length kv_heads head_dim"],
    queries_of_key: Spans,
    output: Float[Array, "batch length heads head_dim"],
    lse: Float32[Array, "batch heads length"],
    d_output: Float[Array, "batch length heads head_dim"],
    d_lse: Float32[Array, "batch heads length"] | None,
    scale: float,
) -> tuple[Array, Array, Array]:
    batch, length, _, head_dim = q.shape
    _, kv_length, kv_heads, _ = k.shape
    queries = _KEYS * WARPGROUP_ROWS // head_dim

    # d_scores = weights * (d_weights + offset), and the matmul for d_weights does the addition.
    offset = -(output.astype(jnp.float32) * d_output.astype(jnp.float32)).sum(axis=3).mT
    if d_lse is not None:
        offset += d_lse
    lse_base_2 = jnp.where(lse == -jnp.inf, 0, lse * LOG2_E)
    per_query = (pad_to_multiple(each, queries, axis=2) for each in (lse_base_2, offset))

    q, k, v, d_output = map(whole_swizzles, (q, k, v, d_output))
    # XLA would write all layers' constant zeros at once, and hold them.
    zero = 0 * jnp.nan_to_num(d_output[0, 0, 0, 0].astype(jnp.float32))
    dq_ref = jax.new_ref(jnp.full(q.shape, zero))
    kv_tile = swizzled((1, _KEYS, head_dim), q.dtype)
    query_tiles = swizzled((_STAGES, queries, head_dim), q.dtype)
    query_numbers = plgpu.SMEM((_STAGES, queries), jnp.float32)
    dk, dv = _pipeline.kernel(
        _kernel(scale, queries),
        blocks=batch * kv_heads * pl.cdiv(kv_length, _KEYS),
        warpgroups=_WARPGROUPS,
        out_type=(jax.ShapeDtypeStruct(k.shape, k.dtype),) * 2,
        scratch={
            "resident": Queue.of(kv_tile, kv_tile, readers=_WARPGROUPS),
            "streamed": Queue.of(
                query_tiles, query_tiles, query_numbers, query_numbers, readers=_WARPGROUPS
            ),
            "exchange": swizzled((2, _KEYS, queries), q.dtype),
            "meeting": plgpu.Barrier(num_arrivals=_WARPGROUPS),
            "staging": swizzled((_WARPGROUPS, *_DQ_SHARE), jnp.float32),
        },
    )(
        q,
        k,
        v,
        d_output,
        *per_query,
        *queries_of_key.padded(_KEYS),
        queries_of_key.tile_ranges(_KEYS, queries),
        dq_ref,
    )
    dq = (jax.freeze(dq_ref)[:, :length] * scale).astype(q.dtype)
    return dq, dk[:, :kv_length], dv[:, :kv_length]


def _along_columns(ref: Ref, like: Array) -> Array:
    return _pipeline.along_columns(plgpu.load(ref, layout=PER_COLUMN), like)


def _kernel(scale: float, queries: int) -> Callable[..., None]:
    def flash_attention_backward(
        q_ref: Ref,
        k_ref: Ref,
        v_ref: Ref,
        d_output_ref: Ref,
        lse_ref: Ref,
        offset_ref: Ref,
        start_ref: Ref,
        stop_ref: Ref,
        ranges_ref: Ref,
        dq_ref: Ref,
        dk_ref: Ref,
        dv_ref: Ref,
        *,
        resident: Queue,
        streamed: Queue,
        exchange: Ref,
        meeting: Ref,
        staging: Ref,
    ) -> None:
        batch, _, kv_heads, head_dim = k_ref.shape
        group = q_ref.shape[2] // kv_heads
        row, kv_head, key_tile = locate_block(batch, kv_heads, ranges_ref.shape[1])
        dq_height = queries // WARPGROUP_ROWS  # of a tile, in shares
        walk = Walk.load(ranges_ref, row, key_tile)
        steps = (walk.end - walk.first) * group

        def tile_and_head(step: Array) -> tuple[Array, Array]:
            return walk.first + lax.div(step, group), kv_head * group + lax.rem(step, group)

        def load() -> None:
            resident.fill(
                0, *(ref.at[row, span(key_tile, _KEYS), kv_head] for ref in (k_ref, v_ref))
            )

            @pl.loop(0, steps)
            def load_step(step: Array) -> None:
                tile, head = tile_and_head(step)
                positions = span(tile, queries)
                streamed.fill(
                    step,
                    *(ref.at[row, positions, head] for ref in (q_ref, d_output_ref)),
                    *(ref.at[row, head, positions] for ref in (lse_ref, offset_ref)),
                )

            streamed.close()
            resident.close()

        def compute(warpgroup: Array) -> None:
            resident.open()
            streamed.open()
            k, v = resident.wait(0)

            def start_dq(dq: Ref, step: Array, half: Array) -> None:
                """The warpgroups split a tile of dq along its longer side."""
                d_scores = exchange.at[step & 1, :, span(lax.rem(half, dq_height))]
                plgpu.wgmma(dq, d_scores.T, k.at[:, span(lax.div(half, dq_height))])

            def add_dq(share: Array, step: Array, half: Array) -> None:
                tile, head = tile_and_head(step)
                rows = span(tile * dq_height + lax.rem(half, dq_height))
                destination = dq_ref.at[row, rows, head, span(lax.div(half, dq_height))]
                _pipeline.store((share, staging.at[half], destination), add=True, when=step >= 0)

            def take_step(dk: Ref, dv: Ref, step: Array) -> None:
                # Addresses derived from this are recomputed each step; hoisted, they would spill.
                half = lax.optimization_barrier(warpgroup)
                own = span(half)
                tile, _ = tile_and_head(step)
                q, d_output, lse, offset = streamed.wait(step)

                def spans() -> Spans:  # read again for each masked tile, for want of registers
                    return load_spans(
                        (start_ref, stop_ref), row, span(key_tile * _WARPGROUPS + half)
                    )

                def softmax(scores: Array) -> Array:
                    return jnp.exp2(scores * (scale * LOG2_E) - _along_columns(lse, scores))

                def differentiate(scores_ref: Ref, d_weights_ref: Ref) -> tuple[Array, Array]:
                    d_weights_ref[...] = _along_columns(offset, d_weights_ref)
                    plgpu.wgmma(scores_ref, k.at[own], q.T)
                    plgpu.wgmma(d_weights_ref, v.at[own], d_output.T)
                    scores = product(scores_ref, still_running=1)
                    weights = walk.with_mask(softmax, scores, tile, spans)
                    d_scores = weights * product(d_weights_ref, still_running=0)
                    return weights.astype(q.dtype), d_scores.astype(q.dtype)

                weights, d_scores = pl.run_scoped(
                    differentiate, *[plgpu.ACC((WARPGROUP_ROWS, queries))] * 2
                )

                plgpu.wgmma(dv, weights, d_output)
                # The other warpgroup came to this meeting when it had read the slot written here.
                plgpu.barrier_wait(meeting)
                exchange[step & 1, own] = d_scores

                def accumulate(dq: Ref) -> None:
                    start_dq(dq, step - 1, half)
                    plgpu.wgmma(dk, d_scores, q)
                    add_dq(product(dq, still_running=1), step - 1, half)  # commits `exchange` too
                    plgpu.barrier_arrive(meeting)
                    plgpu.wgmma_accumulator_load(dk, wait_n=0)  # the last reader of q

                pl.run_scoped(accumulate, plgpu.ACC(_DQ_SHARE))
                streamed.release(step)

            def finish_dq(dq: Ref) -> None:
                plgpu.barrier_wait(meeting)
                start_dq(dq, steps - 1, warpgroup)
                add_dq(product(dq, still_running=0), steps - 1, warpgroup)

            def sum_over_queries(dk: Ref, dv: Ref) -> None:
                plgpu.barrier_arrive(meeting)  # for step -1, whose dq is dropped
                pl.loop(0, steps)(functools.partial(take_step, dk, dv))
                pl.run_scoped(finish_dq, plgpu.ACC(_DQ_SHARE))
                positions = span(key_tile * _WARPGROUPS + warpgroup)
                # The results leave through v's rows, which no other warpgroup reads.
                for ref, total, factor in (dk_ref, dk, scale), (dv_ref, dv, 1.0):
                    result = product(total, still_running=0) * factor
                    _pipeline.store(
                        (result, v.at[span(warpgroup)], ref.at[row, positions, kv_head])
                    )

            pl.run_scoped(sum_over_queries, *[plgpu.ACC((WARPGROUP_ROWS, head_dim))] * 2)
            plgpu.wait_smem_to_gmem(0)
            resident.release(0)

        _pipeline.specialize(_WARPGROUPS, compute, load)

    return flash_attention_backward
