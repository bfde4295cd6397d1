"""Finds the code of a compiled step that would hang if only some stages entered it.

Collectives among the devices of one stage are safe in a branch. A collective-permute waits for
every device of the mesh, and the compiler adds those by itself, to shift the shards of a split
dimension. Such a segment has to run on every stage, which then drops what it did not need.
"""

import functools

import jax

from cai_jax.errors import UsageError
from cai_jax.hardware.hlo import Instruction, Module
from cai_jax.hardware.traffic import first_group
from cai_jax.pipeline.scopes import as_branch, is_lockstep_loop, is_outside_pipeline
from cai_jax.sharding.mesh import PIPELINE


def segments_with_permutes(text: str | None) -> frozenset[int]:
    """From the text of a step compiled for the current mesh.

    Raises:
        UsageError: If all stages must meet in another branch or loop on which they could disagree.
    """
    module, mesh = Module.parse(text), jax.sharding.get_abstract_mesh()
    stage_size, segments = mesh.size // mesh.shape[PIPELINE], set()

    def inside(instruction: Instruction) -> list[Instruction]:
        names = [*instruction.callees, instruction.find(r"\bcondition=%([\w.\-]+)")]
        return [inner for name in names if name for inner in module.computations[name]]

    @functools.cache
    def joins_stages(name: str) -> bool:
        each = module.instructions[name]
        return _spans_stages(each, stage_size) or any(joins_stages(x.name) for x in inside(each))

    def visit(instructions: list[Instruction], on_a_stage: bool) -> None:
        for each in (each for each in instructions if joins_stages(each.name)):
            differs_by_stage = on_a_stage or not is_outside_pipeline(each)
            if branch := as_branch(each):
                segments.add(branch.segment)
            elif differs_by_stage and _depends_on_data(each):
                raise UsageError(
                    "A cond, switch or while_loop of the model would hang a pipeline: it shifts "
                    "shards between devices, as rolling or slicing a split axis does, and stages "
                    "may choose differently. Use jnp.where or a scan, or move that code out of it. "
                    f"It is {each.scope or each.name}."
                )
            visit(inside(each), differs_by_stage)

    visit(module.computations[module.entry], on_a_stage=False)
    return frozenset(segments)


def _depends_on_data(instruction: Instruction) -> bool:
    if instruction.opcode == "while":
        return instruction.trips is None and not is_lockstep_loop(instruction)
    return instruction.opcode == "conditional"


def _spans_stages(instruction: Instruction, stage_size: int) -> bool:
    """The pipeline is the mesh's first axis. Groups in an unknown notation count as spanning it."""
    if instruction.opcode.startswith("collective-permute"):
        return True
    if (group := first_group(instruction)) is None:
        return False
    return max(group, default=stage_size) >= stage_size
