"""How `[batch, ..., width]` activations are split: between layers, and on their way into one.

| Tensor mode | Stream: rows, positions, width | Gathered for a layer | By token     |
| ----------- | ------------------------------ | -------------------- | ------------ |
| 1D          | -, tensor, -                   | -, -, -              | -, -, -      |
| 2D and 2.5D | depth x row, -, tensor         | depth x row, -, -    | depth x row  |
| 3D          | depth x tensor, -, row         | depth, -, row        | depth x row  |

In all of them, `data` and `expert` split the rows too, and `sequence` the positions.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import P
from jaxtyping import Array, Shaped

from cai_jax.sharding.context import axes_that_divide, axis_size, tensor_mode
from cai_jax.sharding.mesh import BATCH_AXES, DATA, DEPTH, EXPERT, ROW, SEQUENCE, TENSOR
from cai_jax.sharding.reshard import constrain, reshard


def stream_spec(x: Array) -> P:
    """Between pairs of matmuls, no two devices hold the same values."""
    if (mode := tensor_mode()) == "3d":
        return _spec(x, (DATA, EXPERT, DEPTH, TENSOR), width=ROW)
    return _spec(x, BATCH_AXES, by_tensor=True) if mode == "1d" else _spec(x, BATCH_AXES, TENSOR)


def gathered_spec(x: Array) -> P:
    """The stream, gathered over the axis that splits heads and inner features."""
    return _spec(x, (DATA, EXPERT, DEPTH), width=ROW) if tensor_mode() == "3d" else token_spec(x)


def token_spec(x: Array) -> P:
    """Each device holds whole tokens, and the same ones as the others of its `tensor` axis."""
    return _spec(x, BATCH_AXES)


def _spec(x: Array, rows: Sequence[str], width: str | None = None, by_tensor: bool = False) -> P:
    if x.ndim < 2:
        return P()
    spec: list[Any] = [axes_that_divide(len(x), *rows), *[None] * (x.ndim - 1)]
    if x.ndim > 2:
        # The compiler pads a length that `sequence` does not divide.
        spec[1] = SEQUENCE if x.shape[1] >= axis_size(SEQUENCE) > 1 else None
        spec[1] = (by_tensor and axes_that_divide(x.shape[1], SEQUENCE, TENSOR)) or spec[1]
    if width:
        spec[-1] = axes_that_divide(x.shape[-1], width)
    return P(*spec)


def axes_in(*entries: Any) -> tuple[str, ...]:
    """The mesh axes that these entries of a partition spec name."""
    groups = ((entry,) if isinstance(entry, str) else entry or () for entry in entries)
    return tuple(axis for group in groups for axis in group)


def shard_shape(x: Array, spec: P) -> tuple[int, ...]:
    sizes = [axis_size(*axes_in(entry)) for entry in spec] + [1] * x.ndim
    return tuple(-(-length // parts) for length, parts in zip(x.shape, sizes, strict=False))


def uneven_obstacle(x: Array) -> str | None:
    """Why a kernel cannot run on each shard of the stream as it is, or None."""
    is_uneven = x.ndim > 2 and x.shape[1] > axis_size(SEQUENCE) and x.shape[1] % axis_size(SEQUENCE)
    return "the sequence axis does not divide the length" if is_uneven else None


def padded_evenly(x: Array, spec: P, fill: Any = 0) -> Array:
    """With `fill` at the end of each dimension that `spec` does not divide."""
    padding = [(0, -size % axis_size(*axes_in(e))) for size, e in zip(x.shape, spec, strict=False)]
    if not any(end for _, end in padding):
        return x
    padding += [(0, 0)] * (x.ndim - len(padding))
    return jnp.pad(constrain(x, [spec]), padding, constant_values=fill)


def gather_tokens(x: Array) -> Array:
    """From the stream to `token_spec`. The gradient's addends are reduce-scattered."""
    return reshard(x, *_ways(x)) if axis_size(TENSOR) > 1 else x


def scatter_tokens(sums: Array) -> Array:
    """The way back, for sums that are yet to be taken over the `tensor` axis."""
    return reshard(sums, *_ways(sums)[::-1]) if axis_size(TENSOR) > 1 else sums


def _ways(x: Array) -> tuple[tuple[P, ...], tuple[P, ...]]:
    there = stream_spec(x), gathered_spec(x), token_spec(x)
    return (there, there[::-1]) if tensor_mode() == "3d" else (there[:2], there[:1])


def shards_first(x: Array, rows: int, positions: int) -> Shaped[Array, "shards *shard"]:
    """Cuts the first two dimensions into so many parts, and lists those along a new first one."""
    if positions == 1:
        return x.reshape(rows, len(x) // rows, *x.shape[1:])
    parts = x.reshape(rows, len(x) // rows, positions, -1, *x.shape[2:]).swapaxes(1, 2)
    return parts.reshape(rows * positions, *parts.shape[2:])


def shards_joined(shards: Shaped[Array, "shards *shard"], rows: int) -> Array:
    """The inverse of `shards_first`."""
    count, height, *rest = shards.shape
    if count == rows:
        return shards.reshape(rows * height, *rest)
    parts = shards.reshape(rows, count // rows, height, *rest).swapaxes(1, 2)
    return parts.reshape(rows * height, -1, *rest[1:])
