"""What a linear layer with a split kernel exchanges, or the compiler might gather the kernel.

A column layer gathers its input over `tensor`, and a row layer reduce-scatters its output. On a
grid, the kernel arrives gathered over the rows (SUMMA); in 3D it stays split over them, and the
wide activation is scattered and gathered over them instead.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import P
from jaxtyping import Array

from cai_jax.sharding.activations import (
    axes_in,
    gathered_spec,
    shard_shape,
    stream_spec,
    token_spec,
)
from cai_jax.sharding.context import axis_size, once_per_array, tensor_mode
from cai_jax.sharding.mesh import SEQUENCE, TENSOR
from cai_jax.sharding.reshard import constrain, reshard

# In 1D, one piece of the positions travels while another is multiplied. A shorter matmul would
# spend its time on reading the kernel, and on adding to the kernel's gradient.
_MOST_PIECES, _FEWEST_TOKENS = 4, 2048


def pin_linear(layer: nnx.Linear | nnx.LinearGeneral, split_dim: int) -> None:
    layer.dot_general = nnx.data(_ParallelDot(layer.dot_general or jax.lax.dot_general, split_dim))


class _ParallelDot(nnx.Module):
    def __init__(self, dot_general: Callable[..., Array], split_dim: int) -> None:
        self.dot_general, self.split_dim = dot_general, split_dim

    def __call__(self, x: Array, kernel: Array, dimensions: Any, **options: Any) -> Array:
        (of_x, of_kernel), (batched, _) = dimensions
        # Only then are the result's rows and positions where the input's were.
        is_by_token = not batched and min(of_x) >= min(max(x.ndim - len(of_x), 1), 2)
        is_cubic = is_by_token and tensor_mode() == "3d"
        count = _count_pieces(x) if is_by_token and min(of_x) > 1 else 1

        def dot(x: Array) -> Array:
            return self.dot_general(x, kernel, dimensions, **options)

        if self.split_dim in of_kernel:
            if is_cubic:
                split, whole = _wide_specs(x, of_x[of_kernel.index(self.split_dim)])
                x = reshard(jax.lax.optimization_barrier(x), (split, whole), (split,))
            return _joined([_scatter(dot(piece)) for piece in _pieces(x, count)])
        # Projections of one input, such as q, k and v, share one gather and one reduce-scatter.
        pieces = once_per_array(f"gather {count}", x, lambda x: _gather(x, count))
        y = _joined(list(map(dot, pieces)))
        if is_cubic:
            later = sum(dim not in of_kernel for dim in range(self.split_dim, kernel.ndim))
            split, whole = _wide_specs(y, y.ndim - later)
            y = reshard(y, (split,), (split, whole))
        return y


def _gather(x: Array, count: int) -> list[Array]:
    if tensor_mode() != "1d":  # or the backward pass would keep the gathered array
        x = jax.lax.optimization_barrier(x)
    split = stream_spec(x)
    pieces = _pieces(constrain(x, [split] * (count > 1)), count)
    return [reshard(piece, (split, gathered_spec(x)), (split,)) for piece in pieces]


def _scatter(sums: Array) -> Array:
    return reshard(sums, (stream_spec(sums),), (stream_spec(sums), gathered_spec(sums)))


def _wide_specs(x: Array, dim: int) -> tuple[P, P]:
    """In 3D, between a pair of matmuls and at either. `tensor` splits `dim`."""
    rest = [*token_spec(x)[1:]]
    rest[dim - 1] = TENSOR
    return P(token_spec(x)[0], *rest), P(gathered_spec(x)[0], *rest)


def _count_pieces(x: Array) -> int:
    if TENSOR not in axes_in(stream_spec(x)[1]):
        return 1
    rows, positions, *_ = shard_shape(x, token_spec(x))
    most = min(rows * positions // _FEWEST_TOKENS, _MOST_PIECES)
    return next((n for n in range(most, 1, -1) if positions % (n * axis_size(TENSOR)) == 0), 1)


def _pieces(x: Array, count: int) -> list[Array]:
    """Each holds an equal share of every device's positions."""
    if count == 1:
        return [x]
    parts = x.reshape(len(x), axis_size(SEQUENCE, TENSOR), count, -1, *x.shape[2:])
    return [part.reshape(len(x), -1, *x.shape[2:]) for part in jnp.unstack(parts, axis=2)]


def _joined(pieces: Sequence[Array]) -> Array:
    if len(pieces) == 1:
        return pieces[0]
    rows, _, *rest = pieces[0].shape
    parts = [piece.reshape(rows, axis_size(SEQUENCE, TENSOR), -1, *rest) for piece in pieces]
    return jnp.stack(parts, axis=2).reshape(rows, -1, *rest)
