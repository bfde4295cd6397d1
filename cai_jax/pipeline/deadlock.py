"""Finds the segments that would hang if only some stages entered them.

Collectives among the devices of one stage are safe in a branch. A collective-permute waits for
every device of the mesh, and the compiler adds those by itself, to shift the shards of a split
dimension. Such a segment has to run on every stage, which then drops what it did not need.
"""

from cai_jax.hardware.hlo import Module
from cai_jax.pipeline.scopes import as_branch


def segments_with_permutes(text: str | None) -> frozenset[int]:
    """From the text of a compiled step."""
    module = Module.parse(text)

    def permutes(computation: str) -> bool:
        return any(
            each.opcode.startswith("collective-permute") or any(map(permutes, each.callees))
            for each in module.computations[computation]
        )

    return frozenset(
        branch.segment
        for each in module.instructions.values()
        if (branch := as_branch(each)) and any(map(permutes, each.callees))
    )
