"""The schedules that have names."""

import collections
import functools

import numpy as np

from cai_jax.errors import UsageError
from cai_jax.pipeline.schedule import BACKWARD, FORWARD, WEIGHTS, Costs, Operation, Schedule
from cai_jax.strategy import SCHEDULE_NAMES, Strategy

_TYPICAL_COSTS = Costs(1.0, 1.2, 0.8)  # of a transformer


@functools.lru_cache(maxsize=16)
def make_schedule(name: str, stages: int, microbatches: int, chunks: int | None = None) -> Schedule:
    """One of "gpipe", "1f1b", "interleaved" and "zero_bubble".

    Example:
        >>> print(make_schedule("1f1b", stages=2, microbatches=3))
        F0 F1    F2+B0 B1    B2
        .  F0+B0 F1+B1 F2+B2 .

    Args:
        chunks: How many parts of the model each stage holds: 2 if interleaved, and otherwise 1.
    """
    if name not in SCHEDULE_NAMES:
        raise UsageError(f"There is no schedule {name!r}; use one of {', '.join(SCHEDULE_NAMES)}.")
    chunks = 1 + (name == "interleaved") if chunks is None else chunks
    if not all(isinstance(n, int) and n > 0 for n in (stages, microbatches, chunks)):
        raise UsageError("A schedule's stages, microbatches and chunks are whole numbers from 1.")
    shape, soonest = (stages, microbatches, chunks), stages * chunks - 1
    if name == "gpipe":
        return _paired(*shape, first_backward=(microbatches + stages) * chunks + stages)
    if name != "zero_bubble":
        return _paired(*shape, soonest)
    options = [_with_late_weight_gradients(_paired(*shape, soonest), draining=2)]
    if chunks == 1:  # the first stages can work ahead while the first gradients travel to them
        ahead = _paired(*shape, soonest + stages - 1, pauses=True)
        options.append(_with_late_weight_gradients(ahead, draining=3))
    return min(options, key=lambda schedule: schedule.idle_share(_TYPICAL_COSTS))


def schedule_of(strategy: Strategy, stages: int, rows: int) -> Schedule:
    """The schedule of a step whose data shards have `rows` rows each."""
    choice, microbatches = strategy.pipeline_schedule, strategy.microbatches
    if isinstance(choice, str):
        # No more than fill the pipeline, since batch statistics span only one microbatch.
        fewest = max(count for count in range(1, stages + 1) if rows % count == 0)
        return make_schedule(choice, stages, microbatches or fewest, strategy.pipeline_chunks)
    own = Schedule.parse(choice)
    for name, asked, has in (
        ("pipeline", stages, own.stages),
        ("microbatches", microbatches, own.microbatches),
        ("pipeline_chunks", strategy.pipeline_chunks, own.chunks),
    ):
        if asked not in (None, has):
            raise UsageError(f"The schedule's rows are for {name}={has}, not {asked}; change one.")
    return own


def _paired(
    stages: int, microbatches: int, chunks: int, first_backward: int, pauses: bool = False
) -> Schedule:
    """Each stage runs an F in every tick, and a B too once the first has reached it.

    Args:
        first_backward: The tick at which the last stage starts on its Bs.
        pauses: Whether a stage then runs only Bs, until the first stage has begun its own.
    """
    ticks = {}
    for stage, microbatch, chunk in np.ndindex(stages, microbatches, chunks):
        # Microbatches go through all of a stage's chunks in groups of one for each stage.
        turn = (microbatch // stages * chunks + chunk) * stages + microbatch % stages
        reached = first_backward + stages - 1 - stage
        pause = stage if pauses and turn + stage >= reached else 0
        ticks[stage, Operation(FORWARD, microbatch, chunk)] = turn + stage + pause
        ticks[stage, Operation(BACKWARD, microbatch, chunks - 1 - chunk)] = turn + reached
    return Schedule.from_ticks(ticks)


def _with_late_weight_gradients(schedule: Schedule, draining: int) -> Schedule:
    """Holds each W back until it lengthens no tick, or until every stage has one to run.

    Args:
        draining: How many a stage runs in a tick that it has no other work in.
    """
    ticks = {(stage, operation): tick for stage, tick, operation in schedule.operations()}
    columns = list(zip(*schedule.cells, strict=True))
    waiting = [collections.deque[Operation]() for _ in schedule.cells]
    for tick, column in enumerate(columns):
        is_filling = all(each.kind != BACKWARD for each in column[0])
        room = max(map(len, column)) if is_filling else 1 + max(min(map(len, column)), 1)
        for stage, (cell, queue) in enumerate(zip(column, waiting, strict=True)):
            queue += (each._replace(kind=WEIGHTS) for each in cell if each.kind == BACKWARD)
            count = min(len(queue), room - len(cell) if cell else draining)
            for _ in range(len(queue) if tick == len(columns) - 1 else count):
                ticks[stage, queue.popleft()] = tick
    return Schedule.from_ticks(ticks)
