"""Where values wait between one segment and the next, on one stage or on their way to another."""

import collections
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.extend import core

from cai_jax.dataflow import shape_of, variables
from cai_jax.pipeline.segments import Column, Segment, select

type Contents = dict[int, jax.Array]  # by register


class Registers:
    """Values of one shape and type share a register unless they are needed at the same time.

    Attributes:
        crossings: For each register, the parts that hand its content on to the next part.
        differentiated: The registers for whose content a gradient comes back.
    """

    def __init__(self, segments: Sequence[Segment]) -> None:
        turns = sorted(
            (part, order, member)
            for order, segment in enumerate(segments)
            for member, part in enumerate(segment.parts)
        )
        last_read = {
            column[member]: (part, order)
            for part, order, member in turns
            for column in segments[order].arguments
        }
        self.number: dict[core.Var, int] = {}
        self.shapes: list[jax.ShapeDtypeStruct] = []
        self.crossings: dict[int, set[int]] = collections.defaultdict(set)
        self.differentiated: set[int] = set()
        busy_until: list[tuple[int, int]] = []
        for part, order, member in turns:
            outputs = (layer.pieces[member].outputs for layer in segments[order].layers)
            for var in variables(itertools.chain(*outputs)):
                if var not in segments[order].cut.computed or var in self.number:
                    continue
                if (until := last_read.get(var)) is None:
                    continue
                shape = shape_of(var)
                free = (n for n, end in enumerate(busy_until) if end <= (part, order))
                number = next((n for n in free if self.shapes[n] == shape), len(self.shapes))
                self.shapes[number : number + 1], busy_until[number : number + 1] = [shape], [until]
                self.number[var] = number
                self.crossings[number].update(range(part, until[0]))
                if segments[order].cut.needs_gradient(var):
                    self.differentiated.add(number)

    def holding(self, column: Column) -> list[int]:
        return sorted({self.number[var] for var in variables(column) if var in self.number})

    def read(
        self, contents: Contents, column: Column, member: Any, others: Mapping[core.Var, Any]
    ) -> Any:
        """This member's value, from its register or, if it has none, from `others`."""
        numbers = map(self.number.get, column)
        options = [
            contents[n] if n in contents else others[v]
            for n, v in zip(numbers, column, strict=True)
        ]
        return select(options, member)

    def write(self, contents: Contents, column: Column, member: Any, value: Any) -> Contents:
        numbers, changed = list(map(self.number.get, column)), {}
        for number in contents.keys() & set(numbers):
            options = [value if each == number else contents[number] for each in numbers]
            changed[number] = select(options, member)
        return contents | changed
