"""What each `remat` setting keeps of a block's forward pass for its backward pass."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from cai_jax.sharding.context import EXPENSIVE
from cai_jax.strategy import Strategy

# All that can stand between a stored weight and the product that uses it.
_REARRANGEMENTS = frozenset(
    ("optimization_barrier", "sharding_constraint", "transpose", "reshape", "broadcast_in_dim",
     "concatenate", "pad", "slice", "split", "squeeze", "stack", "unstack", "stop_gradient")
)  # fmt: skip


_KEEP_NAMED = jax.checkpoint_policies.save_only_these_names(EXPENSIVE)


def _expensive(primitive: Any, *inputs: Any, **params: Any) -> bool:
    is_product = jax.checkpoint_policies.dots_with_no_batch_dims_saveable(
        primitive, *inputs, **params
    )
    is_convolution = primitive.name == "conv_general_dilated"
    return is_product or is_convolution or _KEEP_NAMED(primitive, *inputs, **params)


def _all_but_gathered_weights(primitive: Any, *inputs: Any, **params: Any) -> bool:
    """A policy overrides the checkpoints inside a block, so it also drops their fp32 insides."""
    if primitive.name == "convert_element_type":  # keep whichever side is smaller
        return params["new_dtype"].itemsize < inputs[0].dtype.itemsize
    if any(getattr(x, "dtype", None) == jnp.float32 for x in inputs):
        return _expensive(primitive, *inputs, **params)
    return primitive.name not in _REARRANGEMENTS


_POLICIES = {
    "none": _all_but_gathered_weights,
    "selective": _expensive,
    "full": jax.checkpoint_policies.nothing_saveable,
    "offload": jax.checkpoint_policies.nothing_saveable,
}


_NEXT_LIGHTER = {"none": "none", "selective": "none", "full": "selective"}


def remat_of_block(strategy: Strategy, index: int, count: int) -> str:
    """The first blocks recompute: by their backward pass, the later ones' memory is free again."""
    is_in_share = index < round(strategy.remat_share * count)
    return strategy.remat if is_in_share else _NEXT_LIGHTER[strategy.remat]


def with_recomputation(
    block: Callable[..., Any], remat: str, keeps_weights: bool
) -> Callable[..., Any]:
    """Without `keeps_weights`, the backward pass gathers or fetches them again."""
    is_plain = remat == "none" and keeps_weights
    return block if is_plain else jax.checkpoint(block, policy=_POLICIES[remat])


def least_recomputation(
    strategy: Strategy, depth: int, excess: Callable[[Strategy], int]
) -> Strategy:
    """The lightest setting whose program fits, or else the heaviest.

    Args:
        excess: By how many bytes a strategy's compiled program is too large. Each call compiles,
            so the number of blocks is interpolated and then confirmed, not searched for.
    """
    candidate = strategy.replace(remat="none")
    over = excess(candidate)
    for remat in ("selective", "full"):
        if over <= 0:
            break
        candidate, over_without, too_few = strategy.replace(remat=remat), over, 0
        over = excess(candidate)
        while over <= 0:
            blocks = too_few + math.ceil((depth - too_few) * over_without / (over_without - over))
            if blocks >= depth:
                break
            partial = candidate.replace(remat_share=blocks / depth)
            if (over_without := excess(partial)) <= 0:
                return partial
            too_few = blocks
    return candidate
