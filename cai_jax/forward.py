"""Runs the user's loss function on their model, set up for the mesh and the strategy."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, PyTree

from cai_jax import precision
from cai_jax.errors import UsageError
from cai_jax.layout import Layout, dotted, named_leaves
from cai_jax.loss import Loss, loss_terms
from cai_jax.nn import Stack, fp8
from cai_jax.nn.embedding import replace_lookups
from cai_jax.nn.flax_attention import replace_attention
from cai_jax.nn.stack import pipelined_stack
from cai_jax.pipeline.program import Plan
from cai_jax.sharding.inference import infer_dims
from cai_jax.sharding.linear import pin_linear
from cai_jax.sharding.mesh import PIPELINE, REPLICA_AXES, ROW, splitting
from cai_jax.sharding.reshard import constrain
from cai_jax.sharding.safe_layouts import with_safe_layouts
from cai_jax.zero.gather import defer_gather, gather
from cai_jax.zero.placement import Placement
from cai_jax.zero.spaces import to_device

type Arrays = tuple[Array, ...]
type LossFn = Callable[[Any, PyTree], Any]


@dataclasses.dataclass(frozen=True)
class Forward:
    """The loss as a pure function of flat arrays.

    Attributes:
        stored: The layout in which the arrays arrive. Evaluation cannot move them to `layout`.
    """

    layout: Layout
    stored: Layout
    loss_fn: LossFn | None
    training: bool
    plan: Plan | None = None  # of a pipeline

    def __call__(
        self,
        params: Arrays,
        frozen: Arrays,
        buffers: Arrays,
        batch: PyTree,
        fp8_scales: fp8.LayerScales | None = None,
    ) -> tuple[dict[str, Loss], Arrays]:
        """The loss terms and the updated buffers, from the results of `working_copies`."""
        arguments = params, frozen, buffers, batch, fp8_scales
        if self.layout.mesh.size == self.layout.mesh.shape[PIPELINE]:
            return self._run(*arguments)
        return with_safe_layouts(self._run, *arguments)

    def _run(
        self, params: Arrays, frozen: Arrays, buffers: Arrays, batch: PyTree, fp8_scales: Any
    ) -> tuple[dict[str, Loss], Arrays]:
        model = self._model(params, frozen, buffers)
        if fp8_scales is not None:
            fp8.use_fp8(model, fp8_scales)
        if self.plan:
            pipelined_stack(model).is_cut = True
        self._distribute(model)
        precision.compute_in(model, self._dtype)
        replace_lookups(model)
        replace_attention(model)
        with precision.linen_computes_in(self._dtype):
            terms = self._loss(model, batch)
        leaves = named_leaves(nnx.state(model))
        paths = zip(self.layout.paths.buffers, buffers, strict=True)
        return terms, tuple(_same_type(path, leaves.get(path, old), old) for path, old in paths)

    def working_copies(self, params: Arrays, frozen: Arrays) -> tuple[Arrays, Arrays]:
        """Stored weights in their compute type; gathered, unless ZeRO-3 or a pipeline does that."""

        def copy(path: str, weight: Array) -> Array:
            placement = self.layout.weights[path]
            weight = self.stored.weights[path].unpad(to_device(weight))
            weight = weight.astype(self.compute_dtypes[path])
            if self.layout.strategy.zero == 3 or self.plan:
                return constrain(weight, [placement.stored_spec])
            return constrain(weight, [placement.stored_spec, placement.compute_spec])

        copies = tuple(map(copy, self.layout.weights, params + frozen))
        return copies[: len(params)], copies[len(params) :]

    def decided_layout(self, batch: PyTree) -> Layout:
        """The layout with each guessed tensor dimension replaced by what the dataflow calls for."""
        layout = self.layout
        if not layout.undecided:
            return layout
        shapes = layout.shapes[:3]
        program = jax.make_jaxpr(lambda *a: self._loss(self._model(*a[:3]), a[3]))(*shapes, batch)
        declared = {k: p.tensor_dim for k, p in layout.weights.items() if k not in layout.undecided}
        return layout.with_tensor_dims(infer_dims(program.jaxpr, list(layout.weights), declared))

    @functools.cached_property
    def depth(self) -> int:
        """The number of blocks in the model's longest Stack; 0 without one."""
        return max(
            (len(each) for each in self._modules.values() if isinstance(each, Stack)), default=0
        )

    @functools.cached_property
    def pipelined_depth(self) -> int:
        return len(pipelined_stack(self._modules[()]).flattened())

    @property
    def _dtype(self) -> Any:
        return precision.COMPUTE_DTYPES[self.layout.strategy.precision]

    @functools.cached_property
    def _modules(self) -> dict[tuple[Any, ...], nnx.Module]:
        return dict(nnx.iter_modules(self.layout.abstract_module()))

    @functools.cached_property
    def compute_dtypes(self) -> dict[str, Any]:
        """Each weight's type in the model. Layers that were built to compute in fp32 keep that."""
        exact = {
            dotted((*path, name))
            for path, module in self._modules.items()
            if precision.chosen_dtype(module) == jnp.float32
            for name in vars(module)
        }
        return {
            path: self._dtype
            if jnp.issubdtype(p.dtype, jnp.floating) and path not in exact
            else p.dtype
            for path, p in self.layout.weights.items()
        }

    @functools.cached_property
    def copies(self) -> tuple[Placement, ...]:
        """Of the trainable weights in their compute types; none if the masters serve as those."""
        if self._dtype == jnp.float32 and not self.stored.is_offloaded:
            return ()
        weights = zip(self.stored.paths.params, self.stored.placements.params, strict=True)
        return tuple(placement.working(self.compute_dtypes[path]) for path, placement in weights)

    @functools.cached_property
    def is_high_half(self) -> tuple[bool, ...]:
        """For each of those copies, whether it is part of its master weight."""
        pairs = zip(self.copies, self.stored.placements.params, strict=False)
        return tuple(master.is_halved and copy.dtype == jnp.bfloat16 for copy, master in pairs)

    def rounded(self, params: tuple[Any, ...]) -> Arrays:
        """The copies, from the stored master weights."""

        def copy_of(copy: Placement, is_half: bool, master: Placement, stored: Any) -> Array:
            if is_half:
                return stored.high
            # Waits for each, or all the masters would be on their way to the devices at once.
            return copy.start_parking(master.fetch(stored).astype(copy.dtype, copy=True))()

        masters = self.stored.placements.params
        return tuple(map(copy_of, self.copies, self.is_high_half, masters, params))

    def _model(self, params: Arrays, frozen: Arrays, buffers: Arrays) -> nnx.Module:
        model = self.layout.module(params, frozen, buffers)
        if not self.training:
            model.eval()
        for _, module in nnx.iter_modules(model):
            if vars(module).get("deterministic", False) is None:  # left for the caller to decide
                vars(module)["deterministic"] = False
        return model

    def _loss(self, model: Any, batch: PyTree) -> dict[str, Loss]:
        if self.loss_fn is not None:
            return loss_terms(self.loss_fn(model, batch))
        if not callable(getattr(model, "loss", None)):
            raise UsageError(
                f"{type(model).__name__} has no `loss(batch)` method; add one, or pass "
                "loss_fn=lambda model, batch: ... when you make the step."
            )
        return loss_terms(model.loss(batch))

    def _distribute(self, model: nnx.Module) -> None:
        """Tells each weight when to be gathered, and each linear layer what to exchange."""
        nodes = [node for _, node in nnx.iter_graph(model)]
        placed = {
            id(variable): (variable, self.layout.weights[dotted(path)])
            for path, variable in nnx.to_flat_state(nnx.state(model))
            if dotted(path) in self.layout.weights and isinstance(variable, nnx.Variable)
        }
        for layer in nodes:
            if isinstance(layer, nnx.Linear | nnx.LinearGeneral) and id(layer.kernel) in placed:
                _, placement = placed[id(layer.kernel)]
                if placement.tensor_dim is not None:
                    pin_linear(layer, placement.tensor_dim)
        zero = self.layout.strategy.zero if self.plan else self.layout.strategy.stage
        if splitting(self.layout.mesh, (ROW, *REPLICA_AXES) if zero >= 2 else (ROW,)):
            stacks = [node for node in nodes if isinstance(node, Stack)]
            in_a_block = {id(node) for _, node in nnx.iter_graph(stacks)}
            for key, (variable, placement) in placed.items():
                if key in in_a_block:
                    defer_gather(variable, placement)
                else:
                    variable.set_raw_value(gather(variable.get_raw_value(), placement, zero))


def _same_type(path: str, new: Any, old: Array) -> Array:
    new = jnp.asarray(new)
    truncates = jnp.issubdtype(new.dtype, jnp.floating) and not jnp.issubdtype(
        old.dtype, jnp.floating
    )
    if new.shape != old.shape or truncates:
        raise UsageError(
            f"The model changed {path} from {old.dtype}{list(old.shape)} to {new.dtype}"
            f"{list(new.shape)}; create that variable in its final type and shape."
        )
    return new.astype(old.dtype)
