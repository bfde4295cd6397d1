"""The static half of a training state: its structure, and the placement of each of its arrays."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import PyTree

from cai_jax.errors import UsageError
from cai_jax.nn import fp8
from cai_jax.precision import Scaler
from cai_jax.sharding.mesh import EXPERT, PIPELINE, REPLICA_AXES, TENSOR
from cai_jax.sharding.tensor import declared_dims, expert_dims, model_splits
from cai_jax.strategy import Strategy
from cai_jax.zero import tiers
from cai_jax.zero.conveyor import Slot
from cai_jax.zero.placement import Placement


class Parts[T](NamedTuple):
    """A state's arrays, or something about each of them, by role."""

    params: T  # trainable
    frozen: T  # the other nnx.Params
    buffers: T  # the rest of the model: batch statistics, random streams
    opt_state: T
    counters: T


class Counters(NamedTuple):
    step: jax.Array
    scaler: Scaler
    fp8_history: fp8.History | None

    @classmethod
    def initial(cls, strategy: Strategy, model: nnx.Module) -> Self:
        history = fp8.empty_history(model) if strategy.precision == "fp8" else None
        return cls(jnp.int32(0), Scaler.initial(strategy), history)


@dataclasses.dataclass(frozen=True)
class Layout:
    """Arrays are kept in flat lists, which cross into a compiled step far faster than modules do.

    Attributes:
        structures: The pytree that each list of arrays unflattens to.
        undecided: Parameters whose tensor dimension is a guess until a step sees their dataflow.
        has_guessed_tiers: Whether `offload="auto"` has yet to see how much memory a step needs.
    """

    mesh: Mesh
    strategy: Strategy
    graphdef: nnx.GraphDef
    optimizer: optax.GradientTransformation
    structures: Parts[Any]
    placements: Parts[tuple[Placement, ...]]
    undecided: frozenset[str]
    has_guessed_tiers: bool = False

    @classmethod
    def create(
        cls,
        graphdef: nnx.GraphDef,
        variables: tuple[nnx.State, ...],
        optimizer: optax.GradientTransformation,
        mesh: Mesh,
        strategy: Strategy,
    ) -> Self:
        """From the shapes of a model's trainable, frozen and other variables."""
        params, frozen, buffers = variables
        if not jax.tree.leaves(params):
            raise UsageError("No variable of the model passes the `trainable` filter; widen it.")
        for path, leaf in named_leaves(params).items():
            if not jnp.issubdtype(leaf.dtype, jnp.floating):
                raise UsageError(
                    f"{path} is {leaf.dtype} and cannot be trained; narrow `trainable`."
                )
        params = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, jnp.float32), params)
        weights = {
            dotted(path): variable
            for path, variable in nnx.to_flat_state(nnx.merge_state(params, frozen))
            if isinstance(variable, nnx.Variable)
        }
        dims = declared_dims(weights, strategy, mesh.shape[TENSOR])
        guesses = {
            path: _largest_dim(leaf.shape) if leaf.ndim > 1 else None
            for path, leaf in named_leaves((params, frozen), skip=1).items()
            if path not in dims and mesh.shape[TENSOR] > 1
        }
        needs_dataflow = any(dim is not None for dim in guesses.values())
        opt_state = jax.eval_shape(optimizer.init, params)
        counters = jax.eval_shape(
            lambda: Counters.initial(strategy, nnx.merge(graphdef, *variables))
        )
        trees = Parts(params, frozen, buffers, opt_state, counters)
        layout = cls(
            mesh,
            strategy,
            graphdef,
            optimizer,
            Parts(*map(jax.tree.structure, trees)),
            _place(trees, dims | guesses, expert_dims(weights, mesh), mesh, strategy),
            frozenset(guesses if needs_dataflow else ()),
        )
        return layout._with_first_tiers()

    def with_tensor_dims(self, dims: Mapping[str, int | None]) -> Self:
        shapes = self.unflatten(self.shapes)
        experts = {path: placement.dim_of(EXPERT) for path, placement in self.weights.items()}
        placements = _place(shapes, dims, experts, self.mesh, self.strategy)
        layout = dataclasses.replace(self, placements=placements, undecided=frozenset())
        return layout._with_first_tiers()

    def with_tiers(self, streams_weights: bool, to_free: float) -> Self:
        """The same splits, with each array where `tiers.assign_tiers` puts it."""
        families = tiers.assign_tiers(self.families, self.strategy, streams_weights, to_free)
        states = [iter(family.optimizer) for family in families]
        owners = zip(self.optimizer_owners, self.placements.opt_state, strict=True)
        weights, count = tuple(family.weight for family in families), len(self.placements.params)
        placements = self.placements._replace(
            params=weights[:count],
            frozen=weights[count:],
            opt_state=tuple(own if owner is None else next(states[owner]) for owner, own in owners),
        )
        return dataclasses.replace(self, placements=placements, has_guessed_tiers=False)

    def _with_first_tiers(self) -> Self:
        offload = self.strategy.offload
        if offload != "auto":
            return self if offload == "none" else self.with_tiers(offload == "all", math.inf)
        budget = tiers.device_budget(self.mesh, self.strategy)
        if budget is None:
            return self
        guess = tiers.guess_tiers(self.families, self.strategy, budget)
        return dataclasses.replace(self.with_tiers(*guess), has_guessed_tiers=True)

    @functools.cached_property
    def optimizer_owners(self) -> tuple[int | None, ...]:
        """For each array of the optimizer's state, the index of its parameter; None for scalars."""
        indices = {path: index for index, path in enumerate(self.paths.params)}
        return tuple(
            next((indices[end] for end in _endings(path) if end in indices), None)
            if math.prod(placement.shape) > 1
            else None
            for path, placement in zip(self.paths.opt_state, self.placements.opt_state, strict=True)
        )

    @functools.cached_property
    def families(self) -> list[tiers.Family]:
        """The trainable, and then the frozen parameters, each with its optimizer state."""
        states = collections.defaultdict(list)
        for owner, placement in zip(self.optimizer_owners, self.placements.opt_state, strict=True):
            states[owner].append(placement)
        trained = [tiers.Family(p, (*states[i],)) for i, p in enumerate(self.placements.params)]
        return trained + [tiers.Family(p, is_trained=False) for p in self.placements.frozen]

    @property
    def slots(self) -> Parts[tuple[Slot, ...]]:
        """Each array as a `Conveyor` takes it."""
        placements = self.placements
        return self.map(Slot)._replace(
            params=tuple(map(Slot, placements.params, itertools.count())),
            opt_state=tuple(map(Slot, placements.opt_state, self.optimizer_owners)),
        )

    @functools.cached_property
    def is_offloaded(self) -> bool:
        return any(p.tier != "device" for p in self.weights.values()) or self.streams_weights

    @functools.cached_property
    def streams_weights(self) -> bool:
        return any(placement.copy_tier == "host" for placement in self.weights.values())

    @functools.cached_property
    def paths(self) -> Parts[tuple[str, ...]]:
        """Each array's dotted path within its part, such as `blocks.0.mlp.up.kernel`."""
        return Parts(*(tuple(named_leaves(tree)) for tree in self.unflatten(self.placements)))

    @functools.cached_property
    def weights(self) -> dict[str, Placement]:
        """The placements of the trainable, then the frozen parameters, by path."""
        paths, placements = self.paths, self.placements
        return dict(
            zip(paths.params + paths.frozen, placements.params + placements.frozen, strict=True)
        )

    @property
    def shapes(self) -> Parts[tuple[jax.ShapeDtypeStruct, ...]]:
        """Of the arrays as users see them."""
        return self.map(lambda placement: placement.visible)

    def map(self, function: Any, *parts: Parts[Any]) -> Parts[Any]:
        """`function(placement, *leaves)` for each array."""
        return jax.tree.map(function, self.placements, *parts)

    def by_group(self, parts: Parts[Any]) -> dict[str, dict[str, Any]]:
        """As checkpoints name them: by "model", "opt_state" or "counters", and then by path."""
        named = Parts(
            *(dict(zip(*each, strict=True)) for each in zip(self.paths, parts, strict=True))
        )
        model = named.params | named.frozen | named.buffers
        return {"model": model, "opt_state": named.opt_state, "counters": named.counters}

    def unflatten(self, parts: Parts[Any]) -> Parts[Any]:
        return Parts(
            *(tree.unflatten(part) for tree, part in zip(self.structures, parts, strict=True))
        )

    def module(self, params: Any, frozen: Any, buffers: Any) -> Any:
        """The user's model around these arrays."""
        parts = zip(self.structures, (params, frozen, buffers), strict=False)
        return nnx.merge(self.graphdef, *(tree.unflatten(part) for tree, part in parts))

    def abstract_module(self) -> Any:
        return self.module(*self.shapes[:3])

    def initial_counters(self) -> Counters:
        return Counters.initial(self.strategy, self.abstract_module())

    def __hash__(self) -> int:
        return hash((self.strategy, len(self.placements.params)))  # looked up at every step


def named_leaves(tree: PyTree, skip: int = 0) -> dict[str, Any]:
    """Leaves by dotted path, less its first `skip` keys and the `.value` that a Variable adds."""
    inside_variable = jax.tree_util.GetAttrKey("value")
    return {
        jax.tree_util.keystr(
            tuple(key for key in path[skip:] if key != inside_variable), simple=True, separator="."
        ): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def dotted(path: Sequence[Any]) -> str:
    return ".".join(map(str, path))


def _endings(path: str) -> list[str]:
    keys = path.split(".")
    return [dotted(keys[start:]) for start in range(len(keys))]


def _largest_dim(shape: tuple[int, ...]) -> int:
    return max(range(len(shape)), key=lambda dim: (shape[dim], dim))


def _place(
    trees: Parts[Any],
    tensor_dims: Mapping[str, int | None],
    expert_dims: Mapping[str, int | None],
    mesh: Mesh,
    strategy: Strategy,
) -> Parts[tuple[Placement, ...]]:
    params = named_leaves(trees.params)

    def split(path: str, leaf: Any, from_stage: int) -> Placement:
        dims = tensor_dims.get(path), expert_dims.get(path)
        splits = model_splits(leaf.shape, *dims, mesh, strategy.tensor_mode)
        axes = (*REPLICA_AXES, PIPELINE) if strategy.zero >= from_stage else (PIPELINE,)
        return Placement(mesh, leaf.shape, leaf.dtype, *splits).split_at_rest(axes)

    def owner(path: str, shape: tuple[int, ...]) -> str:
        """Optimizer state is split as the parameter is whose path ends its own."""
        return next((p for p in _endings(path) if p in params and params[p].shape == shape), "")

    def whole(tree: PyTree) -> tuple[Placement, ...]:
        return tuple(Placement(mesh, leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(tree))

    frozen, opt_state = named_leaves(trees.frozen), named_leaves(trees.opt_state)
    return Parts(
        params=tuple(split(path, leaf, 1) for path, leaf in params.items()),
        frozen=tuple(split(path, leaf, 3) for path, leaf in frozen.items()),
        buffers=whole(trees.buffers),
        opt_state=tuple(split(owner(path, x.shape), x, 1) for path, x in opt_state.items()),
        counters=whole(trees.counters),
    )
