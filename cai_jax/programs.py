"""From a state's layout and a batch's shape to a program: what the "auto" settings become."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax import NamedSharding, P
from jaxtyping import PyTree

from cai_jax import phases
from cai_jax.accumulation import Pass
from cai_jax.compilation import compiler_options, program_bytes
from cai_jax.errors import UsageError
from cai_jax.forward import Arrays, Forward, LossFn
from cai_jax.layout import Layout, Parts
from cai_jax.nn.remat import least_recomputation
from cai_jax.offloaded import OffloadedStep, stored_gradients, without_masters
from cai_jax.pipeline.deadlock import segments_with_permutes
from cai_jax.pipeline.named import schedule_of
from cai_jax.pipeline.program import Plan
from cai_jax.pipeline.schedule import Schedule
from cai_jax.sharding.batch import abstract_batch, count_rows
from cai_jax.sharding.context import StepContext
from cai_jax.sharding.mesh import BATCH_AXES, PIPELINE, extent
from cai_jax.strategy import Strategy
from cai_jax.zero import tiers

# Recomputation is paid for each microbatch, and moving optimizer state once a step. For a byte of
# GPU memory, moving costs about as much as recomputing for this many microbatches.
_MICROBATCHES_WORTH_MOVING_FOR = 3


@dataclasses.dataclass(frozen=True)
class Program:
    forward: Forward
    strategy: Strategy  # with "auto" resolved
    arguments: tuple[Parts[Any], tuple[Any, ...], PyTree]  # shapes and shardings
    function: Any
    executable: Any = None  # if the user has compiled it, perhaps with other options

    @property
    def layout(self) -> Layout:
        """In which it takes the state."""
        return self.forward.stored

    def lower(self) -> jax.stages.Lowered:
        return self.function.lower(*self.arguments)

    @functools.cached_property
    def bytes(self) -> int:
        """On each device."""
        return program_bytes(self._compiled)

    @functools.cached_property
    def host_bytes(self) -> int:
        """For each device."""
        sizes = self._compiled.memory_analysis()
        return sizes.host_argument_size_in_bytes + sizes.host_temp_size_in_bytes

    @functools.cached_property
    def _compiled(self) -> Any:
        """Calling `function` reuses this compilation."""
        return self.executable or self.lower().compile()


class Compiler:
    """The programs that could run one step, and the choice among them."""

    def __init__(
        self, stored: Layout, batch: PyTree, loss_fn: LossFn | None, training: bool
    ) -> None:
        mesh, strategy, plan = stored.mesh, stored.strategy, None
        stages = mesh.shape[PIPELINE]
        if stages > 1 or not isinstance(strategy.pipeline_schedule, str):
            schedule = schedule_of(strategy, stages, count_rows(batch) // extent(mesh, BATCH_AXES))
            strategy, plan = strategy.replace(microbatches=schedule.microbatches), Plan(schedule)
        self._batch = abstract_batch(batch, mesh, strategy.microbatches or 1)
        layout = Forward(stored, stored, loss_fn, training).decided_layout(self._batch)
        # Evaluation returns no state, so it has to take the arrays where they are.
        self._forward = Forward(layout, layout if training else stored, loss_fn, training, plan)
        self._strategy, self._budget = strategy, tiers.device_budget(mesh, strategy)
        self._depth = (
            _blocks_per_part(self._forward, plan.schedule) if plan else self._forward.depth
        )
        self._build = functools.cache(self._without_deadlock)
        if strategy.remat not in ("auto", "none") and not self._depth:
            raise UsageError(
                f'remat="{strategy.remat}" recomputes a cai.Stack\'s blocks, and this model has '
                'none; put its layers in one, or use remat="auto".'
            )
        if strategy.remat == "offload" and plan:
            raise UsageError(
                'remat="offload" does not work with a pipeline, whose stages stash on their '
                'devices; use remat="full".'
            )

    def choose(self) -> Program:
        forward = self._forward
        if forward.training and self._strategy.offload == "auto" and self._budget:
            return self._gemini(self._budget)
        # Recomputing hides behind the weights' copies, and makes memory independent of depth.
        streams = self._strategy.offload == "all" and not forward.plan
        return self._with_least_recomputation(forward, "offload" if streams else None)

    def _with_least_recomputation(self, forward: Forward, remat: str | None = None) -> Program:
        """`remat` stands in for "auto", if given."""
        strategy, budget = self._strategy, self._budget
        if strategy.offload == "auto":
            modes = {
                "all": forward.stored.streams_weights,
                "optimizer": forward.stored.is_offloaded,
            }
            offload: Any = next((mode for mode, applies in modes.items() if applies), "none")
            strategy = strategy.replace(offload=offload, offload_dir=None, disk_share=None)
        if strategy.remat != "auto":
            return self._build(forward, strategy)
        if not (forward.training and self._depth and (remat or budget)):
            return self._build(forward, strategy.replace(remat="none"))
        if remat:
            return self._build(forward, strategy.replace(remat=remat))

        def excess(candidate: Strategy) -> int:
            return self._build(forward, candidate).bytes - (budget or 0)

        return self._build(forward, least_recomputation(strategy, self._depth, excess))

    def _gemini(self, budget: int) -> Program:
        """Keeps on the devices all that fits beside the compiled passes."""
        layout = self._forward.layout
        # Tiers that a step has settled stay as they are, unless this batch needs more room.
        if not (layout.has_guessed_tiers and layout.is_offloaded):
            settled = dataclasses.replace(layout, has_guessed_tiers=False)
            program = self._with_least_recomputation(self._in(settled))
            if program.bytes <= budget:
                return program
        recomputes = (self._strategy.microbatches or 1) < _MICROBATCHES_WORTH_MOVING_FOR
        remat = "full" if recomputes else None
        ways = [(False, remat)] * (not layout.streams_weights) + [(True, remat)]
        ways += [(True, "offload")] * (not self._forward.plan)
        for streams_weights, remat in ways:
            forward = self._in(layout.with_tiers(streams_weights, math.inf))
            program = self._with_least_recomputation(forward, remat)
            if program.bytes <= budget:
                return self._refilled(program, streams_weights, budget)
        return program

    def _refilled(self, program: Program, streams_weights: bool, budget: int) -> Program:
        """With as much state back on the devices as fits. The passes' program stays as it is."""
        layout, step = program.layout, program.function
        movable = tiers.resident_bytes(layout.with_tiers(streams_weights, 0).families)
        movable -= tiers.resident_bytes(layout.families)
        to_free = max(movable - (budget - program.bytes), 1)
        while to_free < movable:
            forward = self._in(layout.with_tiers(streams_weights, to_free))
            function = OffloadedStep.of(forward, step.passes, step.arguments)
            fuller = Program(forward, program.strategy, self._arguments(forward), function)
            if fuller.bytes <= budget:
                return fuller
            to_free += max(fuller.bytes - budget, movable // 100)
        return program

    def _in(self, layout: Layout) -> Forward:
        return dataclasses.replace(self._forward, layout=layout, stored=layout)

    def _without_deadlock(self, forward: Forward, strategy: Strategy) -> Program:
        """Only the compiled program shows which of a pipeline's branches would deadlock."""
        program, plan = self._program(forward, strategy), forward.plan
        if not plan or plan.schedule.stages == forward.layout.mesh.size:
            return program
        unsafe = segments_with_permutes(program.lower().compile().as_text())
        if unsafe <= plan.masked:
            return program
        plan = dataclasses.replace(plan, masked=plan.masked | unsafe)
        return self._without_deadlock(dataclasses.replace(forward, plan=plan), strategy)

    def _arguments(self, forward: Forward) -> tuple[Parts[Any], tuple[Any, ...], PyTree]:
        arrays = forward.stored.map(lambda placement: placement.stored)
        has_copies = forward.training or forward.stored.is_offloaded
        if forward.stored.is_offloaded and not forward.training:
            arrays = without_masters(arrays)
        return arrays, tuple(copy.stored for copy in forward.copies if has_copies), self._batch

    def _program(self, forward: Forward, strategy: Strategy) -> Program:
        mesh, arguments = forward.layout.mesh, self._arguments(forward)
        whole = NamedSharding(mesh, P())

        def jit(body: Callable[..., Any], inputs: Any, outputs: Any, donated: Any = ()) -> Any:
            def step(arrays: Parts[Arrays], rounded: Arrays, batch: PyTree) -> Any:
                with StepContext(mesh, strategy).active():
                    return body(forward, arrays, rounded, batch)

            step.__name__ = body.__name__
            return jax.jit(
                step,
                in_shardings=_shardings(inputs),
                out_shardings=outputs,
                donate_argnums=donated,
                compiler_options=compiler_options(mesh, strategy),
            )

        if not forward.training:
            function = jit(phases.eval_step, arguments, whole)
        elif forward.layout.is_offloaded:
            inputs = without_masters(arguments[0]), *arguments[1:]
            passes = Pass(_shardings(arguments[1]), whole, whole)  # type: ignore[arg-type]
            function = OffloadedStep.of(
                forward, jit(stored_gradients, inputs, (passes, whole)), inputs
            )
        else:
            outputs = *_shardings(arguments[:2]), whole, whole
            function = jit(phases.train_step, arguments, outputs, donated=(0, 1))
        return Program(forward, strategy, arguments, function)


def _shardings(shapes: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.sharding, shapes)


def _blocks_per_part(forward: Forward, schedule: Schedule) -> int:
    blocks, parts = forward.pipelined_depth, schedule.stages * schedule.chunks
    if blocks < parts:
        raise UsageError(
            f"A Stack of {blocks} blocks cannot fill pipeline={schedule.stages} x pipeline_chunks="
            f"{schedule.chunks}; lower them, so that their product is at most {blocks}."
        )
    return -(-blocks // parts)
