"""Deals arrays out to the stages that compute with them, and collects what those return.

Every parameter stays its own array in the state, split over all stages, since the optimizer must
see the user's leaves. Only the copies that the stages compute with are stacked.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jaxtyping import Array, Shaped

from cai_jax.sharding.mesh import PIPELINE
from cai_jax.sharding.reshard import constrain
from cai_jax.zero.placement import Placement


class Shelves:
    """Where each of a segment's parts lies in a `[stages, rows, ...]` array."""

    def __init__(self, parts: Sequence[int], stages: int) -> None:
        owners = [part % stages for part in parts]
        self.places = [(stage, owners[:member].count(stage)) for member, stage in enumerate(owners)]
        self.shape = stages, 1 + max(row for _, row in self.places)

    def deal(
        self, arrays: Sequence[Array], placement: Placement
    ) -> Shaped[Array, "stages rows *shape"]:
        """From each part's array, split as it is stored, in one all-to-all."""
        by_place = dict(zip(self.places, map(placement.pad, arrays), strict=True))
        filler = by_place[self.places[0]]
        grid = [by_place.get(place, filler) for place in np.ndindex(self.shape)]

        def exchange(*shards: Array) -> Array:
            stack = jnp.stack(shards).reshape(*self.shape, *shards[0].shape)
            if (dim := _split_dim(placement)) is None:
                return stack[jax.lax.axis_index(PIPELINE)][None]
            return jax.lax.all_to_all(stack, PIPELINE, 0, 2 + dim, tiled=True)

        stored, spec = placement.stored_spec, on_stages(placement.stage_spec)
        stack = jax.shard_map(exchange, in_specs=stored, out_specs=spec, check_vma=False)(*grid)
        return constrain(stack[(..., *map(slice, placement.shape))], [spec])

    def collect(
        self, stack: Shaped[Array, "stages rows *shape"], placement: Placement
    ) -> list[Array]:
        """The way back."""

        def exchange(stack: Array) -> list[Array]:
            if (dim := _split_dim(placement)) is None:
                stack = jax.lax.all_gather(stack, PIPELINE, tiled=True)
            else:
                stack = jax.lax.all_to_all(stack, PIPELINE, 2 + dim, 0, tiled=True)
            return [stack[place] for place in self.places]

        stored, spec = placement.stored_spec, on_stages(placement.stage_spec)
        stack = constrain(stack, [spec])
        if placement.is_padded:
            sizes = zip((*self.shape, *placement.stored_shape), stack.shape, strict=True)
            stack = jnp.pad(stack, [(0, padded - size) for padded, size in sizes])
        arrays = jax.shard_map(exchange, in_specs=spec, out_specs=stored, check_vma=False)(stack)
        return list(map(placement.unpad, arrays))


def _split_dim(placement: Placement) -> int | None:
    return placement.rest_dim if PIPELINE in placement.rest_axes else None


def on_stages(spec: P) -> P:
    return P(PIPELINE, None, *spec)
