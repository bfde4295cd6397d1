"""The schedules that have names."""

import collections
import functools
import itertools

from cai_jax.errors import UsageError
from cai_jax.pipeline.schedule import BACKWARD, FORWARD, WEIGHTS, Operation, Schedule
from cai_jax.strategy import SCHEDULE_NAMES, Strategy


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
    # Microbatches go through all of a stage's chunks in groups of one for each stage.
    turns = {
        (microbatch, chunk): (microbatch // stages * chunks + chunk) * stages + microbatch % stages
        for microbatch, chunk in itertools.product(range(microbatches), range(chunks))
    }
    first_backward = stages + max(turns.values()) if name == "gpipe" else stages * chunks - 1
    ticks = {}
    for stage, ((microbatch, chunk), turn) in itertools.product(range(stages), turns.items()):
        ticks[stage, Operation(FORWARD, microbatch, chunk)] = turn + stage
        backward = Operation(BACKWARD, microbatch, chunks - 1 - chunk)
        ticks[stage, backward] = first_backward + turn + stages - 1 - stage
    schedule = Schedule.from_ticks(ticks)
    return _with_late_weight_gradients(schedule) if name == "zero_bubble" else schedule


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


def _with_late_weight_gradients(schedule: Schedule) -> Schedule:
    """Gives each W to the first tick in which its stage would otherwise wait for another."""
    ticks = {(stage, operation): tick for stage, tick, operation in schedule.operations()}
    columns = list(zip(*schedule.cells, strict=True))
    waiting: list[collections.deque[Operation]] = [collections.deque() for _ in schedule.cells]
    for tick, column in enumerate(columns):
        room = 3 if all(len(cell) == 2 for cell in column) else 2
        for stage, (cell, queue) in enumerate(zip(column, waiting, strict=True)):
            queue += (each._replace(kind=WEIGHTS) for each in cell if each.kind == BACKWARD)
            count = len(queue) if tick == len(columns) - 1 else min(len(queue), room - len(cell))
            ticks |= {(stage, queue.popleft()): tick for _ in range(count)}
    return Schedule.from_ticks(ticks)
