"""The names by which a pipeline's passes and segments show in a compiled program and a profile."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from cai_jax.hardware.hlo import Instruction
from cai_jax.pipeline.schedule import BACKWARD, FORWARD, WEIGHTS

PIPELINE_SCOPE = "pipeline"
LOCKSTEP_SCOPE = "lockstep"  # around a loop that all stages run equally often
PASS_SCOPES = {FORWARD: "forward_pass", BACKWARD: "backward_pass", WEIGHTS: "weights_pass"}

_KINDS = {scope: kind for kind, scope in PASS_SCOPES.items()}
_BRANCH = re.compile(rf"({'|'.join(_KINDS)})/segment_(\d+)_of_parts_([\d_]+)/cond$")


class Branch(NamedTuple):
    """The conditional around one pass of one segment."""

    kind: str
    segment: int
    parts: tuple[int, ...]


def segment_scope(index: int, parts: Iterable[int]) -> str:
    return f"segment_{index}_of_parts_{'_'.join(map(str, parts))}"


def as_branch(instruction: Instruction) -> Branch | None:
    if instruction.opcode != "conditional" or not (match := _BRANCH.search(instruction.scope)):
        return None
    return Branch(_KINDS[match[1]], int(match[2]), tuple(map(int, match[3].split("_"))))


def is_lockstep_loop(instruction: Instruction) -> bool:
    return instruction.opcode == "while" and instruction.scope.endswith(f"/{LOCKSTEP_SCOPE}/while")


def is_outside_pipeline(instruction: Instruction) -> bool:
    """False if the compiler has dropped or shortened its name, since then nothing is known."""
    return instruction.scope.startswith("jit(") and f"/{PIPELINE_SCOPE}/" not in instruction.scope
