"""Runs a traced function a block at a time, with what other blocks need kept on the host.

The compiler would fetch everything at once, and hold a weight from its block's forward pass to its
backward pass. Here each use fetches anew, and barriers tie every copy to the block before it.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jaxtyping import PyTree

from cai_jax.dataflow import Dataflow, Slice, Values, constants, like, read, shape_of, variables
from cai_jax.inlining import Choice, inlined, is_plain_call
from cai_jax.zero.spaces import is_on_host, to_device, to_host

_SHORTEST_STAY = 4  # blocks: two to leave, and one to come back, with one to spare


def run_blockwise(
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    host_results: Callable[[Any], PyTree[bool]],
    is_block: Choice,
    parks_activations: bool,
) -> Any:
    """`function(*arguments)`, as if the arguments on the host were on the device.

    Args:
        host_results: From the results' shapes, which of them go to the host.
        parks_activations: Whether values that no block needs for a while wait on the host too.
    """
    space = jax.memory.Space.Device
    shapes = jax.tree.map(lambda x: jax.typeof(x).update(memory_space=space), arguments)
    program, returned = jax.make_jaxpr(function, return_shape=True)(*shapes)
    program = inlined(program, lambda eqn: is_plain_call(eqn) and not is_block(eqn))
    values = constants(program) | dict(zip(program.invars, jax.tree.leaves(arguments), strict=True))
    host = {var: values.pop(var) for var in program.invars if is_on_host(values[var])}
    flags = jax.tree.leaves(host_results(returned))
    leaving = set(variables(itertools.compress(program.outvars, flags)))
    stages = _stages(program, set(values), is_block)
    stays = _long_stays(stages) if parks_activations else set()

    def on_host(stage: Slice | None) -> Values:
        return {var: host[var] for var in (stage.inputs if stage else ()) if var in host}

    fetched = _move(on_host(stages[0]), to_device)
    sent: list[list[core.Var]] = [[], []]
    latest: Sequence[core.Var] = ()
    for stage, following in itertools.zip_longest(stages, stages[1:]):
        # A stage starts when the last has ended, its own copies have arrived, and those of two
        # stages ago have left. Only then may the next one's begin.
        made = {var: values[var] for var in latest if var in values}
        groups = made, fetched, on_host(following), {var: host[var] for var in sent[-2]}
        made, fetched, upcoming, gone = _together(groups)
        computed = stage.run(values | made | fetched)
        fetched, latest = _move(upcoming, to_device), stage.outputs
        values |= made | {var: computed[var] for var in stage.outputs}
        finished = [var for var in stage.outputs if var in leaving]
        waiting = [v for v in (*stage.inputs, *stage.outputs) if (id(stage), v) in stays]
        sent.append([var for var in finished + waiting if var in values])
        host |= gone | _move({var: values[var] for var in sent[-1]}, to_host)
        for var in sent[-1]:
            del values[var]

    def result(atom: Any, is_wanted_on_host: bool) -> Any:
        [value] = read(values | host, [atom])
        return to_host(value) if is_wanted_on_host else to_device(value)

    return like(returned, map(result, program.outvars, flags))


def _stages(program: core.Jaxpr, on_device: set[core.Var], is_block: Choice) -> list[Slice]:
    """Each block with whatever can run as soon as it has: its gradients' sums, or the head.

    What follows from the host's arrays alone, such as a cast, is part of each stage that needs it.
    """
    numbers, blocks = dict.fromkeys(on_device, 0), 0
    for eqn in program.eqns:
        sources = [numbers[var] for var in variables(eqn.invars) if var in numbers]
        blocks += is_block(eqn)
        if sources or is_block(eqn):
            numbers |= dict.fromkeys(eqn.outvars, blocks if is_block(eqn) else max(sources))
    flow, stages = Dataflow(program), list[Slice]()
    wanted = dict.fromkeys(variables(program.outvars))
    for number in range(blocks, -1, -1):
        own = [v for v in wanted if flow.producer(v) and numbers.get(v, blocks) == number]
        stage = flow.slice(own, lambda var, own=number: numbers.get(var, own) != own)  # type: ignore[misc]
        wanted |= dict.fromkeys(stage.inputs)
        stages.insert(0, stage)
    return stages


def _long_stays(stages: Sequence[Slice]) -> set[tuple[int, core.Var]]:
    """The `id` of a stage with each activation that the stages just after it do not read."""
    stays, last_seen = set(), dict[core.Var, int]()
    for number, stage in enumerate(stages):
        for var in filter(last_seen.__contains__, stage.inputs):
            if number - last_seen[var] >= _SHORTEST_STAY and shape_of(var).ndim > 1:
                stays.add((id(stages[last_seen[var]]), var))
            last_seen[var] = number
        last_seen |= dict.fromkeys(stage.outputs, number)
    return stays


def _move(values: Values, move: Callable[[Any], Any]) -> Values:
    return {var: move(value) for var, value in values.items()}


def _together(groups: Sequence[Values]) -> list[Values]:
    tied = jax.lax.optimization_barrier([list(group.values()) for group in groups])
    return [dict(zip(group, new, strict=True)) for group, new in zip(groups, tied, strict=True)]
