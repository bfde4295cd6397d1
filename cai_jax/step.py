"""The training and evaluation steps."""

from collections.abc import Iterable
from typing import Any

import jax
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from cai_jax.errors import NonFiniteError, UsageError
from cai_jax.forward import LossFn
from cai_jax.loss import ByTerm, Scalars, average, summary
from cai_jax.nn import fp8
from cai_jax.runner import Runner
from cai_jax.state import TrainState
from cai_jax.strategy import Strategy


def make_train_step(mesh: Mesh, strategy: Strategy, loss_fn: LossFn | None = None) -> "TrainStep":
    """The function `(state, batch) -> (state, metrics)` of one optimizer step. It donates `state`.

    The metrics are scalars on the devices: "loss", "grad_norm" (before clipping), "weight",
    "skipped", "loss_scale" under fp16, and whatever the loss names. A step whose loss, gradient or
    update is not finite is skipped: it changes nothing but the loss scale.

    Args:
        loss_fn: `(model, batch) ->` a `Loss`, a dict of them, or an unreduced array.
            By default, `model.loss(batch)`.
    """
    return TrainStep(mesh, strategy, loss_fn, training=True)


def make_eval_step(mesh: Mesh, strategy: Strategy, loss_fn: LossFn | None = None) -> "EvalStep":
    """The function `(state, batch) -> metrics`, with the model in evaluation mode."""
    return EvalStep(mesh, strategy, loss_fn, training=False)


class TrainStep(Runner):
    def __call__(self, state: TrainState, batch: PyTree) -> tuple[TrainState, Scalars]:
        streak = self._earlier_report()  # first, so that the caller keeps a usable state
        if streak is not None and streak >= self.strategy.max_skipped_steps:
            self._reports.clear()
            raise NonFiniteError(
                f"{streak} steps in a row had a non-finite loss, gradient or update and were "
                "skipped. Look for NaN or out-of-range ids in the data, lower the learning rate, "
                "or use a wider precision."
            )
        if self.strategy.precision == "fp8" and _has_no_fp8_history(state):
            state, _, _ = self._step(state, batch)
        state, metrics, streak = self._step(state, batch)
        self._report(streak)
        return state, metrics

    def _step(self, state: TrainState, batch: PyTree) -> tuple[TrainState, Scalars, Array]:
        layout, (arrays, rounded, metrics, streak) = self._run(state, batch)
        return TrainState(layout, arrays, rounded), metrics, streak


class EvalStep(Runner):
    def __call__(self, state: TrainState, batch: PyTree) -> Scalars:
        return self._evaluate(state, batch)[0]

    def average(self, state: TrainState, batches: Iterable[PyTree]) -> dict[str, float]:
        """The metrics of all `batches`, as if they were one."""
        figures = jax.device_get([self._evaluate(state, batch)[1] for batch in batches])
        if not any(term["weight"] for by_term in figures for term in by_term.values()):
            raise UsageError("There is nothing to evaluate: no batch has any loss weight.")
        return {name: float(value) for name, value in summary(average(figures)).items()}

    def _evaluate(self, state: TrainState, batch: PyTree) -> tuple[Scalars, ByTerm]:
        self._earlier_report()
        _, (metrics, figures) = self._run(state, batch)
        self._report(metrics["loss"])
        return metrics, figures


def _has_no_fp8_history(state: Any) -> bool:
    """Waits for the devices, unless the copies show that a training step made this state."""
    # Evaluation too leaves copies with an offloaded state.
    if not isinstance(state, TrainState) or (state.rounded and not state.layout.is_offloaded):
        return False
    history = state.counters.fp8_history
    has_values = isinstance(history, jax.Array) and not history.is_deleted()
    return has_values and not fp8.is_measured(jax.device_get(history))
