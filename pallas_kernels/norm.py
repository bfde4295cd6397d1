"""RMSNorm and LayerNorm with the residual add. A row stays in registers, so each array crosses HBM
once. A `bias` makes it LayerNorm, which also centres each row.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from pallas_kernels import _streaming
from pallas_kernels._streaming import LANES, MULTIPROCESSORS, THREADS, WARPS, Ref

type Rows = Float[Array, "*batch width"]
type Weight = Float[Array, " width"]

# The backward pass holds x, dy and running sums in fp32, and a thread has 255 registers.
_MAX_VALUES_PER_THREAD = 64
_ROOMY_VALUES_PER_THREAD = 40
_PREFERRED_VALUES_PER_THREAD = 32


def reference(x: Rows, scale: Weight, bias: Weight | None, epsilon: float) -> Rows:
    """The norm of the last axis, computed in fp32 and rounded once to `x.dtype`."""
    normed, _ = _standardized(
        x.astype(jnp.float32), lambda v: v.mean(-1, keepdims=True), bias is not None, epsilon
    )
    scaled = normed * scale.astype(jnp.float32)
    return (scaled if bias is None else scaled + bias).astype(x.dtype)


def unsupported(shape: tuple[int, ...], dtype: DTypeLike) -> str | None:
    """Why the kernels cannot take an `x` of this shape and type, or None if they can."""
    if reason := _streaming.unsupported(shape, dtype):
        return reason
    width = shape[-1]
    if width % LANES:
        return f"width {width} is not a multiple of {LANES}"
    threads = LANES * _most_warps_per_row(width)
    if width > threads * _MAX_VALUES_PER_THREAD:
        return f"width {width} does not fit the registers of the {threads} threads that divide it"
    return None


def forward(
    x: Rows, update: Rows | None, scale: Weight, bias: Weight | None, epsilon: float
) -> tuple[Rows, Rows]:
    """The stream `x + update`, and `reference` of it."""
    _check(x, scale, bias, update=update)
    tile = _Tile.of(x)

    def body(
        x_ref: Ref, update_ref: Ref, scale_ref: Ref, bias_ref: Ref, y_ref: Ref, stream_ref: Ref
    ) -> None:
        index = _streaming.block_index()
        values = tile.load(x_ref.at[index])
        if update_ref is not None:
            # The backward pass sees the rounded sum, so that is what is normalized.
            stream = (values + tile.load(update_ref.at[index])).astype(x.dtype)
            stream_ref[index] = stream
            values = stream.astype(jnp.float32)
        normed, _ = _standardized(values, tile.row_mean, bias is not None, epsilon)
        y = normed * tile.load_weight(scale_ref)
        if bias_ref is not None:
            y += tile.load_weight(bias_ref)
        y_ref[index] = y.astype(x.dtype)

    tiles = jax.ShapeDtypeStruct((tile.count, *tile.shape), x.dtype)
    out_type = tiles, None if update is None else tiles
    kernel = _streaming.kernel(f"{_name(bias)}_forward", body, tile.count, out_type)
    y, stream = kernel(tile.split(x), tile.split(update), scale, bias)
    return x if stream is None else stream.reshape(x.shape), y.reshape(x.shape)


def backward(
    x: Rows, scale: Weight, bias: Weight | None, dy: Rows, dstream: Rows | None, epsilon: float
) -> tuple[Rows, Float32[Array, " width"], Float32[Array, " width"] | None]:
    """The gradients of `reference` for `x`, `scale` and `bias`, with `dstream` added to `x`'s."""
    _check(x, scale, bias, dy=dy, dstream=dstream)
    tile, centred = _Tile.of(x), bias is not None
    sums = 1 + centred
    # Each block writes partial sums, so launch only as many as run at once.
    blocks = min(tile.count, MULTIPROCESSORS * _resident_backward_blocks(tile, centred))

    def body(
        x_ref: Ref, scale_ref: Ref, dy_ref: Ref, dstream_ref: Ref, dx_ref: Ref, *refs: Ref
    ) -> None:
        block, sum_refs, shared_refs = _streaming.block_index(), refs[:sums], refs[sums:]

        def add_tile(turn: Array, totals: list[Array]) -> list[Array]:
            index = turn * blocks + block
            values, upstream = tile.load(x_ref.at[index]), tile.load(dy_ref.at[index])
            normed, inverse_rms = _standardized(values, tile.row_mean, centred, epsilon)
            terms = upstream * normed, upstream
            totals = [total + term for total, term in zip(totals, terms, strict=False)]
            for ref, term in zip(shared_refs, terms, strict=False):
                ref[...] = tile.load(ref) + term
            dnormed = upstream * tile.load_weight(scale_ref)
            if centred:
                dnormed -= tile.row_mean(dnormed)
            dx = (dnormed - normed * tile.row_mean(dnormed * normed)) * inverse_rms
            if dstream_ref is not None:
                dx += tile.load(dstream_ref.at[index])
            dx_ref[index] = dx.astype(x.dtype)
            return totals

        for ref in shared_refs:
            ref[...] = tile.zeros()
        turns = lax.div(tile.count - block + blocks - 1, blocks)
        totals = lax.fori_loop(0, turns, add_tile, [] if shared_refs else [tile.zeros()] * sums)
        for ref, total in zip(sum_refs, totals or map(tile.load, shared_refs), strict=True):
            ref[block] = total

    partials = [jax.ShapeDtypeStruct((blocks, *tile.shape), jnp.float32)] * sums
    out_type = jax.ShapeDtypeStruct((tile.count, *tile.shape), x.dtype), *partials
    scratch = (plgpu.SMEM(tile.shape, jnp.float32),) * sums if tile.sums_in_shared_memory else ()
    kernel = _streaming.kernel(f"{_name(bias)}_backward", body, blocks, out_type, scratch)
    dx, *dweights = kernel(tile.split(x), scale, tile.split(dy), tile.split(dstream))
    dscale, *dbias = (each.sum(axis=(0, 1)) for each in dweights)
    return dx.reshape(x.shape), dscale, dbias[0] if centred else None


def _standardized(
    values: Array, row_mean: Callable[[Array], Array], centred: bool, epsilon: float
) -> tuple[Array, Array]:
    """Rows with a root mean square of one, and the factor that gave it to them."""
    if centred:
        values -= row_mean(values)
    inverse_rms = lax.rsqrt(row_mean(values * values) + epsilon)
    return values * inverse_rms, inverse_rms


def _name(bias: Weight | None) -> str:
    return "rms_norm" if bias is None else "layer_norm"


def _check(x: Rows, scale: Weight, bias: Weight | None, **like_x: Rows | None) -> None:
    if reason := unsupported(x.shape, x.dtype):
        raise ValueError(f"The norm kernels cannot take this input: {reason}.")
    _streaming.check_alike(x, **like_x)
    for name, weight in {"scale": scale, "bias": bias}.items():
        if weight is not None and weight.shape != x.shape[-1:]:
            raise ValueError(f"{name} has shape {weight.shape}, but x has width {x.shape[-1]}.")


def _resident_backward_blocks(tile: "_Tile", centred: bool) -> int:
    """How many share a multiprocessor, going by the registers that ptxas spends on each value."""
    registers = tile.values_per_thread * (6 if centred else 5)
    return 4 if registers <= 120 else 3 if registers <= 160 else 2


def _most_warps_per_row(width: int) -> int:
    return math.gcd(WARPS, width // LANES)


@dataclass(frozen=True)
class _Tile:
    """The whole rows that a block works on at once, and which thread holds which value."""

    count: int
    shape: tuple[int, int]
    values_per_thread: int
    layout: Any

    @classmethod
    def of(cls, x: Array) -> "_Tile":
        width = x.shape[-1]
        # Narrow rows share a block, to keep enough bytes in flight. The tile always divides the
        # row count, so nothing is padded or masked.
        rows = math.gcd(WARPS, x.size // width)
        while rows > 1 and rows * width > THREADS * _PREFERRED_VALUES_PER_THREAD:
            rows //= 2
        warps = math.gcd(WARPS // rows, _most_warps_per_row(width))
        values_per_thread = width // (warps * LANES)
        vector = _streaming.vector_length(values_per_thread, x.dtype)
        # Tiling leaves the axes (row, warp, lane, vector); Mosaic refuses a warp axis of size 1.
        per_warp = [(LANES * vector,)] if warps > 1 else []
        tiles = ((rows, warps * LANES * vector), *per_warp, (vector,))
        spare = WARPS // (rows * warps)  # these repeat the others' work
        axes = ((-3 - len(per_warp), rows), (-3, warps), (plgpu.Replicated(spare), spare))
        layout = plgpu.Layout.TILED(
            plgpu.Tiling(tiles),
            warp_dims=tuple(axis for axis, size in axes if size > 1),
            lane_dims=(-2,),
            vector_dim=-1,
        )
        return cls(x.size // (rows * width), (rows, width), values_per_thread, layout)

    @property
    def sums_in_shared_memory(self) -> bool:
        """For want of registers, unless spare warps would race with those that they repeat."""
        has_spare_warps = self.values_per_thread * THREADS > math.prod(self.shape)
        return self.values_per_thread > _ROOMY_VALUES_PER_THREAD and not has_spare_warps

    def split(self, x: Array | None) -> Float[Array, "tiles rows width"] | None:
        return None if x is None else x.reshape(-1, *self.shape)

    def load(self, ref: Ref) -> Float[Array, "rows width"]:
        return _streaming.load(ref, self.layout)

    def load_weight(self, ref: Ref) -> Float[Array, "rows width"]:
        return self._broadcast(_streaming.load(ref, self.layout.reduce(0)), axis=1)

    def row_mean(self, values: Float[Array, "rows width"]) -> Float[Array, "rows width"]:
        return self._broadcast(values.sum(axis=1) * (1 / self.shape[1]), axis=0)

    def zeros(self) -> Float[Array, "rows width"]:
        return plgpu.layout_cast(jnp.zeros(self.shape, jnp.float32), self.layout)

    def _broadcast(self, vector: Array, axis: int) -> Float[Array, "rows width"]:
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, self.shape, (axis,)), self.layout)
