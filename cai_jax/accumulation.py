"""A batch's metrics and gradients, summed exactly over its microbatches."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from cai_jax.forward import Arrays, Forward
from cai_jax.layout import Parts
from cai_jax.loss import ByTerm, Scalars, share_of_batch, summary, total_weights
from cai_jax.nn import fp8
from cai_jax.sharding.batch import cut_microbatches
from cai_jax.sharding.context import current_step
from cai_jax.sharding.mesh import REPLICA_AXES, extent
from cai_jax.sharding.reshard import constrain

type Weights = tuple[Arrays, Arrays]  # the working copies, trainable and frozen


class Pass(NamedTuple):
    """What the forward and backward passes leave."""

    grads: Arrays  # of the scaled loss, and in the end split as the master weights are
    buffers: Arrays
    fp8_scale_grads: fp8.LayerScales | None  # from which `fp8.record` reads the maxima


class Accumulation:
    """One batch's passes over one set of weights."""

    def __init__(
        self,
        forward: Forward,
        arrays: Parts[Arrays],
        batch: PyTree,
        fp8_scales: fp8.Maxima | None = None,
    ) -> None:
        self.forward, self.layout, self.buffers = forward, forward.layout, arrays.buffers
        self.stored_weights = arrays.params, arrays.frozen
        self.params, self.frozen = forward.working_copies(*self.stored_weights)
        step = current_step()
        assert step
        self.strategy, self.count = step.strategy, step.strategy.microbatches or 1
        self.batch = cut_microbatches(batch, self.layout.mesh, self.count) if self.is_cut else batch
        self.batch_weights: Scalars | None = None
        self.fp8_scales = None if fp8_scales is None else fp8.measurable(fp8_scales, self._probe)
        if self.is_cut:
            self.batch_weights = self._batch_weights()

    @property
    def is_cut(self) -> bool:
        """Whether the batch has a leading axis of microbatches."""
        return self.count > 1

    def figures(self) -> ByTerm:
        def evaluate(weights: Weights, buffers: Arrays, batch: PyTree) -> tuple[Arrays, ByTerm]:
            figures, buffers = self._share(*weights, None, buffers, batch)
            return buffers, figures

        return self._sum(evaluate, self.buffers)[1]

    def gradients(self, loss_scale: Float[Array, ""] | float) -> tuple[Pass, Scalars]:
        placements = self.layout.placements.params
        stored = tuple(placement.stored_spec for placement in placements)
        # Below ZeRO-2 the sums stay whole, so that the compiler reduces them once, after the loop.
        is_whole = self.is_cut and self.strategy.zero < 2 and not self.layout.streams_weights
        is_whole &= extent(self.layout.mesh, REPLICA_AXES) > 1
        summed = tuple(placement.compute_spec for placement in placements) if is_whole else stored

        @functools.partial(jax.grad, argnums=(0, 2), has_aux=True)
        def differentiate(*arguments: Any) -> Any:
            figures, buffers = self._share(*arguments)
            metrics = summary(figures)
            return metrics["loss"] * loss_scale, (metrics, buffers)

        def add_microbatch(weights: Weights, so_far: Pass, batch: PyTree) -> tuple[Pass, Scalars]:
            (grads, scale_grads), (metrics, buffers) = differentiate(
                *weights, self.fp8_scales, so_far.buffers, batch
            )
            grads = jax.lax.with_sharding_constraint(grads, summed)
            if self.is_cut:
                grads = jax.tree.map(jnp.add, so_far.grads, grads)
                grads = jax.lax.with_sharding_constraint(grads, summed)
            scale_grads = jax.tree.map(jnp.maximum, so_far.fp8_scale_grads, scale_grads)
            return Pass(grads, buffers, scale_grads), metrics

        zeros = self._zero_sums() if self.is_cut else ()
        nothing = Pass(zeros, self.buffers, jax.tree.map(jnp.zeros_like, self.fp8_scales))
        whole, metrics = self._sum(add_microbatch, nothing)
        if summed == stored:
            return whole, metrics
        # The reduction is a reduce-scatter only if no cast follows it.
        grads = (x.astype(w.dtype) for x, w in zip(whole.grads, self.params, strict=True))
        specs = zip(summed, stored, strict=True)
        return whole._replace(grads=tuple(map(constrain, grads, specs))), metrics

    def _zero_sums(self) -> Arrays:
        return tuple(jnp.zeros(each.shape, jnp.float32) for each in self.layout.placements.params)

    def _share(
        self, params: Arrays, frozen: Arrays, fp8_scales: Any, buffers: Arrays, batch: PyTree
    ) -> tuple[ByTerm, Arrays]:
        terms, buffers = self.forward(params, frozen, buffers, batch, fp8_scales)
        return share_of_batch(terms, self.batch_weights or total_weights(terms)), buffers

    def _probe(self, fp8_scales: fp8.LayerScales) -> fp8.LayerScales:
        """The scales' gradients on one microbatch. This is traced, and never run."""
        batch = jax.tree.map(lambda x: x[0], self.batch) if self.is_cut else self.batch

        def loss(scales: fp8.LayerScales) -> Array:
            figures, _ = self._share(self.params, self.frozen, scales, self.buffers, batch)
            return summary(figures)["loss"]

        return jax.grad(loss)(fp8_scales)

    def _batch_weights(self) -> Scalars:
        """Each term's denominator. If weights come from the batch, the model is dead code."""

        def weigh(weights: Weights, buffers: Arrays, batch: PyTree) -> tuple[Arrays, Scalars]:
            terms, buffers = self.forward(*weights, buffers, batch, self.fp8_scales)
            return buffers, total_weights(terms)

        return self._sum(weigh, self.buffers)[1]

    def _sum(self, body: Callable[[Weights, Any, PyTree], Any], carry: Any) -> tuple[Any, Any]:
        run = functools.partial(self._run_microbatch, body)
        if not self.is_cut:
            return run(carry, self.batch)
        carry, scalars = jax.lax.scan(run, carry, self.batch)
        return carry, jax.tree.map(jnp.sum, scalars)

    def _run_microbatch(self, body: Callable[..., Any], carry: Any, batch: PyTree) -> Any:
        return body((self.params, self.frozen), carry, batch)
