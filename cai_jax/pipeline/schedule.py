"""A schedule: what each stage does in each tick."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Self

from cai_jax.errors import UsageError

FORWARD, BACKWARD, WEIGHTS = KINDS = ("F", "B", "W")

_IDLE = "."
_OPERATION = re.compile(r"([FBW])(\d{1,9})(?::(\d{1,9}))?", re.ASCII)


class Operation(NamedTuple):
    """One pass of one microbatch through one of a stage's chunks, written `F3` or `F3:1`.

    F is the forward pass and B the backward pass. If a schedule has W, that is the weights'
    gradients, and B only what the previous stage waits for.
    """

    kind: str
    microbatch: int
    chunk: int = 0

    def __str__(self) -> str:
        return f"{self.kind}{self.microbatch}" + f":{self.chunk}" * (self.chunk > 0)


class Costs(NamedTuple):
    """The time of each pass through one chunk, in any unit. `backward` leaves out `weights`."""

    forward: float = 1.0
    backward: float = 1.0
    weights: float = 1.0


type Cell = tuple[Operation, ...]

EQUAL_COSTS = Costs()


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Stages move in lock step: what one sends in a tick, its neighbour can use from the next.

    Chunks go round the stages, so chunk `c` of stage `s` is part `c * stages + s` of the model.
    A schedule that could not run is refused when it is made.

    Example:
        >>> Schedule.parse(["F0 F1 B0 B1", ". F0+B0 F1+B1 ."]).idle_share()
        0.3333333333333333

    Attributes:
        cells: By stage and tick, the operations in their order.
    """

    cells: tuple[tuple[Cell, ...], ...]

    def __post_init__(self) -> None:
        if problem := next(self._problems(), None):
            raise UsageError(f"This pipeline schedule cannot run: {problem}.")

    @classmethod
    def parse(cls, rows: Sequence[str]) -> Self:
        """From a line for each stage, with a word for each tick: `.`, `F0` or `F1+B0+W0`."""
        cells = [[_parse_cell(word) for word in row.split()] for row in rows]
        ticks = max(map(len, cells), default=0)
        return cls(tuple((*row, *[()] * (ticks - len(row))) for row in cells))

    @classmethod
    def from_ticks(cls, ticks: Mapping[tuple[int, Operation], int]) -> Self:
        """From the tick of each `(stage, operation)`. Ticks without any work are dropped."""
        stages = 1 + max((stage for stage, _ in ticks), default=-1)
        cells: list[dict[int, Cell]] = [
            dict.fromkeys(sorted(set(ticks.values())), ()) for _ in range(stages)
        ]
        for (stage, operation), tick in ticks.items():
            cells[stage][tick] += (operation,)
        return cls(tuple(tuple(map(_in_order, row.values())) for row in cells))

    @property
    def rows(self) -> tuple[str, ...]:
        """The lines that `parse` reads, and that `Strategy(pipeline_schedule=...)` takes."""
        words = [["+".join(map(str, cell)) or _IDLE for cell in row] for row in self.cells]
        widths = [max(map(len, column)) for column in zip(*words, strict=True)]
        return tuple(" ".join(map(str.ljust, row, widths)).rstrip() for row in words)

    def __str__(self) -> str:
        return "\n".join(self.rows)

    @property
    def stages(self) -> int:
        return len(self.cells)

    @functools.cached_property
    def microbatches(self) -> int:
        return 1 + max(operation.microbatch for *_, operation in self.operations())

    @functools.cached_property
    def chunks(self) -> int:
        return 1 + max(operation.chunk for *_, operation in self.operations())

    @functools.cached_property
    def kinds(self) -> tuple[str, ...]:
        splits_backward = any(operation.kind == WEIGHTS for *_, operation in self.operations())
        return KINDS if splits_backward else KINDS[:2]

    def operations(self) -> Iterator[tuple[int, int, Operation]]:
        """Each operation, after its stage and its tick."""
        for stage, row in enumerate(self.cells):
            for tick, cell in enumerate(row):
                yield from ((stage, tick, operation) for operation in cell)

    @functools.cached_property
    def ticks(self) -> dict[tuple[str, int, int], int]:
        """When each operation runs, by its kind, its part of the model and its microbatch."""
        return {
            (kind, chunk * self.stages + stage, microbatch): tick
            for stage, tick, (kind, microbatch, chunk) in self.operations()
        }

    def duration(self, stage: int, operation: Operation, costs: Costs | Sequence[Costs]) -> float:
        if not isinstance(costs, Costs):
            if len(costs) != (parts := self.stages * self.chunks) or not isinstance(
                costs[0], Costs
            ):
                raise UsageError(f"Give one Costs, or a list of {parts}: one for each part.")
            costs = costs[operation.chunk * self.stages + stage]
        includes_weights = operation.kind == BACKWARD and WEIGHTS not in self.kinds
        return costs[KINDS.index(operation.kind)] + costs.weights * includes_weights

    def tick_durations(self, costs: Costs | Sequence[Costs]) -> list[float]:
        """A tick lasts as long as its busiest stage works."""
        return [
            max(
                sum(self.duration(stage, op, costs) for op in cell)
                for stage, cell in enumerate(tick)
            )
            for tick in zip(*self.cells, strict=True)
        ]

    def idle_share(self, costs: Costs | Sequence[Costs] = EQUAL_COSTS) -> float:
        """The share of a step that the stages spend waiting, if transfers take no time.

        Args:
            costs: The same for all parts of the model, or each part's own.
        """
        busy = sum(self.duration(stage, op, costs) for stage, _, op in self.operations())
        total = self.stages * sum(self.tick_durations(costs))
        return (total - busy) / total

    def _problems(self) -> Iterator[str]:
        if not any(self.operations()):
            yield "it has no operations"
        if len(set(map(len, self.cells))) > 1:
            yield "its stages have different numbers of ticks"
        for stage, row in enumerate(self.cells):
            yield from (f"stage {stage} {problem}" for problem in self._stage_problems(row))
        last = self.stages * self.chunks - 1
        for (kind, part, microbatch), tick in self.ticks.items():
            # Each earlier operation, and by how many ticks: one where a message has to travel.
            needs = {
                FORWARD: {(FORWARD, part - 1, microbatch): 1, (FORWARD, part, microbatch - 1): 1},
                BACKWARD: {(BACKWARD, part + 1, microbatch): 1, (FORWARD, last, microbatch): 0},
                WEIGHTS: {(BACKWARD, part, microbatch): 0},
            }
            for earlier, gap in needs[kind].items():
                if (ready := self.ticks.get(earlier, -1) + gap) > tick:
                    yield (
                        f"{self._name(kind, part, microbatch)} is in tick {tick}, but follows "
                        f"{self._name(*earlier)}; move it to tick {ready} or later"
                    )

    def _stage_problems(self, row: Sequence[Cell]) -> Iterator[str]:
        seen: set[Operation] = set()
        for tick, cell in enumerate(row):
            for operation in cell:
                if operation.kind not in KINDS or min(operation[1:]) < 0:
                    yield f"has {operation!r}; use F, B or W and numbers from 0"
                if operation in seen:
                    yield f"runs {operation} twice; remove one"
                seen.add(operation)
            if not re.fullmatch("F?B?W*", "".join(operation.kind for operation in cell)):
                yield (
                    f"has {'+'.join(map(str, cell))} in tick {tick}; a tick holds at most one F, "
                    "then at most one B, then any W"
                )
        for kind, microbatch in itertools.product(self.kinds, range(len(seen) + 1)):
            for chunk in range(self.chunks * (microbatch < self.microbatches)):
                if (operation := Operation(kind, microbatch, chunk)) not in seen:
                    yield f"never runs {operation}; add it"

    def _name(self, kind: str, part: int, microbatch: int) -> str:
        chunk, stage = divmod(part, self.stages)
        return f"{Operation(kind, microbatch, chunk)} of stage {stage}"


def _in_order(cell: Cell) -> Cell:
    return tuple(sorted(cell, key=lambda operation: "".join(KINDS).find(operation.kind)))


def _parse_cell(word: str) -> Cell:
    matches = [] if word == _IDLE else [_OPERATION.fullmatch(part) for part in word.split("+")]
    if not all(matches):
        raise UsageError(
            f"A pipeline schedule has {word!r} for a tick; write {_IDLE!r} for an idle one, or "
            "operations such as F0, B2:1 (microbatch 2, chunk 1) or F1+B0+W0."
        )
    return tuple(Operation(m[1], int(m[2]), int(m[3] or 0)) for m in filter(None, matches))
