"""A training step as several programs: one for the passes, and small ones for the update.

Master weights and optimizer state never enter the first, and visit the devices a few at a time.
"""

import dataclasses
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jaxtyping import PyTree

from cai_jax import phases
from cai_jax.accumulation import Pass
from cai_jax.forward import Arrays, Forward
from cai_jax.layout import Parts
from cai_jax.loss import Scalars
from cai_jax.zero.conveyor import Conveyor, Slot
from cai_jax.zero.placement import Placement
from cai_jax.zero.spaces import is_on_host, to_host


def stored_gradients(
    forward: Forward, arrays: Parts[Arrays], rounded: Arrays, batch: PyTree
) -> tuple[Pass, Scalars]:
    """`phases.gradients`, with each gradient stored as its weight's compute copy is."""

    def store(copy: Placement, gradient: jax.Array) -> jax.Array:
        if is_on_host(gradient):
            return gradient
        gradient = copy.pad(gradient)
        return to_host(gradient) if copy.tier == "host" else gradient

    passes, metrics = phases.gradients(forward, arrays, rounded, batch)
    return passes._replace(grads=tuple(map(store, forward.copies, passes.grads))), metrics


def without_masters[T](arrays: Parts[tuple[T, ...]]) -> Parts[tuple[T, ...]]:
    return arrays._replace(params=(), opt_state=())


@dataclasses.dataclass(frozen=True)
class OffloadedStep:
    """Called, lowered and compiled as a jitted `phases.train_step` is.

    Attributes:
        passes: `stored_gradients`: jitted, lowered or compiled. All else is looked up on it.
        arguments: The shapes of its arguments.
    """

    forward: Forward
    passes: Any
    arguments: tuple[Any, ...]
    make_update: Callable[[], Conveyor]

    @classmethod
    def of(cls, forward: Forward, passes: Any, arguments: tuple[Any, ...]) -> "OffloadedStep":
        def make_update() -> Conveyor:
            with jax.set_mesh(forward.layout.mesh):
                return _update(forward, passes.eval_shape(*arguments))

        return cls(forward, passes, arguments, functools.cache(make_update))

    def __call__(self, arrays: Parts[Arrays], rounded: Arrays, batch: PyTree) -> phases.Stepped:
        update = self.make_update()
        passes, metrics = self.passes(without_masters(arrays), rounded, batch)
        for copy in _separate(self.forward, rounded):  # the update writes new ones
            copy.delete()
        new, copies, metrics, streak = update(arrays._replace(frozen=()), passes, metrics)
        separate, masters = iter(copies), zip(new.params, self.forward.is_high_half, strict=True)
        rounded = tuple(master.high if is_half else next(separate) for master, is_half in masters)
        return new._replace(frozen=arrays.frozen), rounded, metrics, streak

    def lower(self, *_: Any) -> "OffloadedStep":
        return dataclasses.replace(self, passes=self.passes.lower(*self.arguments))

    def compile(self, *arguments: Any, **options: Any) -> "OffloadedStep":
        return dataclasses.replace(self, passes=self.passes.compile(*arguments, **options))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.passes, name)

    def memory_analysis(self) -> Any:
        """As of one program that takes the whole state, and has the highest peak of them all."""
        layout, own = self.forward.layout, self.passes.memory_analysis()
        grads = _gradient_placements(self.forward, self.passes.out_info[0])
        arrays = [*jax.tree.leaves(layout.placements), *self.forward.copies]

        def held(placements: Any, tier: str) -> int:
            return sum(each.resting_bytes for each in placements if each.tier == tier)

        state, on_host = held(arrays, "device"), held(arrays, "host")
        shards = (
            x.update(shape=x.sharding.shard_shape(x.shape))
            for x in jax.tree.leaves(self.arguments[2])
        )
        batch = sum(shard.size * shard.dtype.itemsize for shard in shards)
        busiest = max(own.temp_size_in_bytes, self.make_update().peak_bytes())
        sizes = {
            "temp": batch + held(grads, "device") + busiest,
            "host_temp": held(grads, "host") + own.host_temp_size_in_bytes,
            "generated_code": own.generated_code_size_in_bytes,
        }
        for role in ("argument", "output", "alias"):
            sizes |= {role: state, f"host_{role}": on_host}
        return types.SimpleNamespace(**{f"{k}_size_in_bytes": size for k, size in sizes.items()})


def _separate[T](forward: Forward, copies: Sequence[T]) -> tuple[T, ...]:
    """The compute copies that are arrays of their own."""
    return tuple(x for x, is_half in zip(copies, forward.is_high_half, strict=True) if not is_half)


def _gradient_placements(forward: Forward, passes: Pass) -> list[Placement]:
    weights = zip(forward.layout.placements.params, passes.grads, strict=True)
    return [placement.working(gradient.dtype) for placement, gradient in weights]


def _update(forward: Forward, shapes: tuple[Pass, Scalars]) -> Conveyor:
    layout = forward.layout
    placements, slots = layout.placements, layout.slots._replace(frozen=())

    def small(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: Slot(Placement(layout.mesh, x.shape, x.dtype)), tree)

    def owned(copies: Any) -> tuple[Slot, ...]:
        return tuple(Slot(placement, owner) for owner, placement in enumerate(copies))

    def update(arrays: Parts[Arrays], passes: Pass, metrics: Scalars) -> Any:
        grads = tuple(map(Placement.unpad, placements.params, passes.grads))
        new, rounded, *rest = phases.update(forward, arrays, passes._replace(grads=grads), metrics)
        return new, _separate(forward, rounded), *rest

    passes, metrics = small(shapes)
    passes = passes._replace(grads=owned(_gradient_placements(forward, shapes[0])))
    return Conveyor(
        update,
        layout.mesh,
        (slots, passes, metrics),
        lambda results: (slots, _separate(forward, owned(forward.copies)), *small(results[2:])),
        donates=True,
    )
