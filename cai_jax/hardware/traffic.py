"""Which devices a compiled program's collectives join, and how much each one receives."""

import collections
import re
from collections.abc import Container
from typing import Any

import numpy as np

from cai_jax.hardware.costs import operations
from cai_jax.hardware.hlo import Instruction, Module

# Of an operand's size, for each other device of the group, by the least that any algorithm needs.
_SHARES = {
    "all-gather": lambda _: 1,
    "all-reduce": lambda devices: 2 / devices,
    "all-to-all": lambda devices: 1 / devices,
    "reduce-scatter": lambda devices: 1 / devices,
    "collective-permute": lambda devices: 1 / (devices - 1),  # all of it, from one
}


def received_bytes(
    module: Module, devices: int, only: Container[str] | None = None
) -> collections.Counter[str]:
    """By the kind of collective, for one run of the program, or of `only` these instructions."""
    totals: Any = collections.Counter()
    for name, operation in operations(module).items():
        is_start = not module.instructions[name].opcode.endswith("-done")
        if not (is_start and operation.kind == "collective" and (only is None or name in only)):
            continue
        for part in module.inside(module.instructions[name]):
            kind, size = (
                part.opcode.removesuffix("-start"),
                len(first_group(part) or range(devices)),
            )
            pairs = re.findall(r"(\d+),(\d+)", part.find(r"source_target_pairs=\{(.*?\})\}"))
            if kind in _SHARES and size > 1 and (not pairs or any(a != b for a, b in pairs)):
                operands = sum(array.bytes for array in module.inputs(part))
                totals[kind] += operation.runs * operands * (size - 1) * _SHARES[kind](size)
    return totals


def first_group(instruction: Instruction) -> list[int] | None:
    """None if it has no groups, and empty if it joins all devices or the notation is unknown."""
    if not (groups := instruction.find(r"\breplica_groups=(.*)")):
        return None

    def numbers(text: str) -> list[int]:
        return list(map(int, re.findall(r"\b\d+", text)))

    def devices(shape: list[int]) -> np.ndarray:
        return np.arange(np.prod(shape)).reshape(shape)

    if listed := re.match(r"\{\{([\d,]+)\}", groups):
        return numbers(listed[1])
    if grid := re.match(r"\[\d+,(\d+)\]<=\[([\d,]+)\](?:T\(([\d,]+)\))?", groups):
        ids = devices(numbers(grid[2]))
        return list((ids.transpose(numbers(grid[3])) if grid[3] else ids).flat[: int(grid[1])])
    if mesh := re.match(r"mesh\[([^\]]*)\] \{([^}]*)\}", groups):
        names, sizes = zip(*(axis.split("=") for axis in mesh[1].split(",")), strict=True)
        along = tuple(slice(None if name in mesh[2] else 1) for name in names)
        return list(devices(list(map(int, sizes)))[along].flat)
    return []
