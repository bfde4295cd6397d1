"""Reads the text of a compiled program, as `compiled.as_text()` gives it."""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import NamedTuple, Self

CONTROL_FLOW = frozenset(("while", "call", "conditional"))

_MODULE = re.compile(r"HloModule ([^\s,]+)")
_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (.*?) ([a-z][\w\-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+\w*)\[([\d,<=]*)\]")
_REFERENCE = re.compile(r"%([\w.\-]+)")
_CALLEES = re.compile(
    r"\b(?:calls|body|to_apply|true_computation|false_computation)=%[\w.\-]+"
    r"|\bbranch_computations=\{[^}]*\}"
)
_METADATA = re.compile(r', metadata=\{(?:[^"}]|"(?:[^"\\]|\\.)*")*\}')


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bits(self) -> int:
        return int(width[0]) if (width := re.search(r"\d+", self.dtype)) else 8

    @property
    def bytes(self) -> int:
        return self.size * self.bits // 8


@dataclasses.dataclass(frozen=True)
class Instruction:
    """Equal instructions do the same work, wherever in the Python source they came from.

    Attributes:
        results: A tuple's arrays are flattened.
        operands: Names of other instructions.
        attributes: The text after the operands, less the metadata.
        scope: JAX's name stack, such as "jit(step)/transpose(jvp(block_0))/dot_general".
        scheduling_name: What the scheduler called it; a few instructions are renamed after that.
    """

    name: str
    opcode: str
    results: tuple[Array, ...]
    operands: tuple[str, ...]
    attributes: str
    is_root: bool
    scope: str = dataclasses.field(compare=False)
    scheduling_name: str = dataclasses.field(compare=False)

    def find(self, pattern: str) -> str:
        """The first group of a regular expression in the attributes, or ""."""
        return _find(pattern, self.attributes)

    @property
    def target(self) -> str:
        return self.find(r'custom_call_target="([^"]*)"') if self.opcode == "custom-call" else ""

    @property
    def callees(self) -> list[str]:
        """The computations that it runs, less a loop's condition."""
        return _REFERENCE.findall(" ".join(_CALLEES.findall(self.attributes)))

    @property
    def trips(self) -> int | None:
        """How often a loop runs, if the compiler knows."""
        count = self.find(r'"known_trip_count":\s*\{"n":\s*"(\d+)"')
        return int(count) if count else None


@dataclasses.dataclass(frozen=True)
class Module:
    """One device's program. A computation lists its instructions in the order of their running."""

    name: str
    entry: str
    computations: dict[str, list[Instruction]]
    instructions: dict[str, Instruction]

    @classmethod
    def parse(cls, text: str | None) -> Self:
        computations: dict[str, list[Instruction]] = {}
        entry, current = "", []
        for line in (text or "").splitlines():
            if header := _COMPUTATION.match(line):
                current = computations[header[2]] = []
                entry = header[2] if header[1] else entry
            elif match := _INSTRUCTION.match(line):
                current.append(_instruction(*match.groups()))
        if not entry:
            raise ValueError("This is not the text of a compiled program: it has no ENTRY.")
        by_name = {each.name: each for body in computations.values() for each in body}
        return cls(_find(_MODULE.pattern, text or ""), entry, computations, by_name)

    def inputs(self, instruction: Instruction) -> list[Array]:
        return [array for name in instruction.operands for array in self.instructions[name].results]

    def inside(self, instruction: Instruction) -> Iterator[Instruction]:
        """An instruction, and all that a fusion or an asynchronous call wraps."""
        yield instruction
        if callee := instruction.find(r"\bcalls=%([\w.\-]+)"):
            for inner in self.computations[callee]:
                yield from self.inside(inner)

    def executed(self, computation: str = "") -> Iterator[tuple[Instruction, float]]:
        """Each instruction outside fusions, and how often one run of the program reaches it.

        A loop of unknown length counts once, and a conditional's branches are equally likely.
        """
        for instruction in self.computations[computation or self.entry]:
            if instruction.opcode not in CONTROL_FLOW:
                yield instruction, 1
                continue
            callees, trips = instruction.callees, instruction.trips
            calls = dict.fromkeys(callees, (1 if trips is None else trips) / len(callees))
            if condition := instruction.find(r"\bcondition=%([\w.\-]+)"):
                calls[condition] = calls[callees[0]] + 1
            for callee, times in calls.items():
                yield from ((inner, times * count) for inner, count in self.executed(callee))


def parse_arrays(text: str) -> tuple[Array, ...]:
    shapes = _ARRAY.findall(text)
    return tuple(Array(t, tuple(map(int, re.findall(r"\d+", dims)))) for t, dims in shapes)


def _instruction(
    root: str | None, name: str, results: str, opcode: str, operands: str, rest: str
) -> Instruction:
    is_literal = opcode in ("constant", "parameter")  # their parentheses hold a value
    return Instruction(
        name=name,
        opcode=opcode,
        results=parse_arrays(results),
        operands=() if is_literal else tuple(_REFERENCE.findall(operands)),
        attributes=(operands if is_literal else "") + _METADATA.sub("", rest, count=1),
        is_root=bool(root),
        scope=_find(r'op_name="([^"]*)"', rest),
        scheduling_name=_find(r'scheduling_name="([^"]*)"', rest) or name,
    )


def _find(pattern: str, text: str) -> str:
    return match[1] if (match := re.search(pattern, text)) else ""
