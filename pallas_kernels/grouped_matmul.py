"""Matmuls in which each run of rows has its own weights, as a mixture's experts do.

A group is padded with zero rows to whole bands, so that no tile spans two. The kernels neither read
nor write the rows after the last group. The references loop over the bands, since
`lax.ragged_dot` would multiply every row by every group's weights.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels import _matmul
from pallas_kernels._matmul_plan import BAND, Groups

__all__ = ["BAND", "Groups"]

type Inputs = Float[Array, "rows inputs"]
type Outputs = Float[Array, "rows outputs"]
type Weights = Float[Array, "groups inputs outputs"]


def unsupported(width: int, inner: int, dtype: DTypeLike) -> str | None:
    """Why the kernels cannot go from one of these sizes to the other, or None."""
    forward = _matmul.unsupported(BAND, width, inner, dtype)
    return forward or _matmul.unsupported(BAND, inner, width, dtype)


def groups_of(sizes: Int[Array, " groups"], most_rows: int, band: int = BAND) -> Groups:
    """For groups of these sizes, whose sum is at most `most_rows`. An empty one gets a band too."""
    ends = jnp.maximum(-(-sizes // band), 1).cumsum(dtype=jnp.int32)
    bands = jnp.arange(most_rows // band + len(sizes))
    return Groups(jnp.pad(ends, (1, 0)), (bands[:, None] >= ends[:-1]).sum(1, dtype=jnp.int32))


@functools.partial(jax.jit, static_argnames="transposed")
def matmul(x: Inputs, weights: Array, groups: Groups, *, transposed: bool = False) -> Outputs:
    """Each row times its group's weights, or their transpose."""
    name, epilogue = "matmul_grouped", _matmul.store_products
    [y] = _matmul.matmul(
        name, epilogue, x, [weights], transposed=transposed, outputs=1, groups=groups
    )
    return y


@jax.jit
def weight_gradient(x: Inputs, dy: Outputs, groups: Groups) -> Weights:
    return _matmul.summed_by_group("matmul_grouped_gradient", x, dy, groups)


@functools.partial(jax.jit, static_argnames="transposed")
def matmul_reference(
    x: Inputs, weights: Array, groups: Groups, *, transposed: bool = False
) -> Outputs:
    """For bands of any height."""
    bands, columns = _bands(x, groups), weights.shape[1 if transposed else 2]

    def multiply(group: Array, y: Array) -> Array:
        weight = weights[group].T if transposed else weights[group]
        return _over_bands(groups, group, lambda i, y: _put(y, bands[i] @ weight, i), y)

    zeros = zeros_after(x, (*bands.shape[:2], columns), x.dtype)
    return lax.fori_loop(0, len(weights), multiply, zeros).reshape(len(x), columns)


@jax.jit
def matmul_gradient_reference(x: Inputs, dy: Outputs, groups: Groups) -> Weights:
    xs, dys = _bands(x, groups), _bands(dy, groups)

    def add(band: Array, total: Array) -> Array:
        return total + jnp.matmul(xs[band].T, dys[band], preferred_element_type=jnp.float32)

    def of_group(group: Array) -> Array:
        zeros = zeros_after(dy, (x.shape[1], dy.shape[1]), jnp.float32)
        return _over_bands(groups, group, add, zeros).astype(x.dtype)

    return lax.map(of_group, jnp.arange(len(groups.starts) - 1))


def zeros_after(x: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """To start a loop with. XLA would make all layers' equal zeros at once, and hold them."""
    zero, _ = lax.optimization_barrier((jnp.zeros((), dtype), x))
    return lax.broadcast(zero, shape)


def _bands(x: Array, groups: Groups) -> Array:
    return x.reshape(len(groups.of_band), -1, x.shape[1])


def _over_bands(groups: Groups, group: Array, body: Callable[..., Array], carry: Array) -> Array:
    return lax.fori_loop(groups.starts[group], groups.starts[group + 1], body, carry)


_put = functools.partial(lax.dynamic_update_index_in_dim, axis=0)
