"""What a step computes: the passes over a batch, and then the update."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int, PyTree

from cai_jax.accumulation import Accumulation, Pass
from cai_jax.forward import Arrays, Forward
from cai_jax.layout import Counters, Parts
from cai_jax.loss import ByTerm, Scalars, summary
from cai_jax.nn import fp8
from cai_jax.pipelined import PipelinedAccumulation
from cai_jax.sharding.context import current_step
from cai_jax.streamed import StreamedAccumulation
from cai_jax.zero.placement import Placement

# New weights up to this size are checked too, which catches a broken learning rate or optimizer.
# Checking the large ones would take a second pass over the optimizer's state.
_CHECKED_SIZE = 2**16

# The new arrays and compute copies, the metrics, and the count of skipped steps in a row.
type Stepped = tuple[Parts[Arrays], Arrays, Scalars, Int[Array, ""]]


def train_step(forward: Forward, arrays: Parts[Arrays], rounded: Arrays, batch: PyTree) -> Stepped:
    """Takes and gives arrays in their stored shapes."""
    return update(forward, arrays, *gradients(forward, arrays, rounded, batch))


def eval_step(
    forward: Forward, arrays: Parts[Arrays], rounded: Arrays, batch: PyTree
) -> tuple[Scalars, ByTerm]:
    figures = _accumulation(forward, arrays, rounded, batch, None).figures()
    return summary(figures), figures


def gradients(
    forward: Forward, arrays: Parts[Arrays], rounded: Arrays, batch: PyTree
) -> tuple[Pass, Scalars]:
    """Given `rounded`, it reads neither the master weights nor the optimizer's state."""
    counters = forward.layout.structures.counters.unflatten(arrays.counters)
    fp8_scales = None if counters.fp8_history is None else fp8.scales_from(counters.fp8_history)
    accumulation = _accumulation(forward, arrays, rounded, batch, fp8_scales)
    return accumulation.gradients(_loss_scale(forward, counters))


@jax.named_scope("optimizer")
def update(forward: Forward, arrays: Parts[Arrays], passes: Pass, metrics: Scalars) -> Stepped:
    """Applies the optimizer to the user's own tree, unless the step is not finite."""
    layout, strategy = forward.layout, forward.layout.strategy
    structures, placements = layout.structures, layout.placements
    old_params = tuple(map(Placement.unpad, placements.params, arrays.params))
    old_state = tuple(map(Placement.unpad, placements.opt_state, arrays.opt_state))
    step, scaler, history = counters = structures.counters.unflatten(arrays.counters)

    params, loss_scale = structures.params.unflatten(old_params), _loss_scale(forward, counters)
    grads = structures.params.unflatten(x.astype(jnp.float32) / loss_scale for x in passes.grads)
    grad_norm = optax.tree.norm(grads)
    updates, opt_state = optax.with_extra_args_support(layout.optimizer).update(
        grads, structures.opt_state.unflatten(old_state), params, value=metrics["loss"]
    )
    params = optax.apply_updates(params, updates)

    small = [leaf for leaf in jax.tree.leaves(params) if leaf.size <= _CHECKED_SIZE]
    applies = jnp.isfinite(jnp.array([metrics["loss"], grad_norm, optax.tree.norm(small)])).all()
    if passes.fp8_scale_grads is not None:
        # With no history the scales are guesses, and this pass serves only to measure.
        recorded = jnp.where(applies, fp8.record(history, passes.fp8_scale_grads), history)
        applies, history = applies & fp8.is_measured(history), recorded

    def choose(new: PyTree, kept: Arrays, placements: tuple[Placement, ...]) -> Arrays:
        return tuple(
            placement.pad(jnp.where(applies, leaf.astype(old.dtype), old))
            for leaf, old, placement in zip(jax.tree.leaves(new), kept, placements, strict=True)
        )

    counters = Counters(step + applies, scaler.update(applies, strategy), history)
    new = arrays._replace(
        params=choose(params, old_params, placements.params),
        buffers=choose(passes.buffers, arrays.buffers, placements.buffers),
        opt_state=choose(opt_state, old_state, placements.opt_state),
        counters=tuple(jax.tree.leaves(counters)),
    )
    # Written by the pass that writes the masters.
    rounded = tuple(
        x.astype(copy.dtype) for copy, x in zip(forward.copies, new.params, strict=False)
    )
    metrics = metrics | {"grad_norm": grad_norm, "skipped": ~applies}
    metrics |= {"loss_scale": scaler.scale} if strategy.precision == "fp16" else {}
    return new, rounded, metrics, counters.scaler.skipped_streak


def _loss_scale(forward: Forward, counters: Counters) -> Any:
    return counters.scaler.scale if forward.layout.strategy.precision == "fp16" else 1.0


def _accumulation(
    forward: Forward, arrays: Parts[Arrays], rounded: Arrays, batch: PyTree, fp8_scales: Any
) -> Accumulation:
    step, kind = current_step(), Accumulation
    if forward.plan:
        kind = PipelinedAccumulation
    elif step and step.strategy.streams_blocks:
        kind = StreamedAccumulation
    return kind(forward, arrays._replace(params=rounded or arrays.params), batch, fp8_scales)
