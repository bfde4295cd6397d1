"""A schedule as the arrays that the executor looks things up in."""

import heapq
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from cai_jax.pipeline.schedule import Schedule

IDLE = -1


class Slots(NamedTuple):
    """A stage's buffer, in which each slot serves one microbatch after another."""

    size: int
    table: Int[np.ndarray, "parts microbatches"]


def work(schedule: Schedule, kind: str) -> Int[np.ndarray, "ticks turns stages 2"]:
    """The part and the microbatch of each operation of one kind. Only W has several turns."""
    cells = [[[op for op in cell if op.kind == kind] for cell in row] for row in schedule.cells]
    turns = max(len(cell) for row in cells for cell in row)
    table = np.tile(np.array([IDLE, 0], np.int32), (len(cells[0]), turns, schedule.stages, 1))
    for stage, row in enumerate(cells):
        for tick, cell in enumerate(row):
            for turn, operation in enumerate(cell):
                part = operation.chunk * schedule.stages + stage
                table[tick, turn, stage] = part, operation.microbatch
    return table


def slots(
    schedule: Schedule, parts: Iterable[int], first: str, last: str, sender: int | None = None
) -> Slots:
    """As few slots as hold something for each of `parts`, from one operation to another.

    Args:
        sender: For an inbox, the offset of the part whose operation `first` is. A message arrives
            after that tick's have been read, and so can take the slot of one.
    """
    index = np.zeros((schedule.stages * schedule.chunks, schedule.microbatches), np.int32)
    stays = sorted(
        (schedule.ticks[first, part + (sender or 0), microbatch], part, microbatch)
        for part in parts
        for microbatch in range(schedule.microbatches)
    )
    in_use: list[list[tuple[int, int]]] = [[] for _ in range(schedule.stages)]
    for start, part, microbatch in stays:
        heap = in_use[part % schedule.stages]
        slot = heapq.heappop(heap)[1] if heap and heap[0][0] <= start else len(heap)
        heapq.heappush(heap, (schedule.ticks[last, part, microbatch] + (sender is None), slot))
        index[part, microbatch] = slot
    return Slots(1 + int(index.max()), index)
