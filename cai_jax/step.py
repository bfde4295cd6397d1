"""The training and evaluation steps."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Int, PyTree

from cai_jax.accumulation import Accumulation
from cai_jax.errors import NonFiniteError, UsageError
from cai_jax.forward import Arrays, Forward, LossFn
from cai_jax.layout import Counters, Parts
from cai_jax.loss import ByTerm, Scalars, average, summary
from cai_jax.nn import fp8
from cai_jax.pipelined import PipelinedAccumulation
from cai_jax.runner import Runner
from cai_jax.state import TrainState
from cai_jax.strategy import Strategy
from cai_jax.zero.placement import Placement

# New weights up to this size are checked too, which catches a broken learning rate or optimizer.
# Checking the large ones would take a second pass over the optimizer's state.
_CHECKED_SIZE = 2**16


def make_train_step(mesh: Mesh, strategy: Strategy, loss_fn: LossFn | None = None) -> "TrainStep":
    """The function `(state, batch) -> (state, metrics)` of one optimizer step. It donates `state`.

    The metrics are scalars on the devices: "loss", "grad_norm" (before clipping), "weight",
    "skipped", "loss_scale" under fp16, and whatever the loss names. A step whose loss, gradient or
    update is not finite is skipped: it changes nothing but the loss scale.

    Args:
        loss_fn: `(model, batch) ->` a `Loss`, a dict of them, or an unreduced array.
            By default, `model.loss(batch)`.
    """
    return TrainStep(train_step, mesh, strategy, loss_fn, training=True)


def make_eval_step(mesh: Mesh, strategy: Strategy, loss_fn: LossFn | None = None) -> "EvalStep":
    """The function `(state, batch) -> metrics`, with the model in evaluation mode."""
    return EvalStep(eval_step, mesh, strategy, loss_fn, training=False)


def train_step(
    forward: Forward, arrays: Parts[Arrays], rounded: Arrays, batch: PyTree
) -> tuple[Parts[Arrays], Arrays, Scalars, Int[Array, ""]]:
    """The new arrays and `rounded`, the metrics, and the count of skipped steps in a row."""
    layout, strategy = forward.layout, forward.layout.strategy
    old = layout.unflatten(arrays)
    step, scaler, history = old.counters
    is_scaled = strategy.precision == "fp16"

    fp8_scales = None if history is None else fp8.scales_from(history)
    accumulation = _accumulation(
        forward, arrays._replace(params=rounded or arrays.params), batch, fp8_scales
    )
    passes, metrics = accumulation.gradients(scaler.scale if is_scaled else 1.0)

    with jax.named_scope("optimizer"):
        grads = layout.structures.params.unflatten(passes.grads)
        grad_norm = optax.tree.norm(grads)
        optimizer = optax.with_extra_args_support(layout.optimizer)
        updates, opt_state = optimizer.update(
            grads, old.opt_state, old.params, value=metrics["loss"]
        )
        params = optax.apply_updates(old.params, updates)

        small = [leaf for leaf in jax.tree.leaves(params) if leaf.size <= _CHECKED_SIZE]
        applies = jnp.isfinite(
            jnp.array([metrics["loss"], grad_norm, optax.tree.norm(small)])
        ).all()
        if passes.fp8_maxima is not None:
            # With no history the scales are guesses, and this pass serves only to measure.
            recorded = jnp.where(applies, fp8.record(history, passes.fp8_maxima), history)
            applies, history = applies & fp8.is_measured(history), recorded

        def choose(new: PyTree, kept: Arrays) -> Arrays:
            pairs = zip(jax.tree.leaves(new), kept, strict=True)
            return tuple(jnp.where(applies, leaf.astype(old.dtype), old) for leaf, old in pairs)

        counters = Counters(step + applies, scaler.update(applies, strategy), history)
        new = Parts(
            params=choose(params, arrays.params),
            frozen=arrays.frozen,
            buffers=choose(passes.buffers, arrays.buffers),
            opt_state=choose(opt_state, arrays.opt_state),
            counters=tuple(jax.tree.leaves(counters)),
        )
        new = layout.map(Placement.pad, new)
        rounded = forward.rounded(new.params)  # written by the pass that writes the masters

    metrics |= {"grad_norm": grad_norm, "skipped": ~applies}
    metrics |= {"loss_scale": scaler.scale} if is_scaled else {}
    return new, rounded, metrics, counters.scaler.skipped_streak


def eval_step(
    forward: Forward, arrays: Parts[Arrays], _: Arrays, batch: PyTree
) -> tuple[Scalars, ByTerm]:
    figures = _accumulation(forward, arrays, batch).figures()
    return summary(figures), figures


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


def _accumulation(forward: Forward, *arguments: Any) -> Accumulation:
    return (PipelinedAccumulation if forward.plan else Accumulation)(forward, *arguments)


def _has_no_fp8_history(state: Any) -> bool:
    """Waits for the devices, but only for a state that no step has just returned."""
    if not isinstance(state, TrainState) or state.rounded:
        return False
    history = state.counters.fp8_history
    has_values = isinstance(history, jax.Array) and not history.is_deleted()
    return has_values and not fp8.is_measured(jax.device_get(history))
