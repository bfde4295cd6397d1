"""The host's side of a step: checks its arguments, and compiles a program for each kind of them."""

import collections
import contextlib
import copy
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

from cai_jax import hardware
from cai_jax.compilation import keep_compiled_programs
from cai_jax.errors import UsageError
from cai_jax.forward import LossFn
from cai_jax.layout import Layout
from cai_jax.nn import fp8
from cai_jax.offloaded import without_masters
from cai_jax.programs import Compiler, Program
from cai_jax.sharding.batch import place_batch
from cai_jax.sharding.mesh import standard_mesh, step_mesh
from cai_jax.stages import Lowered
from cai_jax.state import TrainState, check_strategy
from cai_jax.strategy import Strategy
from cai_jax.zero import tiers
from cai_jax.zero.disk import DiskArray
from cai_jax.zero.placement import Placement, is_abstract

# The host reads a step's report this many steps later: the devices always have work queued, but
# never so much that its batches fill their memory, or its collectives deadlock simulated ones.
_REPORT_LAG = 4


class Runner:
    """Finds or compiles the program for a state and a batch, and calls it."""

    def __init__(
        self, mesh: Mesh, strategy: Strategy, loss_fn: LossFn | None, training: bool
    ) -> None:
        keep_compiled_programs()
        self.mesh, self.strategy = standard_mesh(mesh), check_strategy(strategy)
        self._step_mesh = step_mesh(mesh, strategy)
        capability = hardware.compute_capability(self.mesh.devices.flat[0])
        if strategy.precision == "fp8" and capability and capability < fp8.MIN_CAPABILITY:
            raise UsageError('precision="fp8" needs an Ada or Hopper GPU, or newer; use "bf16".')
        self._loss_fn, self._training = loss_fn, training
        self._programs: dict[Any, Program] = {}
        self._reports: collections.deque[jax.Array] = collections.deque()

    def lower(self, state: TrainState, batch: PyTree) -> Lowered:
        """The program for these arguments, which may be abstract, as `jax.jit(...).lower` gives."""
        with self._tracing():
            program = self._program(_current(state), batch)
            return Lowered(program.lower(), functools.partial(self._with_executable, program))

    def resolved_strategy(self, state: TrainState, batch: PyTree) -> Strategy:
        """The strategy with what its "auto" settings became for these arguments."""
        with self._tracing():
            return self._program(_current(state), batch).strategy

    def _with_executable(self, program: Program, executable: jax.stages.Compiled) -> Any:
        """This step, running `program` as it was compiled, perhaps with other options."""
        step, compiled = copy.copy(self), dataclasses.replace(program, executable=executable)
        step._programs = {key: compiled for key, each in self._programs.items() if each is program}
        return step

    def _run(self, state: TrainState, batch: PyTree) -> tuple[Layout, Any]:
        with self._tracing():
            state = _current(state)
            program = self._program(state, batch)
            _check_usable(state)
            if state.layout.is_offloaded and not state.rounded:  # no step has placed its arrays
                state.arrays = state.layout.map(Placement.adopt, state.arrays)
            if self._training:
                _check_fits(program)
                if state.layout != program.layout:
                    state = state.moved_to(program.layout)
                arrays = state.arrays
                rounded = state.rounded or program.forward.rounded(arrays.params)
            elif state.layout.is_offloaded:
                state.rounded = state.rounded or program.forward.rounded(state.arrays.params)
                arrays, rounded = without_masters(state.arrays), state.rounded
            else:
                arrays, rounded = state.arrays, ()
            batch = place_batch(batch, program.arguments[2])
            return state.layout, (program.executable or program.function)(arrays, rounded, batch)

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        with jax.set_mesh(self._step_mesh), _with_advice(self.strategy):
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
            program = Compiler(state.layout, batch, self._loss_fn, self._training).choose()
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
    except NotImplementedError as error:
        if "custom_lin" in str(error):
            error.add_note(
                'jax.jvp cannot pass our kernels. Choose "xla" for each in cai.Kernels, with '
                'tensor_overlap=False, and sequence_mode="all_to_all".'
            )
        raise
    except TypeError as error:
        if strategy.precision != "fp32" and "float16" in str(error):
            error.add_note(
                f'With precision="{strategy.precision}", layers return 16-bit arrays, but a batch '
                'keeps its types. Cast the input or carry to the weights\' dtype, or use "fp32".'
            )
        raise


def _check_fits(program: Program) -> None:
    """An offloaded step that ran out of memory halfway would lose the state."""
    layout = program.layout
    uses_host = layout.is_offloaded or program.strategy.remat == "offload"
    if uses_host and (budget := tiers.device_budget(layout.mesh, layout.strategy)):
        if program.bytes > budget:
            raise tiers.too_large_for_device("step", program.bytes, budget, program.strategy)
        tiers.check_step_fits_host(program.host_bytes, layout.mesh)


def _check_usable(state: TrainState) -> None:
    # One program takes all the arrays at once, but an offloaded step may have stopped halfway.
    arrays = (state.arrays, state.rounded) if state.layout.is_offloaded else state.arrays.params[0]
    if is_abstract(arrays):
        raise UsageError(
            "An abstract state has no values; use cai.create_state, or step.lower(...)."
        )
    if any(
        isinstance(x, jax.Array | DiskArray) and x.is_deleted() for x in jax.tree.leaves(arrays)
    ):
        raise UsageError(
            "An earlier step took over this state's memory; go on with the state that it returned: "
            "`state, metrics = train_step(state, batch)`."
        )


def _describe(mesh: Mesh) -> str:
    sizes = [f"{axis}={size}" for axis, size in mesh.shape.items() if size > 1]
    return ", ".join([*sizes, f"devices {mesh.device_ids.ravel()[:8].tolist()}"])
