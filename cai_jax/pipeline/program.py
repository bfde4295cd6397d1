"""From one microbatch's function to all microbatches' sums, computed by a pipeline."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import P
from jax.extend import core
from jax.interpreters import partial_eval
from jaxtyping import Array, Int, PyTree

from cai_jax.dataflow import Values, constants, like, read
from cai_jax.inlining import inlined, is_plain_call
from cai_jax.pipeline.balance import deal
from cai_jax.pipeline.cut import Cut, Update, Weight, cut_at_stack, is_block
from cai_jax.pipeline.executor import execute
from cai_jax.pipeline.indexing import stage_bind
from cai_jax.pipeline.kinds import classify
from cai_jax.pipeline.registers import Registers
from cai_jax.pipeline.schedule import Schedule
from cai_jax.pipeline.scopes import PIPELINE_SCOPE
from cai_jax.pipeline.segments import make_segments
from cai_jax.pipeline.stacking import on_stages
from cai_jax.pipeline.worker import Memory, Setup, Worker
from cai_jax.sharding.batch import count_rows
from cai_jax.sharding.context import axis_size
from cai_jax.sharding.mesh import PIPELINE, REPLICA_AXES
from cai_jax.sharding.reshard import constrain
from cai_jax.strategy import Strategy
from cai_jax.zero.placement import Placement


@dataclasses.dataclass(frozen=True)
class Plan:
    """What the host decides about a pipeline.

    Attributes:
        masked: The segments that all stages run together, since a branch would deadlock.
    """

    schedule: Schedule
    masked: frozenset[int] = frozenset()


class Arguments(NamedTuple):
    weights: tuple[Array, ...]
    buffers: tuple[Array, ...]
    batch: PyTree
    shared: PyTree  # the same for all microbatches


class Sums(NamedTuple):
    figures: PyTree
    gradients: list[Array]  # of the trained weights, split as they are stored
    buffers: dict[int, Array]  # those that change with the weights, by index


class Pipeline:
    """`function(arguments) -> loss, figures, buffers`, traced as a stage would run it.

    Attributes:
        learned_figures: For each figure, whether it depends on the weights.
    """

    def __init__(self, function: Callable[[Arguments], Any], arguments: Arguments) -> None:
        """The batch of `arguments` has a leading axis of microbatches."""
        first = arguments._replace(batch=jax.tree.map(lambda x: x[0], arguments.batch))
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), first)

        def trace() -> tuple[core.Jaxpr, Any]:
            program, returned = jax.make_jaxpr(function, return_shape=True)(shapes)
            return inlined(program, lambda eqn: is_plain_call(eqn) and not is_block(eqn)), returned

        self._program, returned = _on_a_stage(trace)
        self._rows = count_rows(shapes.batch)
        self._inputs: Any = like(shapes, self._program.invars)
        self._outputs = like(returned, self._program.outvars)

        # A random stream's count changes without the weights; a running mean needs them.
        learned, self._learned_buffers = set(self._inputs.weights), []
        while True:
            sources = [var in learned for var in self._program.invars]
            reached = partial_eval.partial_eval_jaxpr_nounits(self._program, sources, False)[2]
            _, self.learned_figures, buffers = like(returned, reached)
            self._learned_buffers = [index for index, each in enumerate(buffers) if each]
            if learned >= (more := {self._inputs.buffers[i] for i in self._learned_buffers}):
                break
            learned |= more

    def run(
        self,
        plan: Plan,
        strategy: Strategy,
        depth: int,
        weights: Sequence[Weight],
        buffers: Sequence[tuple[str, Placement]],
        arguments: Arguments,
        buffer_history: Sequence[Array],
    ) -> Sums:
        """Runs the schedule, or its forward passes if no weight is trained.

        Args:
            buffers: The path and the placement of each.
            buffer_history: The buffers as each microbatch finds them. Only those that do not
                depend on the weights are read, so that the others can be dead code.
        """
        loss, figures, new_buffers = self._outputs
        olds, scalars = self._inputs.buffers, [loss, *jax.tree.leaves(figures)]
        updates = {olds[i]: Update(*buffers[i], new_buffers[i]) for i in self._learned_buffers}
        roles = dict(zip(self._inputs.weights, weights, strict=True))
        cut = _on_a_stage(lambda: cut_at_stack(self._program, depth, roles, updates, scalars))
        setup, workers = _on_a_stage(lambda: self._hire(cut, plan, strategy, len(scalars)))

        given = dict(zip(self._program.invars, jax.tree.leaves(arguments), strict=True))
        by_microbatch = {var: given[var] for var in jax.tree.leaves(self._inputs.batch)} | {
            old: history
            for old, new, history in zip(olds, new_buffers, buffer_history, strict=True)
            if new is not old and old not in updates
        }
        fixed = {v: x for v, x in given.items() if v not in roles | updates | by_microbatch}

        def stage(number: Array, stacks: Any, varying: list[Array], same: list[Array]) -> Any:
            def feed(wanted: Sequence[core.Var], microbatch: Int[Array, ""]) -> Values:
                known = constants(self._program) | dict(zip(fixed, same, strict=True))
                known |= zip(by_microbatch, (x[microbatch] for x in varying), strict=True)
                return cut.flow.slice(wanted).run(known, stage_bind())

            own = jax.tree.map(lambda stack: stack[0], stacks)
            memories = [
                worker.empty_memory(*each) for worker, each in zip(workers, own, strict=True)
            ]
            memories = execute(setup, workers, memories, feed, number[0])
            results = [each._replace(weights=[], stashes=()) for each in memories]
            return jax.tree.map(lambda x: x[None], results)

        with jax.named_scope(PIPELINE_SCOPE):
            stacks = [_deal(worker, given) for worker in workers]
            memories = _over_stages(stage, (P(PIPELINE), P(PIPELINE), P(), P()))(
                jnp.arange(plan.schedule.stages),
                stacks,
                [*by_microbatch.values()],
                [*fixed.values()],
            )
            collected = _collect(workers, memories)
        totals = [total[-1] for total in memories[-1].figures[1:]]
        trained = [var for var, weight in roles.items() if weight.is_trained]
        return Sums(
            like(figures, totals),
            [sum(collected[var], jnp.zeros_like(given[var])) for var in trained],
            {index: collected[olds[index]][0] for index in self._learned_buffers},
        )

    def _hire(
        self, cut: Cut, plan: Plan, strategy: Strategy, figures: int
    ) -> tuple[Setup, list[Worker]]:
        schedule, pieces = plan.schedule, classify(cut)
        dealt = deal([piece.cost for piece in pieces], schedule.stages * schedule.chunks)
        segments = make_segments(cut, pieces, dealt, strategy)
        reduces_once = strategy.zero < 2 or axis_size(*REPLICA_AXES) == 1
        rows = self._rows if reduces_once else None
        setup = Setup(schedule, Registers(segments), strategy, rows)
        return setup, [
            Worker(index, segment, setup, figures * (segment is segments[-1]), index in plan.masked)
            for index, segment in enumerate(segments)
        ]


def _deal(worker: Worker, given: Values) -> tuple[list[Array], list[Array]]:
    segment, weights = worker.segment, []
    for column in segment.weights:
        placement = segment.cut.weights[column[0]].placement
        stack = worker.shelves.deal(read(given, column), placement)
        is_gathered = worker.setup.strategy.zero < 3
        weights.append(constrain(stack, [on_stages(placement.compute_spec)] * is_gathered))
    places = [segment.cut.updates[column[0]].placement for column in segment.state]
    return weights, [*map(worker.shelves.deal, (read(given, c) for c in segment.state), places)]


def _collect(workers: Sequence[Worker], memories: Sequence[Memory]) -> dict[core.Var, list[Array]]:
    """Each weight's gradients, one from every part that uses it, and each buffer's last value."""
    collected = collections.defaultdict(list)
    for worker, memory in zip(workers, memories, strict=True):
        segment, arrays = worker.segment, []
        for column, sums, spec in zip(
            worker.trained, memory.gradients, worker.gradient_specs(), strict=True
        ):
            placement = segment.cut.weights[column[0]].placement
            sums = constrain(sums, [on_stages(spec)])
            if column[0].aval.dtype == jnp.bfloat16:  # halves the traffic; fp16 could overflow
                sums = sums.astype(jnp.bfloat16)
            sums = jax.lax.reduce_sum(sums, range(2, sums.ndim - len(placement.shape)))
            arrays += worker.shelves.collect(sums, placement)
        for column, stack in zip(segment.state, memory.state, strict=True):
            arrays += worker.shelves.collect(stack, segment.cut.updates[column[0]].placement)
        for var, array in zip(
            itertools.chain(*worker.trained, *segment.state), arrays, strict=True
        ):
            collected[var].append(array)
    return collected


def _over_stages(function: Callable[..., Any], in_specs: Any) -> Any:
    """Only the pipeline axis is manual: on a stage, the compiler still lays out the others."""
    return jax.shard_map(
        function, in_specs=in_specs, out_specs=P(PIPELINE), axis_names={PIPELINE}, check_vma=False
    )


def _on_a_stage[T](tracing: Callable[[], T]) -> T:
    """What is traced here can later be run on a stage: types record which axes are manual."""
    results: list[T] = []
    jax.eval_shape(_over_stages(lambda: results.append(tracing()), ()))
    return results[0]
