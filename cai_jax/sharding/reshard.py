"""A change of sharding whose collective, and whose gradient's collective, is fixed."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax import P
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Shaped


def constrain(x: Shaped[Array, "*shape"], specs: Sequence[P]) -> Shaped[Array, "*shape"]:
    """Lays `x` out in each way in turn.

    Naming the source as well as the target keeps the compiler from moving a gather to an earlier
    and wider value, such as the fp32 inside of a norm.
    """
    return functools.reduce(jax.lax.with_sharding_constraint, specs, x)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def reshard(
    x: Shaped[Array, "*shape"], forward: tuple[P, ...], backward: tuple[P, ...]
) -> Shaped[Array, "*shape"]:
    """`constrain` with other specs for the gradient, to pair a gather with a reduce-scatter."""
    return constrain(x, forward)


@reshard.defjvp
def _reshard_jvp(forward: Any, backward: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    # Transposing the tangent's constraints reverses their order.
    return constrain(primals[0], forward), constrain(tangents[0], backward[::-1])


@jax.custom_jvp
def with_gradients_together(arrays: Any) -> Any:
    """The backward pass goes on with none of their gradients until it has them all."""
    return arrays


@functools.partial(with_gradients_together.defjvp, symbolic_zeros=True)
def _tie_tangents(primals: Any, tangents: Any) -> tuple[Any, Any]:
    leaves, structure = jax.tree.flatten(tangents[0])
    # Tying a frozen weight's would make the backward pass compute it.
    wanted = {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, SymbolicZero)}
    tied = jax.lax.optimization_barrier(wanted)
    return primals[0], jax.tree.unflatten(structure, itertools.starmap(tied.get, enumerate(leaves)))
