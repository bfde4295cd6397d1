"""What a linear layer with a split kernel exchanges, or the compiler might gather the kernel.

A column layer gathers its input over `tensor`, and a row layer reduce-scatters its output. On a
grid, the kernel arrives gathered over the rows (SUMMA); in 3D it stays split over them, and the
wide activation is scattered and gathered over them instead.
"""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jax import P
from jaxtyping import Array

from cai_jax.sharding import overlap
from cai_jax.sharding.activations import gathered_spec, stream_spec, token_spec
from cai_jax.sharding.context import axis_size, once_per_array, tensor_mode
from cai_jax.sharding.mesh import TENSOR
from cai_jax.sharding.reshard import reshard


def pin_linear(layer: nnx.Linear | nnx.LinearGeneral, split_dim: int) -> None:
    layer.dot_general = nnx.data(_ParallelDot(layer.dot_general or jax.lax.dot_general, split_dim))


class _ParallelDot(nnx.Module):
    def __init__(self, dot_general: Callable[..., Array], split_dim: int) -> None:
        self.dot_general, self.split_dim = dot_general, split_dim

    def __call__(self, x: Array, kernel: Array, dimensions: Any, **options: Any) -> Array:
        (of_x, of_kernel), (batched, _) = dimensions
        kept = 0 if batched else min(of_x)  # the leading dimensions that the result has too
        is_cubic = kept >= min(max(x.ndim - len(of_x), 1), 2) and tensor_mode() == "3d"
        # Pieces need a product that is plainly linear, which FP8's is not.
        count = overlap.count_pieces(x) if kept > 1 and self._is_stock else 1

        def dot(x: Array, kernel: Array) -> Array:
            return self.dot_general(x, kernel, dimensions, **options)

        if self.split_dim in of_kernel:
            dims = of_x[of_kernel.index(self.split_dim)], self.split_dim
            if is_cubic:
                split, whole = _wide_specs(x, dims[0])
                x = reshard(jax.lax.optimization_barrier(x), (split, whole), (split,))
            if count > 1 and kernel.shape[self.split_dim] % axis_size(TENSOR) == 0:
                return overlap.row(dot, dims, count, x, kernel)
            sums = dot(x, kernel)
            return reshard(sums, (stream_spec(sums),), (stream_spec(sums), gathered_spec(sums)))

        if count > 1:
            return overlap.column(_gather, dot, x, kernel, count)
        # Projections of one input, such as q, k and v, share one gather and one reduce-scatter.
        y = dot(once_per_array("gather", x, _gather), kernel)
        if is_cubic:
            later = sum(dim not in of_kernel for dim in range(self.split_dim, kernel.ndim))
            split, whole = _wide_specs(y, y.ndim - later)
            y = reshard(y, (split,), (split, whole))
        return y

    @property
    def _is_stock(self) -> bool:
        return self.dot_general is jax.lax.dot_general


def _gather(x: Array) -> Array:
    if tensor_mode() != "1d":  # or the backward pass would keep the gathered array
        x = jax.lax.optimization_barrier(x)
    return reshard(x, (stream_spec(x), gathered_spec(x)), (stream_spec(x),))


def _wide_specs(x: Array, dim: int) -> tuple[P, P]:
    """In 3D, between a pair of matmuls and at either. `tensor` splits `dim`."""
    rest = [*token_spec(x)[1:]]
    rest[dim - 1] = TENSOR
    return P(token_spec(x)[0], *rest), P(gathered_spec(x)[0], *rest)
