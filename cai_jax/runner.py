"""The host's side of a step: checks its arguments, and compiles a program for each kind of them."""

import collections
import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import NamedSharding, P
from jax.sharding import Mesh
from jaxtyping import PyTree

from cai_jax import hardware
from cai_jax.compilation import compiler_options, keep_compiled_programs, program_bytes
from cai_jax.errors import UsageError
from cai_jax.forward import Arrays, Forward, LossFn
from cai_jax.layout import Layout, Parts
from cai_jax.nn import fp8
from cai_jax.nn.remat import least_recomputation
from cai_jax.pipeline.deadlock import segments_with_permutes
from cai_jax.pipeline.named import schedule_of
from cai_jax.pipeline.program import Plan
from cai_jax.pipeline.schedule import Schedule
from cai_jax.sharding.batch import abstract_batch, count_rows, place_batch
from cai_jax.sharding.context import StepContext
from cai_jax.sharding.mesh import DATA, PIPELINE, standard_mesh
from cai_jax.stages import Lowered
from cai_jax.state import TrainState, check_strategy
from cai_jax.strategy import Strategy
from cai_jax.zero.placement import Placement

# The host reads a step's report this many steps later: the devices always have work queued, but
# never so much that its batches fill their memory, or its collectives deadlock simulated ones.
_REPORT_LAG = 4
# The rest of a device's memory is for queued batches, and for gaps between the state's arrays.
_USABLE_SHARE = 0.97


@dataclasses.dataclass(frozen=True)
class Program:
    forward: Forward
    layout: Layout  # in which it takes the state
    strategy: Strategy  # with "auto" resolved
    arguments: tuple[Parts[Any], tuple[Any, ...], PyTree]  # shapes and shardings
    function: Any

    def lower(self) -> jax.stages.Lowered:
        return self.function.lower(*self.arguments)


class Runner:
    """Compiles `body(forward, arrays, rounded, batch)`. Training replaces the middle two."""

    def __init__(
        self,
        body: Callable[..., Any],
        mesh: Mesh,
        strategy: Strategy,
        loss_fn: LossFn | None,
        training: bool,
    ) -> None:
        keep_compiled_programs()
        self.mesh, self.strategy = standard_mesh(mesh), check_strategy(strategy)
        capability = hardware.compute_capability(self.mesh.devices.flat[0])
        if strategy.precision == "fp8" and capability and capability < fp8.MIN_CAPABILITY:
            raise UsageError('precision="fp8" needs an Ada or Hopper GPU, or newer; use "bf16".')
        self._body, self._loss_fn, self._training = body, loss_fn, training
        self._programs: dict[Any, Program] = {}
        self._reports: collections.deque[jax.Array] = collections.deque()

    def lower(self, state: TrainState, batch: PyTree) -> Lowered:
        """The program for these arguments, which may be abstract, as `jax.jit(...).lower` gives."""
        with self._tracing():
            program = self._program(_current(state), batch)
            return Lowered(program.lower(), functools.partial(self._with_executable, program))

    def resolved_strategy(self, state: TrainState, batch: PyTree) -> Strategy:
        """The strategy with what `remat="auto"` chose for these arguments."""
        with self._tracing():
            return self._program(_current(state), batch).strategy

    def _with_executable(self, program: Program, executable: jax.stages.Compiled) -> Any:
        """This step, running `program` as it was compiled, perhaps with other options."""
        step, compiled = copy.copy(self), dataclasses.replace(program, function=executable)
        step._programs = {key: compiled for key, each in self._programs.items() if each is program}
        return step

    def _run(self, state: TrainState, batch: PyTree) -> tuple[Layout, Any]:
        with self._tracing():
            state = _current(state)
            program = self._program(state, batch)
            _check_usable(state.arrays.params[0])
            rounded: Arrays = ()
            if self._training:
                state = state.moved_to(program.layout) if state.layout.undecided else state
                rounded = state.rounded or program.forward.rounded(state.arrays.params)
            batch = place_batch(batch, program.arguments[2])
            return state.layout, program.function(state.arrays, rounded, batch)

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        with jax.set_mesh(self.mesh), _with_advice(self.strategy):
            yield

    def _report(self, scalar: jax.Array) -> None:
        scalar.copy_to_host_async()
        self._reports.append(scalar)

    def _earlier_report(self) -> Any:
        is_due = len(self._reports) >= _REPORT_LAG
        return jax.device_get(self._reports.popleft()) if is_due else None

    def _program(self, state: TrainState, batch: PyTree) -> Program:
        leaves, structure = jax.tree.flatten(batch)
        signature = structure, *((np.shape(x), getattr(x, "dtype", type(x))) for x in leaves)
        if (program := self._programs.get((state.layout, signature))) is None:
            self._check_origin(state)
            program = self._prepare(state.layout, batch)
            for layout in (state.layout, program.layout):
                self._programs[layout, signature] = program
        return program

    def _check_origin(self, state: TrainState) -> None:
        fix = "make both with the same one, or move the state with cai.save and cai.restore."
        if state.mesh != self.mesh:
            raise UsageError(
                f"The state was made for another mesh ({_describe(state.mesh)}) than this step "
                f"({_describe(self.mesh)}); {fix}"
            )
        theirs, ours = vars(state.strategy), vars(self.strategy)
        if differences := [
            f"{k}={theirs[k]!r}, not {ours[k]!r}" for k in ours if theirs[k] != ours[k]
        ]:
            raise UsageError(
                f"The state was made for another strategy ({'; '.join(differences)}); {fix}"
            )

    def _prepare(self, stored: Layout, batch: PyTree) -> Program:
        strategy, plan = self.strategy, None
        if (stages := self.mesh.shape[PIPELINE]) > 1 or not isinstance(
            strategy.pipeline_schedule, str
        ):
            schedule = schedule_of(strategy, stages, count_rows(batch) // self.mesh.shape[DATA])
            strategy, plan = strategy.replace(microbatches=schedule.microbatches), Plan(schedule)
        batch = abstract_batch(batch, self.mesh, strategy.microbatches or 1)
        layout = Forward(stored, self._loss_fn, self._training).decided_layout(batch)
        forward = Forward(layout, self._loss_fn, self._training, plan)
        depth = _blocks_per_part(forward, plan.schedule) if plan else forward.depth
        # Evaluation returns no state, so it has to take the arrays where they are.
        jit = functools.cache(
            functools.partial(self._safe_jit, forward, layout if self._training else stored, batch)
        )
        if strategy.remat in ("selective", "full") and not forward.depth:
            raise UsageError(
                f'remat="{strategy.remat}" recomputes a cai.Stack\'s blocks, and this model has '
                'none; put its layers in one, or use remat="auto".'
            )
        if strategy.remat != "auto":
            return jit(strategy)
        devices = [d for d in self.mesh.devices.flat if d.process_index == jax.process_index()]
        limit = hardware.memory_limit(devices[0])
        if not (self._training and forward.depth and limit):
            return jit(strategy.replace(remat="none"))

        def excess(candidate: Strategy) -> int:
            compiled = jit(candidate).lower().compile()  # the call reuses it
            return program_bytes(compiled) - int(limit * _USABLE_SHARE)

        return jit(least_recomputation(strategy, depth, excess))

    def _safe_jit(self, forward: Forward, *arguments: Any) -> Program:
        """Only the compiled program shows which of a pipeline's branches would deadlock."""
        program, plan = self._jit(forward, *arguments), forward.plan
        if not plan or plan.schedule.stages == self.mesh.size:
            return program
        unsafe = segments_with_permutes(program.lower().compile().as_text())
        if unsafe <= plan.masked:
            return program
        plan = dataclasses.replace(plan, masked=plan.masked | unsafe)
        return self._safe_jit(dataclasses.replace(forward, plan=plan), *arguments)

    def _jit(self, forward: Forward, layout: Layout, batch: PyTree, strategy: Strategy) -> Program:
        context, placements = StepContext(self.mesh, strategy), layout.placements.params

        def step(arrays: Parts[Arrays], rounded: Arrays, batch: PyTree) -> Any:
            with context.active():
                rounded = tuple(map(Placement.unpad, placements, rounded))
                return self._body(forward, layout.map(Placement.unpad, arrays), rounded, batch)

        step.__name__ = self._body.__name__
        arrays = layout.map(lambda placement: placement.stored)
        shapes = jax.eval_shape(forward.rounded, arrays.params) if self._training else ()
        rounded = tuple(
            x.update(dtype=y.dtype) for x, y in zip(arrays.params, shapes, strict=False)
        )
        shardings = jax.tree.map(lambda leaf: leaf.sharding, (arrays, rounded, batch))
        whole = NamedSharding(self.mesh, P())
        function = jax.jit(
            step,
            in_shardings=shardings,
            out_shardings=(*shardings[:2], whole, whole) if self._training else whole,
            donate_argnums=(0, 1) if self._training else (),
            compiler_options=compiler_options(self.mesh, strategy),
        )
        return Program(forward, layout, strategy, (arrays, rounded, batch), function)


def _blocks_per_part(forward: Forward, schedule: Schedule) -> int:
    blocks, parts = forward.pipelined_depth, schedule.stages * schedule.chunks
    if blocks < parts:
        raise UsageError(
            f"A Stack of {blocks} blocks cannot fill pipeline={schedule.stages} x pipeline_chunks="
            f"{schedule.chunks}; lower them, so that their product is at most {blocks}."
        )
    return -(-blocks // parts)


def _current(state: Any) -> TrainState:
    if not isinstance(state, TrainState):
        raise UsageError(
            f"A step takes the state from cai.create_state, not a {type(state).__name__}."
        )
    return state.current()


@contextlib.contextmanager
def _with_advice(strategy: Strategy) -> Iterator[None]:
    """Explains the errors of JAX that a model can meet in a step but not outside one."""
    try:
        yield
    except jax.errors.UnexpectedTracerError as error:
        raise UsageError(
            "A traced array escaped. A Stack's block must return what it computes, not store it in "
            "a Python object; and a function kept in the model must not close over `self`."
        ) from error
    except jax.errors.JaxRuntimeError as error:
        if any(name in str(error) for name in dict(strategy.xla_options)):
            raise UsageError(f"XLA refuses one of the xla_options: {error}") from error
        raise
    except TypeError as error:
        if strategy.precision != "fp32" and "float16" in str(error):
            error.add_note(
                f'With precision="{strategy.precision}", layers return 16-bit arrays, but a batch '
                'keeps its types. Cast the input or carry to the weights\' dtype, or use "fp32".'
            )
        raise


def _check_usable(array: Any) -> None:
    if isinstance(array, jax.ShapeDtypeStruct):
        raise UsageError(
            "An abstract state has no values; use cai.create_state, or step.lower(...)."
        )
    if isinstance(array, jax.Array) and array.is_deleted():
        raise UsageError(
            "An earlier step took over this state's memory; go on with the state that it returned: "
            "`state, metrics = train_step(state, batch)`."
        )


def _describe(mesh: Mesh) -> str:
    sizes = [f"{axis}={size}" for axis, size in mesh.shape.items() if size > 1]
    return ", ".join([*sizes, f"devices {mesh.device_ids.ravel()[:8].tolist()}"])
