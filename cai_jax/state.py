"""The training state: a model and its optimizer state, placed on a mesh."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Int, PyTree

from cai_jax.blueprint import Blueprint
from cai_jax.compilation import keep_compiled_programs
from cai_jax.errors import UsageError
from cai_jax.layout import Counters, Layout, Parts, named_leaves
from cai_jax.sharding.mesh import standard_mesh, step_mesh
from cai_jax.strategy import Strategy
from cai_jax.zero.conveyor import Conveyor
from cai_jax.zero.placement import Placement
from cai_jax.zero.resting import Resting
from cai_jax.zero.tiers import claim_room

_MODEL_PARTS = Parts._fields[:3]


@jax.tree_util.register_pytree_with_keys_class
class TrainState:
    """What a step reads and replaces. As a pytree, its leaves are the arrays as they are stored.

    `model` and `opt_state` have the user's own paths and shapes, and changes to them become part
    of the state. They share its arrays, so they too are gone once a step has taken it.
    """

    def __init__(self, layout: Layout, arrays: Parts[Any], rounded: tuple[Array, ...] = ()) -> None:
        self.layout, self.arrays = layout, arrays
        # The parameters in the compute type, if a step has left them for the next one. They are a
        # cache and no part of the pytree, so a state that was made any other way cannot be stale.
        self.rounded = rounded
        # The arrays that `model` and `opt_state` were given, by part and path.
        self._shown: dict[tuple[str, str], Any] = {}

    @functools.cached_property
    def model(self) -> Any:
        return self.layout.module(*map(self._show, _MODEL_PARTS))

    @functools.cached_property
    def opt_state(self) -> optax.OptState:
        return self.layout.structures.opt_state.unflatten(self._show("opt_state"))

    @property
    def step(self) -> Int[Array, ""]:
        """The number of updates applied. A skipped step does not count."""
        return self.counters.step

    @property
    def counters(self) -> Counters:
        return self.layout.structures.counters.unflatten(self.arrays.counters)

    @property
    def mesh(self) -> Mesh:
        return standard_mesh(self.layout.mesh)

    @property
    def strategy(self) -> Strategy:
        return self.layout.strategy

    def replace(
        self, *, model: nnx.Module | None = None, opt_state: PyTree = None, step: Any = None
    ) -> Self:
        """A state with these parts replaced by copies, which are placed as the old ones were."""
        layout, paths = self.layout, self.layout.paths
        model = vars(self).get("model") if model is None else model
        opt_state = vars(self).get("opt_state") if opt_state is None else opt_state
        leaves: dict[str, Any] = {} if step is None else {"counters": {"step": step}}
        if model is not None:
            graphdef, variables = nnx.split(model)
            given = _same_paths("model", variables, itertools.chain(*paths[:3]))
            leaves |= dict.fromkeys(_MODEL_PARTS, given)
            if graphdef != layout.graphdef:
                layout = dataclasses.replace(layout, graphdef=graphdef)
        if opt_state is not None:
            leaves["opt_state"] = _same_paths("opt_state", opt_state, paths.opt_state)
        arrays = self._with_leaves(leaves, Placement.store_copy)
        is_same = layout is self.layout and all(
            map(operator.is_, arrays.params, self.arrays.params)
        )
        return type(self)(layout, arrays, self.rounded if is_same else ())

    def current(self) -> Self:
        """This state, with whatever has been changed in its `model` and `opt_state`."""
        return self.replace() if vars(self).keys() & {"model", "opt_state"} else self

    def to_leaves(self) -> dict[str, dict[str, Any]]:
        """Every array by group and dotted path, in a form that no mesh or strategy shows in."""
        return self.layout.by_group(self.layout.map(Placement.view, self.current().arrays))

    def from_leaves(self, leaves: Mapping[str, Mapping[str, Any]]) -> Self:
        """A state laid out as this one, which takes over the arrays that `to_leaves` gave."""
        by_part = dict.fromkeys(_MODEL_PARTS, leaves["model"]) | dict(leaves)
        return type(self)(self.layout, self._with_leaves(by_part, Placement.store))

    def resting_model(self) -> Any:
        """The model around `Resting` arrays, which copies nothing until one is read."""
        state = self.current()
        return state.layout.module(*state.layout.map(Resting, state.arrays)[:3])

    def abstract(self) -> Self:
        """This state's shapes, types and shardings, without its arrays."""
        return type(self)(self.layout, self.layout.map(lambda placement: placement.stored))

    def moved_to(self, layout: Layout) -> Self:
        """The same values in another layout. Each array that has to move is freed as it does."""
        claim_room(layout.families, layout.strategy, since=self.layout.families)
        arrays, self.rounded = list(itertools.chain(*self.arrays)), ()
        old, new = (list(itertools.chain(*each.placements)) for each in (self.layout, layout))
        # Those that leave the devices go first, to make room.
        for index in sorted(range(len(arrays)), key=lambda index: new[index].tier == "device"):
            arrays[index] = new[index].take_over(arrays[index], old[index])
        return self.tree_unflatten(layout, arrays)

    def _show(self, part: str) -> list[Any]:
        views = list(
            map(Placement.view, getattr(self.layout.placements, part), getattr(self.arrays, part))
        )
        paths = getattr(self.layout.paths, part)
        self._shown |= {(part, path): view for path, view in zip(paths, views, strict=True)}
        return views

    def _with_leaves(self, leaves: Mapping[str, Mapping[str, Any]], store: Any) -> Parts[Any]:
        def choose(placement: Placement, part: str, path: str, old: Any) -> Any:
            new = leaves.get(part, {}).get(path)
            if new is None or new is self._shown.get((part, path)):
                return old
            if isinstance(new, Resting) and new.placement == placement:
                return new.stored
            if np.shape(new) != placement.shape:
                raise UsageError(
                    f"{path} must keep its shape {placement.shape}, not become {np.shape(new)}."
                )
            return store(placement, new if hasattr(new, "shape") else np.asarray(new))

        part_names = Parts(
            *((name,) * len(paths) for name, paths in self.layout.paths._asdict().items())
        )
        return self.layout.map(choose, part_names, self.layout.paths, self.arrays)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Layout]:
        leaves, layout = self.tree_flatten()
        names = (
            f"{part}.{path}" for part, paths in layout.paths._asdict().items() for path in paths
        )
        return list(zip(map(jax.tree_util.GetAttrKey, names), leaves, strict=True)), layout

    def tree_flatten(self) -> tuple[list[Any], Layout]:
        state = self.current()
        return list(itertools.chain(*state.arrays)), state.layout

    @classmethod
    def tree_unflatten(cls, layout: Layout, leaves: Any) -> Self:
        leaves = iter(leaves)
        return cls(
            layout, Parts(*(tuple(itertools.islice(leaves, len(p))) for p in layout.placements))
        )


def create_state(
    model_fn: Callable[[], nnx.Module],
    optimizer: optax.GradientTransformation,
    mesh: Mesh,
    strategy: Strategy,
    trainable: nnx.filterlib.Filter = nnx.Param,
) -> TrainState:
    """Builds the model and its optimizer state shard by shard, never whole on one device.

    Args:
        model_fn: Returns the model, and creates its own `nnx.Rngs`. It is traced once.
        optimizer: An Optax transformation. It sees `nnx.state(model, trainable)` in fp32.
        trainable: An NNX filter. Other leaves keep their type; they get no optimizer state.
    """
    keep_compiled_programs()
    blueprint, layout = _plan(model_fn, optimizer, mesh, strategy, trainable)
    placements = layout.placements

    def initialize(params: tuple[Array, ...]) -> tuple[tuple[Array, ...], ...]:
        tree = layout.structures.params.unflatten(map(Placement.unpad, placements.params, params))
        opt_state = map(Placement.pad, placements.opt_state, jax.tree.leaves(optimizer.init(tree)))
        return tuple(opt_state), tuple(jax.tree.leaves(layout.initial_counters()))

    claim_room(layout.families, strategy)
    run: Callable[..., Any]
    with jax.set_mesh(layout.mesh):
        if layout.is_offloaded:
            slots = layout.slots
            run = Conveyor(initialize, layout.mesh, slots[:1], lambda _: slots[3:], donates=False)
        else:
            run = jax.jit(initialize, out_shardings=tuple(layout.map(lambda p: p.sharding)[3:]))
        model = blueprint.build(list(itertools.chain(*placements[:3])))
        rest = run(tuple(model[: len(placements.params)]))
    return TrainState.tree_unflatten(layout, itertools.chain(model, *rest))


def abstract_state(
    model_fn: Callable[[], nnx.Module],
    optimizer: optax.GradientTransformation,
    mesh: Mesh,
    strategy: Strategy,
    trainable: nnx.filterlib.Filter = nnx.Param,
) -> TrainState:
    """`create_state` without the arrays: enough for `step.lower` and for `restore(like=...)`."""
    _, layout = _plan(model_fn, optimizer, mesh, strategy, trainable)
    return TrainState(layout, layout.map(lambda placement: placement.stored))


def check_strategy(strategy: Any) -> Strategy:
    if not isinstance(strategy, Strategy):
        raise UsageError(f"Expected a cai.Strategy(...), not {strategy!r}.")
    return strategy


def _plan(
    model_fn: Any, optimizer: Any, mesh: Mesh, strategy: Strategy, trainable: Any
) -> tuple[Blueprint, Layout]:
    mesh = step_mesh(mesh, check_strategy(strategy))
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise UsageError(
            f"Expected an Optax optimizer such as optax.adamw(3e-4), not {optimizer!r}."
        )
    with jax.set_mesh(mesh):
        blueprint = Blueprint(model_fn, trainable)
        return blueprint, Layout.create(
            blueprint.graphdef, blueprint.variables, optimizer, mesh, strategy
        )


def _same_paths(name: str, tree: PyTree, paths: Any) -> dict[str, Any]:
    leaves = named_leaves(tree)
    if different := sorted(leaves.keys() ^ set(paths)):
        raise UsageError(
            f"The new {name} differs from the state's in {', '.join(different[:5])}; "
            "use create_state for another structure, or experiment on nnx.clone(state.model)."
        )
    return leaves
