"""Finds the segments that would hang if only some stages entered them.

Collectives among the devices of one stage are safe in a branch. A collective-permute waits for
every device of the mesh, and the compiler adds those by itself, to shift the shards of a split
dimension. Such a segment has to run on every stage, which then drops what it did not need.
"""

import re

from cai_jax.hardware.hlo import Module

SEGMENT_SCOPE = "segment_{}"


def segments_with_permutes(text: str | None) -> frozenset[int]:
    """From the text of a compiled step."""
    module = Module.parse(text)

    def permutes(computation: str) -> bool:
        return any(
            each.opcode.startswith("collective-permute") or any(map(permutes, each.callees))
            for each in module.computations[computation]
        )

    return frozenset(
        int(segment[1])
        for each in module.instructions.values()
        if (segment := re.search(SEGMENT_SCOPE.format(r"(\d+)"), each.scope))
        and each.opcode == "conditional"
        and any(map(permutes, each.callees))
    )
