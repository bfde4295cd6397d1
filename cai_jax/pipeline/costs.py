"""What each part's passes cost in a compiled step."""

import collections
from typing import Any

from cai_jax.hardware import Rates
from cai_jax.hardware.costs import operations
from cai_jax.hardware.hlo import Module
from cai_jax.pipeline.schedule import KINDS, Costs
from cai_jax.pipeline.scopes import as_branch


def compiled_costs(compiled: Any, rates: Rates) -> list[Costs]:
    """Seconds at a card's peak rates, for each part of the model. Collectives count as free.

    Args:
        compiled: From `train_step.lower(state, batch).compile()`.
    """
    module = Module.parse(compiled.as_text())
    seconds: dict[tuple[int, str], float] = collections.defaultdict(float)
    for each in module.instructions.values():
        if branch := as_branch(each):
            sides = (operations(module, side).values() for side in each.callees)
            time = max(sum(operation.floor(rates) for operation in side) for side in sides)
            for part in branch.parts:
                seconds[part, branch.kind] += time
    parts = sorted({part for part, _ in seconds})
    return [Costs(*(seconds[part, kind] for kind in KINDS)) for part in parts]
