"""The forward kernel: a block keeps a tile of queries and streams their keys and values past it.

As in FlashAttention-3, each tile's softmax runs while the tensor cores multiply the previous tile's
weights by its values, and then while they serve the other warpgroups.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32

from pallas_kernels import _pipeline
from pallas_kernels._pipeline import (
    LOG2_E,
    MATRIX,
    PER_ROW,
    WARPGROUP_ROWS,
    Index,
    Queue,
    along_rows,
    product,
    span,
    swizzled,
)
from pallas_kernels._streaming import MULTIPROCESSORS, Ref
from pallas_kernels.flash_attention._walk import Walk, load_spans, locate_block, whole_swizzles
from pallas_kernels.flash_attention.masks import Spans
from pallas_kernels.flash_attention.tiles import Tiles

_FEWEST_WAVES = 4  # of blocks, for the multiprocessors to finish together


@functools.partial(jax.jit, static_argnames=("scale", "tiles"))
def attend(
    q: Float[Array, "batch length heads head_dim"],
    k: Float[Array, "batch kv_length kv_heads head_dim"],
    v: Float[Array, "batch kv_length kv_heads head_dim"],
    keys_of_query: Spans,
    scale: float,
    tiles: Tiles,
) -> tuple[Float[Array, "batch length heads head_dim"], Float32[Array, "batch heads length"]]:
    batch, length, heads, head_dim = q.shape
    q, k, v = map(whole_swizzles, (q, k, v))
    query_tiles = pl.cdiv(length, tiles.queries)
    heads_per_block = _heads_per_block(heads, batch * query_tiles, tiles.heads)
    warpgroups = tiles.warpgroups
    kv_queue = Queue.of(swizzled((tiles.stages, tiles.keys, head_dim), q.dtype), readers=warpgroups)
    output, lse = _pipeline.kernel(
        _kernel(scale, tiles, heads_per_block),
        blocks=batch * query_tiles * heads // heads_per_block,
        warpgroups=warpgroups,
        out_type=(
            jax.ShapeDtypeStruct(q.shape, q.dtype),
            jax.ShapeDtypeStruct((batch, heads, query_tiles * tiles.queries), jnp.float32),
        ),
        scratch={
            "queries": Queue.of(
                swizzled((1, tiles.queries, head_dim), q.dtype), readers=warpgroups
            ),
            "keys": kv_queue,
            "values": kv_queue,
            "staging": swizzled((warpgroups, WARPGROUP_ROWS, head_dim), q.dtype),
            "baton": plgpu.Barrier(num_barriers=warpgroups),
        },
    )(
        q,
        k,
        v,
        *keys_of_query.padded(tiles.queries),
        keys_of_query.tile_ranges(tiles.queries, tiles.keys),
    )
    return output[:, :length], lse[..., :length]


def _heads_per_block(heads: int, tiles_per_head: int, limit: int) -> int:
    affordable = heads * tiles_per_head // (_FEWEST_WAVES * MULTIPROCESSORS)
    return max((n for n in range(1, min(limit, affordable) + 1) if heads % n == 0), default=1)


class _Softmax(NamedTuple):
    """The running state of each row, in base 2."""

    peak: Float32[Array, " rows"]
    total: Float32[Array, " rows"]

    @classmethod
    def empty(cls) -> "_Softmax":
        # A finite peak spares rows that have seen nothing yet from computing inf - inf.
        starts = float(jnp.finfo(jnp.float32).min), 0.0
        rows = (jnp.full(WARPGROUP_ROWS, start, jnp.float32) for start in starts)
        return cls(*(plgpu.layout_cast(each, PER_ROW) for each in rows))

    def add(self, scores: Array, scale: float) -> tuple["_Softmax", Array, Array]:
        """The new state, these scores' weights, and the factor that corrects earlier weights."""
        peak = jnp.maximum(self.peak, scores.max(axis=1) * (scale * LOG2_E))
        weights = jnp.exp2(scores * (scale * LOG2_E) - along_rows(peak, scores))
        correction = jnp.exp2(self.peak - peak)
        return _Softmax(peak, self.total * correction + weights.sum(axis=1)), weights, correction

    def normalize(self, output: Array) -> Array:
        return output * along_rows(jnp.where(self.total == 0, 0.0, 1 / self.total), output)

    def lse(self) -> Array:
        return self.peak * (1 / LOG2_E) + jnp.log(self.total)


class _Turns(NamedTuple):
    """Passes the right to start matmuls round the warpgroups. Each must take as many turns."""

    baton: Ref
    warpgroup: Array
    enabled: bool

    def open(self) -> None:
        if self.enabled:
            pl.when(self.warpgroup == 0)(lambda: plgpu.barrier_arrive(self.baton.at[0]))

    @contextmanager
    def take(self) -> Iterator[None]:
        if self.enabled:
            plgpu.barrier_wait(self.baton.at[self.warpgroup])
        yield
        if self.enabled:
            plgpu.barrier_arrive(self.baton.at[lax.rem(self.warpgroup + 1, self.baton.shape[0])])

    def close(self) -> None:
        if self.enabled:
            pl.when(self.warpgroup == 0)(lambda: plgpu.barrier_wait(self.baton.at[0]))


def _kernel(scale: float, tiles: Tiles, heads_per_block: int) -> Callable[..., None]:
    def flash_attention_forward(
        q_ref: Ref,
        k_ref: Ref,
        v_ref: Ref,
        start_ref: Ref,
        stop_ref: Ref,
        ranges_ref: Ref,
        output_ref: Ref,
        lse_ref: Ref,
        *,
        queries: Queue,
        keys: Queue,
        values: Queue,
        staging: Ref,
        baton: Ref,
    ) -> None:
        batch, _, heads, head_dim = q_ref.shape
        query_tiles = ranges_ref.shape[1]
        row, head_set, rank = locate_block(batch, heads // heads_per_block, query_tiles)
        query_tile = query_tiles - 1 - rank  # under a causal mask, the last sees most
        first_head = head_set * heads_per_block
        walk = Walk.load(ranges_ref, row, query_tile)
        steps = walk.end - walk.first
        # A head takes at least one step, so a block with nothing to see attends for no head.
        attending_heads = jnp.where(steps > 0, heads_per_block, 0)
        queues = queries, keys, values

        def load() -> None:
            @pl.loop(0, attending_heads)
            def load_head(nth: Array) -> None:
                head = first_head + nth
                kv_head = lax.div(head, heads // k_ref.shape[2])

                def fill(queue: Queue, ref: Ref, step: Index) -> None:
                    source = ref.at[row, span(walk.first + step, tiles.keys), kv_head]
                    queue.fill(nth * steps + step, source)

                fill(keys, k_ref, 0)
                queries.fill(nth, q_ref.at[row, span(query_tile, tiles.queries), head])

                @pl.loop(1, steps)
                def load_step(step: Array) -> None:
                    fill(keys, k_ref, step)
                    fill(values, v_ref, step - 1)

                fill(values, v_ref, steps - 1)

            for queue in queues:
                queue.close()

        def compute(warpgroup: Array) -> None:
            turns = _Turns(baton, warpgroup, tiles.take_turns)
            for opening in (*queues, turns):
                opening.open()
            positions = span(query_tile * tiles.warpgroups + warpgroup)
            spans = load_spans((start_ref, stop_ref), row, positions)
            scores_type = plgpu.ACC((WARPGROUP_ROWS, tiles.keys))
            output_type = plgpu.ACC((WARPGROUP_ROWS, head_dim))

            def write(nth: Array, softmax: _Softmax, output: Array) -> None:
                destination = output_ref.at[row, positions, first_head + nth]
                _pipeline.store((softmax.normalize(output), staging.at[warpgroup], destination))
                lse_ref[row, first_head + nth, positions] = softmax.lse()

            def attend_head(nth: Array, output: Ref) -> None:
                base = nth * steps
                [all_queries] = queries.wait(nth)

                def add_values(step: Index, weights: Array) -> None:
                    plgpu.wgmma(output, weights, *values.wait(base + step))

                def advance(
                    step: Index, softmax: _Softmax, previous: Array | None, scores_ref: Ref
                ) -> tuple[_Softmax, Array]:
                    [key_tile] = keys.wait(base + step)
                    with turns.take():
                        plgpu.wgmma(scores_ref, all_queries.at[span(warpgroup)], key_tile.T)
                        if previous is not None:
                            add_values(step - 1, previous)
                    scores = product(scores_ref, still_running=int(previous is not None))
                    keys.release(base + step)
                    softmax, weights, correction = walk.with_mask(
                        functools.partial(softmax.add, scale=scale),
                        scores,
                        walk.first + step,
                        lambda: spans,
                    )
                    if previous is not None:
                        so_far = product(output, still_running=0)
                        values.release(base + step - 1)
                        output[...] = so_far * along_rows(correction, so_far)
                    return softmax, weights.astype(q_ref.dtype)

                def take_step(step: Index, carry: tuple) -> tuple[_Softmax, Array]:
                    return pl.run_scoped(functools.partial(advance, step, *carry), scores_type)

                first = take_step(0, (_Softmax.empty(), None))
                softmax, weights = lax.fori_loop(1, steps, take_step, first)
                queries.release(nth)
                add_values(steps - 1, weights)
                unnormalized = product(output, still_running=0)
                values.release(base + steps - 1)
                write(nth, softmax, unnormalized)

            @pl.loop(0, attending_heads)
            def compute_head(nth: Array) -> None:
                pl.run_scoped(functools.partial(attend_head, nth), output_type)

            @pl.loop(attending_heads, heads_per_block)
            def skip_head(nth: Array) -> None:
                zeros = plgpu.layout_cast(jnp.zeros(output_type.shape, jnp.float32), MATRIX)
                write(nth, _Softmax.empty(), zeros)

            turns.close()
            plgpu.wait_smem_to_gmem(0)

        _pipeline.specialize(tiles.warpgroups, compute, load)

    return flash_attention_forward
