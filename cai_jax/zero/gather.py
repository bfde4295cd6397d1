"""ZeRO-2 and 3 and tensor grids, a block at a time: gathering weights, scattering gradients."""

from typing import Any

import jax
from flax import nnx
from jaxtyping import Array, PyTree

from cai_jax.sharding.reshard import reshard
from cai_jax.zero.placement import Placement

_DEFERRED = "deferred_gather"


def gather(weight: Array, placement: Placement, zero: int) -> Array:
    """All-gathers a working copy, unless it is whole already, and reduce-scatters its gradient."""
    held, summed = (
        placement.stage_spec if zero >= stage else placement.compute_spec for stage in (3, 2)
    )
    if zero < 3 and not placement.until_used:
        return reshard(weight, (held,), (summed,))
    # A grid's split of a norm's scale would spread to the stream, which is split another way.
    backward = (placement.used_spec,) * (weight.ndim == 1 and bool(placement.until_used))
    # Without the barrier, the partitioner hands the gathered array to the weight's later users,
    # the backward pass among them, and so keeps it alive.
    weight = jax.lax.optimization_barrier(weight)
    return reshard(weight, (held, placement.used_spec), (*backward, summed))


def defer_gather(variable: nnx.Variable, placement: Placement) -> None:
    # As metadata, the placement survives any Flax transform that the model wraps its Stack in.
    variable.set_metadata(_DEFERRED, placement)


def gather_deferred(node: Any, zero: int) -> None:
    for variable in _deferred(node):
        placement = variable.get_metadata(_DEFERRED)
        variable.del_metadata(_DEFERRED)
        if variable.shape == placement.shape:  # not so under the user's own vmap or scan
            variable.set_raw_value(gather(variable.get_raw_value(), placement, zero))


def release_weights(x: PyTree, next_block: Any) -> tuple[PyTree, dict[int, Array]]:
    """Holds back the next block's weights until `x`, the input of this block, exists.

    A gather then overlaps one block's work, and so does the scatter of its gradient, but neither
    can drift further. Left alone, the scheduler keeps every block's whole arrays alive at once.

    Returns:
        `x`, and the weights to use instead, by the `id` of the ones that they replace.
    """
    weights = {id(weight): weight for weight in jax.tree.leaves(_deferred(next_block))}
    structure: Any
    leaves, structure = jax.tree.flatten(x, is_leaf=lambda leaf: isinstance(leaf, nnx.Pytree))
    arrays = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
    if not weights:
        return x, {}
    arrays, released = jax.lax.optimization_barrier((arrays, list(weights.values())))
    x = structure.unflatten(arrays.get(index, leaf) for index, leaf in enumerate(leaves))
    return x, dict(zip(weights, released, strict=True))


def _deferred(node: Any) -> list[nnx.Variable]:
    variables = (each for _, each in nnx.iter_graph([node]) if isinstance(each, nnx.Variable))
    return [variable for variable in variables if variable.has_metadata(_DEFERRED)]
