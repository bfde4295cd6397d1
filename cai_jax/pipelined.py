"""A batch's metrics and gradients, from microbatches that go down a pipeline."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from cai_jax.accumulation import Accumulation, Pass
from cai_jax.dataflow import like
from cai_jax.forward import Arrays
from cai_jax.loss import ByTerm, Scalars, share_of_batch, summary, total_weights
from cai_jax.pipeline.cut import Weight
from cai_jax.pipeline.program import Arguments, Pipeline, Sums
from cai_jax.zero.placement import Placement


class PipelinedAccumulation(Accumulation):
    """The same sums, with each stage computing its own part of every microbatch."""

    @property
    def is_cut(self) -> bool:
        return True

    def figures(self) -> ByTerm:
        return self._run(jnp.float32(1), training=False).figures

    def gradients(self, loss_scale: Float[Array, ""] | float) -> tuple[Pass, Scalars]:
        sums = self._run(jnp.float32(loss_scale), training=True)
        grads, maxima = like((self.params, self.fp8_scales), sums.gradients)
        buffers = tuple(sums.buffers.get(i, last) for i, last in enumerate(self._last_buffers))
        return Pass(grads, buffers, maxima), summary(sums.figures)

    def _run(self, loss_scale: Float[Array, ""], training: bool) -> Sums:
        layout, plan = self.layout, self.forward.plan
        assert plan
        weights = self.params, self.fp8_scales, self.frozen

        def share(arguments: Arguments) -> tuple[Array, ByTerm, Arrays]:
            params, fp8_scales, frozen = like(weights, arguments.weights)
            terms, buffers = self.forward(
                params, frozen, arguments.buffers, arguments.batch, fp8_scales
            )
            batch_weights, loss_scale = arguments.shared
            figures = share_of_batch(terms, batch_weights)
            return summary(figures)["loss"] * loss_scale, figures, buffers

        def arguments(batch_weights: Any) -> Arguments:
            shared = batch_weights, loss_scale
            return Arguments(tuple(jax.tree.leaves(weights)), self.buffers, self.batch, shared)

        def run(batch_weights: Any, training: bool) -> Sums:
            roles = [Weight(placement, training) for placement in layout.placements.params]
            for scale in jax.tree.leaves(self.fp8_scales):
                placement = Placement(layout.mesh, scale.shape, scale.dtype)
                roles.append(Weight(placement, training, takes_maximum=True))
            roles += [Weight(placement, False) for placement in layout.placements.frozen]
            return pipeline.run(
                plan,
                self.strategy,
                self.forward.pipelined_depth,
                roles,
                list(zip(layout.paths.buffers, layout.placements.buffers, strict=True)),
                arguments(batch_weights),
                self._buffer_history,
            )

        pipeline, batch_weights = Pipeline(share, arguments(self.batch_weights)), self.batch_weights
        if any(term["weight"] for term in pipeline.learned_figures.values()):
            # The model decides the loss's weights, so it has to run once just to sum them.
            figures = run(jax.tree.map(jnp.ones_like, batch_weights), training=False).figures
            batch_weights = like(
                batch_weights, (figures[name]["weight"] for name in sorted(figures))
            )
        return run(batch_weights, training)

    def _batch_weights(self) -> Scalars:
        """Also follows the buffers, such as random streams, that a stage cannot wait for."""

        def weigh(buffers: Arrays, batch: PyTree) -> tuple[Arrays, Any]:
            terms, new = self.forward(self.params, self.frozen, buffers, batch, self.fp8_scales)
            return new, (total_weights(terms), buffers)

        self._last_buffers, (weights, self._buffer_history) = jax.lax.scan(
            weigh, self.buffers, self.batch
        )
        return jax.tree.map(jnp.sum, weights)
