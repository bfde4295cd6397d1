"""One segment's passes, as a stage runs them on its own weights, stashes and gradient sums."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jax.extend import core
from jaxtyping import Array, Int

from cai_jax.dataflow import Values, read, shape_of
from cai_jax.pipeline import timetable
from cai_jax.pipeline.indexing import stage_bind
from cai_jax.pipeline.passes import Inputs, Outputs, split_passes
from cai_jax.pipeline.registers import Contents, Registers
from cai_jax.pipeline.schedule import BACKWARD, FORWARD, WEIGHTS, Schedule
from cai_jax.pipeline.scopes import segment_scope
from cai_jax.pipeline.segments import Column, Segment
from cai_jax.pipeline.stacking import Shelves
from cai_jax.sharding.context import active_axes
from cai_jax.sharding.mesh import REPLICA_AXES
from cai_jax.strategy import Strategy

type Feed = Callable[[Sequence[core.Var], Int[Array, ""]], Values]  # a microbatch's own values


class Memory(NamedTuple):
    """What a stage holds for one segment. Each array's first axis is a chunk's row, or a slot."""

    weights: list[Array]
    state: list[Array]
    stashes: tuple[list[Array], ...]  # of the forward and of the backward pass
    gradients: list[Array]
    figures: list[Array]


class Job(NamedTuple):
    part: Int[Array, ""]
    microbatch: Int[Array, ""]
    member: Int[Array, ""]  # the part's index in the segment
    counts: Any  # False if this stage runs only because another does; None if it never has to


class Setup(NamedTuple):
    """What all of a step's workers share."""

    schedule: Schedule
    registers: Registers
    strategy: Strategy
    unreduced_rows: int | None  # a microbatch's, if gradients are reduced only after the last


class Worker:
    def __init__(
        self, index: int, segment: Segment, setup: Setup, figures: int, is_masked: bool
    ) -> None:
        """`figures` is the number of them, which only the last segment has."""
        self.segment, self.setup, self.is_masked = segment, setup, is_masked
        self.scope = segment_scope(index, segment.parts)
        schedule, registers, cut = setup.schedule, setup.registers, segment.cut
        self.shelves = Shelves(segment.parts, schedule.stages)
        self._members = np.full(schedule.stages * schedule.chunks + 1, timetable.IDLE, np.int32)
        self._members[list(segment.parts)] = range(len(segment.parts))

        def differentiated(columns: Sequence[Column]) -> list[Column]:
            return [column for column in columns if any(map(cut.needs_gradient, column))]

        outputs = [column for layer in segment.layers for column in layer.outputs]
        self._figures = outputs[:figures]
        self._sent = [] if figures else [c for c in outputs if registers.holding(c)]
        self._new_state = [tuple(cut.updates[old].new for old in c) for c in segment.state]
        self.trained = differentiated(segment.weights)
        self._received_gradients = differentiated(self._sent)
        self._sent_gradients = differentiated(segment.arguments)

        delays_weights = WEIGHTS in schedule.kinds
        columns = segment.weights, segment.state + segment.arguments, self._received_gradients
        shapes = Inputs(*([shape_of(column[0]) for column in each] for each in columns))
        shapes.values.append(jax.ShapeDtypeStruct((), jnp.int32))
        placements = (cut.weights[column[0]].placement for column in self.trained)
        self._replicas = [
            tuple(axis for axis in active_axes(*REPLICA_AXES) if placement.dim_of(axis) is None)
            for placement in placements
        ]
        rows = setup.unreduced_rows
        self.passes = split_passes(self._both_passes, shapes, delays_weights, rows, self._replicas)
        last = WEIGHTS if self.passes.gradients[2] else BACKWARD
        self._slots = [
            timetable.slots(schedule, segment.parts, kind, last) for kind in (FORWARD, BACKWARD)
        ]

    def gradient_specs(self) -> list[P]:
        """Of the sums on a stage. One with a dimension more than its weight holds addends."""
        specs = []
        gradients, zero = self.passes.outputs.weight_gradients, self.setup.strategy.zero
        for column, var, replicas in zip(self.trained, gradients, self._replicas, strict=True):
            placement = self.segment.cut.weights[column[0]].placement
            spec = placement.stage_spec if zero >= 2 else placement.compute_spec
            has_addends = len(shape_of(var).shape) > len(placement.shape)
            specs.append(P(replicas or None, *spec) if has_addends else spec)
        return specs

    def empty_memory(self, weights: list[Array], state: list[Array]) -> Memory:
        outputs, rows = self.passes.outputs, self.shelves.shape[1]
        stashes = tuple(
            [jnp.zeros((slots.size, *shape_of(var).shape), shape_of(var).dtype) for var in stash]
            for slots, stash in zip(self._slots, self.passes.stashes, strict=True)
        )
        gradients = [
            jax.lax.with_sharding_constraint(
                jnp.zeros((rows, *shape_of(var).shape), jnp.float32), P(None, *spec)
            )
            for var, spec in zip(outputs.weight_gradients, self.gradient_specs(), strict=True)
        ]
        return Memory(weights, state, stashes, gradients, [jnp.float32(0) for _ in self._figures])

    def run_if_due(
        self, run: Callable[..., Any], jobs: Int[Array, "stages 2"], stage: Any, *carry: Any
    ) -> Any:
        """`run(job, *carry)` if this stage's part has the segment, and otherwise `carry`."""
        members = jnp.asarray(self._members)[jobs[:, 0]]
        is_due = members != timetable.IDLE
        # A stage that only keeps the others company repeats the job of one of them.
        source = jnp.where(is_due[stage], stage, is_due.argmax())
        part, microbatch = jobs[source]
        job = Job(part, microbatch, members[source], is_due[stage] if self.is_masked else None)
        with jax.named_scope(self.scope):
            enters = is_due.any() if self.is_masked else is_due[stage]
            return jax.lax.cond(enters, functools.partial(run, job), lambda *same: same, *carry)

    def forward(
        self, feed: Feed, job: Job, memory: Memory, contents: Contents
    ) -> tuple[Memory, Contents]:
        registers, row, arguments = self.setup.registers, self._row(job), self.segment.arguments
        fed = feed([v for c in arguments for v in c if v not in registers.number], job.microbatch)
        inputs = [_get(each, row) for each in memory.state]
        inputs += [registers.read(contents, column, job.member, fed) for column in arguments]
        given = dict(zip(self.passes.inputs.values, [*inputs, job.member], strict=True))
        values, memory = self._run(0, job, memory, given)

        results, changed = iter(read(values, self.passes.outputs.results)), contents
        figures = [_kept(job, total + next(results), total) for total in memory.figures]
        state = [_put(job, each, row, next(results)) for each in memory.state]
        for column, result in zip(self._sent, results, strict=True):
            changed = registers.write(changed, column, job.member, result)
        return memory._replace(state=state, figures=figures), _kept(job, changed, contents)

    def backward(self, job: Job, memory: Memory, cotangents: Contents) -> tuple[Memory, Contents]:
        registers, changed, received = self.setup.registers, cotangents, []
        for column in self._received_gradients:
            zeros = jnp.zeros_like(shape_of(column[0]))
            received.append(
                registers.read(changed, column, job.member, dict.fromkeys(column, zeros))
            )
            changed = registers.write(changed, column, job.member, zeros)
        given = dict(zip(self.passes.inputs.cotangents, received, strict=True))
        values, memory = self._run(1, job, memory, given)

        gradients = read(values, self.passes.outputs.value_gradients)
        for column, gradient in zip(self._sent_gradients, gradients, strict=True):
            # One that needs no gradient may share its register with one that does.
            column = tuple(var if self.segment.cut.needs_gradient(var) else None for var in column)
            so_far = registers.read(changed, column, job.member, dict.fromkeys(column, gradient))
            changed = registers.write(changed, column, job.member, so_far + gradient)
        return memory, _kept(job, changed, cotangents)

    def weights(self, job: Job, memory: Memory) -> tuple[Memory]:
        return (self._run(2, job, memory, {})[1],)

    def _run(self, number: int, job: Job, memory: Memory, given: Values) -> tuple[Values, Memory]:
        """Runs a pass, stashes what later ones need, and adds its weight gradients to the sums."""
        passes, row = self.passes, self._row(job)
        slots = [jnp.asarray(each.table)[job.part, job.microbatch] for each in self._slots]
        known = passes.constants | given
        known |= zip(passes.inputs.weights, (_get(w, row) for w in memory.weights), strict=True)
        for names, stash, slot in zip(passes.stashes[:number], memory.stashes, slots, strict=False):
            known |= zip(names, (_get(each, slot) for each in stash), strict=True)
        values = passes.slices[number].run(known, stage_bind())

        stashes, sums = list(memory.stashes), list(memory.gradients)
        if number < len(stashes):
            pairs = zip(stashes[number], read(values, passes.stashes[number]), strict=True)
            stashes[number] = [_put(job, stash, slots[number], value) for stash, value in pairs]
        for index in passes.gradients[number]:
            [gradient] = read(values, [passes.outputs.weight_gradients[index]])
            gradient = jax.lax.with_sharding_constraint(gradient, self.gradient_specs()[index])
            weight = self.segment.cut.weights[self.trained[index][0]]
            combine = jnp.maximum if weight.takes_maximum else jnp.add
            sums[index] = _put(job, sums[index], row, combine(_get(sums[index], row), gradient))
        return values, memory._replace(stashes=tuple(stashes), gradients=sums)

    def _both_passes(self, inputs: Inputs[list[Any]]) -> Outputs[list[Any]]:
        segment, (*values, member) = self.segment, inputs.values
        columns = segment.weights + segment.state + segment.arguments
        given = dict(zip(columns, inputs.weights + values, strict=True))
        varied = self._sent_gradients + self.trained
        targets = self._received_gradients + self._figures[: bool(varied)]
        outputs = self._figures + self._new_state + self._sent
        # A barrier between blocks would tie the weights' gradients to the backward pass.
        keeps_weights = self.setup.strategy.keeps_weights
        paces = self.setup.strategy.zero >= 2 or not keeps_weights
        paces &= WEIGHTS not in self.setup.schedule.kinds

        def compute(*changed: Any) -> tuple[list[Any], list[Any]]:
            current = given | dict(zip(varied, changed, strict=True))
            results = segment.compute(current, targets + outputs, member, keeps_weights, paces)
            return results[: len(targets)], results[len(targets) :]

        losses, pull_back, results = jax.vjp(compute, *map(given.get, varied), has_aux=True)
        gradients = list(pull_back(inputs.cotangents or list(map(jnp.ones_like, losses))))
        count = len(self._sent_gradients)
        return Outputs(results, jax.tree.leaves(pull_back), gradients[:count], gradients[count:])

    def _row(self, job: Job) -> Int[Array, ""]:
        return jnp.array([row for _, row in self.shelves.places])[job.member]


def _get(buffer: Array, index: Int[Array, ""]) -> Array:
    return buffer[0] if len(buffer) == 1 else jax.lax.dynamic_index_in_dim(buffer, index, 0, False)


def _put(job: Job, buffer: Array, index: Int[Array, ""], value: Any) -> Array:
    value = _kept(job, value, _get(buffer, index))
    return jax.lax.dynamic_update_index_in_dim(buffer, value, 0 if len(buffer) == 1 else index, 0)


def _kept(job: Job, new: Any, old: Any) -> Any:
    if job.counts is None:
        return new
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(job.counts, a, b), new, old)
