"""Matmuls in which each run of rows has its own weights, as a mixture's experts do.

A group is padded with zero rows to whole bands, so that no tile spans two. The kernels neither read
nor write the rows after the last group.
"""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels import _matmul
from pallas_kernels._matmul_plan import BAND, Groups

__all__ = ["BAND", "Groups", "groups_of", "matmul", "unsupported", "weight_gradient"]


def unsupported(width: int, inner: int, dtype: DTypeLike) -> str | None:
    """Why the kernels cannot go from one of these sizes to the other, or None."""
    forward = _matmul.unsupported(BAND, width, inner, dtype)
    return forward or _matmul.unsupported(BAND, inner, width, dtype)


def groups_of(sizes: Int[Array, " groups"], most_rows: int) -> Groups:
    """For groups of these sizes, whose sum is at most `most_rows`. An empty one gets a band too."""
    ends = jnp.maximum(-(-sizes // BAND), 1).cumsum(dtype=jnp.int32)
    bands = jnp.arange(most_rows // BAND + len(sizes))
    return Groups(jnp.pad(ends, (1, 0)), (bands[:, None] >= ends[:-1]).sum(1, dtype=jnp.int32))


@functools.partial(jax.jit, static_argnames="transposed")
def matmul(
    x: Float[Array, "rows inputs"],
    weights: Float[Array, "groups _ _"],
    groups: Groups,
    *,
    transposed: bool = False,
) -> Float[Array, "rows outputs"]:
    """Each row times its group's weights, or their transpose."""
    options = {"transposed": transposed, "outputs": 1, "groups": groups}
    return _matmul.matmul("matmul_grouped", _matmul.store_products, x, [weights], **options)[0]  # type: ignore[arg-type]


@jax.jit
def weight_gradient(
    x: Float[Array, "rows inputs"], dy: Float[Array, "rows outputs"], groups: Groups
) -> Float[Array, "groups inputs outputs"]:
    return _matmul.summed_by_group("matmul_grouped_gradient", x, dy, groups)
