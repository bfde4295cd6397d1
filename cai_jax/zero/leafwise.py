"""A function of whole parameter trees, such as an Optax update, cut into a job for each weight.

The function is traced once on the user's own tree, so masks and per-leaf statistics are exact.
Only scalars may pass between weights. Where one depends on all of them, as a global norm does,
their arrays are visited once more: first for the scalars, and last for the results.
"""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

from jax.extend import core

from cai_jax.dataflow import Dataflow, Slice, shape_of, variables
from cai_jax.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Job:
    """One small program.

    Attributes:
        results: For a job that gives results of the function, their indices.
    """

    program: Slice
    results: tuple[int, ...] = ()


def cut_by_weight(
    program: core.Jaxpr,
    input_owners: Sequence[int | None],
    output_owners: Sequence[int | None],
    parked: set[core.Var],
) -> list[Job]:
    """Jobs in an order in which they can run. A weight's last job is the last to read its inputs.

    Args:
        input_owners, output_owners: The weight that each array belongs to, if any.
        parked: The inputs that have to be fetched. Scalars of the others need no job of their own.
    """
    flow = Dataflow(program)
    owners = {v: o for v, o in zip(program.invars, input_owners, strict=True) if o is not None}
    rounds, exports = _follow_owners(program, owners)
    fetched = flow.downstream(parked)
    parked_owners = {owners[var] for var in parked}
    exports = {var: None for var in exports if owners[var] in parked_owners and var in fetched}

    def own_job(outputs: Sequence[Any]) -> Slice:
        return flow.slice(outputs, lambda var: var not in owners and _is_scalar(var))

    by_owner = collections.defaultdict(list)
    for index, owner in enumerate(output_owners):
        by_owner[owner].append(index)
    shared = tuple(by_owner.pop(None, ()))
    last = [
        Job(own_job([program.outvars[index] for index in indices]), tuple(indices))
        for indices in by_owner.values()
    ]
    # Transfers start first, so that the weights that need none are updated while the last return.
    last.sort(key=lambda job: parked.isdisjoint(job.program.inputs))

    # Planned from the end, since each job has to give what the later ones read.
    jobs: list[Job] = []
    wanted: dict[core.Var, None] = {}

    def prepend(*earlier: Job) -> None:
        jobs[:0] = [job for job in earlier if job.program.outputs]
        wanted.update((var, None) for job in earlier for var in job.program.inputs)

    prepend(*last)
    prepend(Job(flow.slice([program.outvars[i] for i in shared], exports.__contains__), shared))
    for number in range(max(rounds.values(), default=0), -1, -1):
        by_weight = collections.defaultdict(list)
        for var in wanted:
            if var in exports and rounds[var] == number:
                by_weight[owners[var]].append(var)
        prepend(*(Job(own_job(outputs)) for outputs in by_weight.values()))
        scalars = [v for v in wanted if v not in owners and rounds.get(v) == number]
        prepend(Job(flow.slice(scalars, exports.__contains__)))
    return jobs


def _follow_owners(
    program: core.Jaxpr, owners: dict[core.Var, int]
) -> tuple[dict[core.Var, int], dict[core.Var, None]]:
    """Extends `owners` to every value that belongs to one weight.

    Returns:
        How many exchanges of scalars precede each value, and the scalars that leave their weight.
    """
    rounds: dict[core.Var, int] = {}
    exports: dict[core.Var, None] = {}
    for eqn in program.eqns:
        inputs = variables(eqn.invars)
        owned = [var for var in inputs if var in owners]
        whole = {owners[var] for var in owned if not _is_scalar(var)}
        if len(whole) > 1:
            raise UsageError(
                f"Offloading updates one weight at a time, but the optimizer's `{eqn.primitive}` "
                "spans several, as optax.MultiSteps, apply_if_finite, flatten and novograd do. Use "
                'another optimizer, or offload="none". Strategy(microbatches=...) accumulates, and '
                "non-finite steps are skipped already."
            )
        is_mixed = any(rounds.get(var) for var in inputs if var not in owners)
        candidates = whole or (set() if is_mixed else {owners[var] for var in owned})
        owner = candidates.pop() if len(candidates) == 1 else None
        leaving = [var for var in owned if owners[var] != owner]
        if owner is not None and leaving:
            raise UsageError(
                "Offloading cannot run an optimizer that applies one weight's statistic directly "
                'to another weight; use offload="none".'
            )
        exports |= dict.fromkeys(leaving)
        number = max((rounds.get(var, 0) + (var in leaving) for var in inputs), default=0)
        rounds |= dict.fromkeys(eqn.outvars, number)
        if owner is not None:
            owners |= dict.fromkeys(eqn.outvars, owner)
    return rounds, exports


def _is_scalar(var: core.Var) -> bool:
    return shape_of(var).size <= 1
