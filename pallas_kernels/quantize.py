"""An elementwise function whose results are written in FP8, by row and by column.

FP8 matmuls read both operands along the summed axis, so training needs each array both ways.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from pallas_kernels import _streaming
from pallas_kernels._pipeline import MATRIX, span, swizzled
from pallas_kernels._streaming import Ref

type Function = Callable[..., Sequence[Float32[Array, "rows columns"]]]

_SIDE = 64


class Copies(NamedTuple):
    values: Float[Array, "rows columns"]
    transposed: Float[Array, "columns rows"]
    largest: Float32[
        Array, ""
    ]  # of the magnitudes in `values`, before they were clipped and rounded


def scaled(x: Array, scale: Array, dtype: DTypeLike) -> Float32[Array, "..."]:
    """`x / scale`, clipped to the range of `dtype`."""
    largest = float(jnp.finfo(dtype).max)
    return jnp.clip(x.astype(jnp.float32) * (1 / scale), -largest, largest)


def unsupported(rows: int, columns: int, dtype: DTypeLike) -> str | None:
    """Why the kernel cannot take arrays of this shape and type, or None."""
    if jnp.dtype(dtype) != jnp.bfloat16:
        return f"{jnp.dtype(dtype).name} is not bfloat16"
    if not rows * columns or rows % _SIDE or columns % _SIDE:
        return f"its {rows} rows and {columns} columns are not both multiples of {_SIDE}"
    return None


@functools.partial(jax.jit, static_argnames=("function", "dtype"))
def quantize(
    function: Function,
    inputs: Sequence[Float[Array, "rows columns"]],
    scales: Float32[Array, " results"],
    dtype: DTypeLike,
) -> list[Copies]:
    """Each result of `function`, which computes in fp32, `scaled` and rounded by way of bf16."""
    like, count = inputs[0], len(scales)
    if reason := unsupported(len(like), like.shape[1], like.dtype):
        raise ValueError(f"The quantize kernel cannot take this input: {reason}.")
    _streaming.check_alike(like, **{f"input {i}": each for i, each in enumerate(inputs)})
    tile, (down, across) = (_SIDE, _SIDE), (size // _SIDE for size in like.shape)

    def body(
        input_refs: Sequence[Ref],
        scales_ref: Ref,
        *out_refs: Ref,
        inbox: Sequence[Ref],
        arrived: Ref,
        staging: Sequence[tuple[Ref, Ref]],
    ) -> None:
        block = _streaming.block_index()
        row, column = lax.div(block, across), lax.rem(block, across)
        rows, columns = span(row, _SIDE), span(column, _SIDE)
        for source, buffer in zip(input_refs, inbox, strict=True):
            plgpu.copy_gmem_to_smem(source.at[rows, columns], buffer, arrived)
        own_scales = [scales_ref[index] for index in range(count)]
        plgpu.barrier_wait(arrived)
        values = (plgpu.load(ref, layout=MATRIX).astype(jnp.float32) for ref in inbox)
        for result, scale, out, (by_row, by_column) in zip(
            function(*values), own_scales, out_refs, staging, strict=True
        ):
            wide = scaled(result, scale, dtype)
            out.largest[column, rows] = jnp.abs(result).max(axis=1) * (1 / scale)
            # The card transposes 16-bit values only. The barrier keeps them packed in pairs.
            rounded = lax.optimization_barrier(wide.astype(jnp.bfloat16))
            by_row[...] = rounded.astype(jnp.float32).astype(dtype)
            turned = plgpu.layout_cast(rounded, plgpu.Layout.WGMMA_TRANSPOSED)
            by_column.T[...] = turned.astype(jnp.float32).astype(dtype)
        plgpu.commit_smem()
        for out, (by_row, by_column) in zip(out_refs, staging, strict=True):
            plgpu.copy_smem_to_gmem(by_row, out.values.at[rows, columns])
            plgpu.copy_smem_to_gmem(by_column, out.transposed.at[columns, rows])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    shapes: list[Any] = [
        jax.ShapeDtypeStruct(like.shape, dtype),
        jax.ShapeDtypeStruct(like.shape[::-1], dtype),
        jax.ShapeDtypeStruct((across, len(like)), jnp.float32),
    ]
    out_type = Copies(*shapes)
    scratch = {
        "inbox": (swizzled(tile, like.dtype),) * len(inputs),
        "arrived": plgpu.Barrier(num_arrivals=len(inputs)),
        "staging": ((swizzled(tile, dtype),) * 2,) * count,
    }
    kernel = _streaming.kernel("quantize", body, down * across, (out_type,) * count, scratch)
    return [each._replace(largest=each.largest.max()) for each in kernel(tuple(inputs), scales)]
