"""Saving and reading an offloaded state a portion at a time, so that no tier holds it twice."""

import asyncio
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import orbax.checkpoint as ocp

from cai_jax.checkpoint.arrays import as_saved
from cai_jax.zero.placement import Placement
from cai_jax.zero.resting import Resting

_PORTION_BYTES = 2**29  # on each device


def portions(placements: Sequence[Placement]) -> Iterator[list[int]]:
    """Consecutive indices. An array that is larger than a portion is one by itself."""
    portion: list[int] = []
    for index, placement in enumerate(placements):
        if portion and sum(placements[i].bytes for i in portion) + placement.bytes > _PORTION_BYTES:
            yield portion
            portion = []
        portion.append(index)
    yield portion


class _PortionHandler(ocp.type_handlers.ArrayHandler):
    """Writes what Orbax's own handler writes. That one would first copy every array to the host."""

    async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
        for portion in portions([value.placement for value in values]):
            arrays = [as_saved(values[index]) for index in portion]
            for write in await super().serialize(arrays, [infos[index] for index in portion]):
                await asyncio.to_thread(write.result)
        return []

    def memory_size(self, values: Any) -> list[tuple[int, int]]:
        return [(value.placement.bytes,) * 2 for value in values]


def resting_tree_handler() -> ocp.PyTreeCheckpointHandler:
    registry = ocp.type_handlers.create_type_handler_registry()
    # Orbax logs a warning if nothing handles `jax.Array`, and allows only one such handler.
    registry.add(jax.Array, _PortionHandler(), lambda kind: kind in (Resting, jax.Array))
    return ocp.PyTreeCheckpointHandler(type_handler_registry=registry)
