"""Where one array of the training state lies, at rest and while the model computes with it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import NamedSharding, P
from jax.sharding import Mesh
from jaxtyping import Array

from cai_jax.hardware import is_virtual
from cai_jax.sharding.mesh import PIPELINE, TENSOR, extent, splitting
from cai_jax.sharding.reshard import constrain
from cai_jax.sharding.tensor import Splits
from cai_jax.zero import halves
from cai_jax.zero.disk import DiskArray

type Tier = Literal["device", "host", "disk"]

_PINNED = "pinned_host"


@dataclasses.dataclass(frozen=True)
class Placement:
    """An array's own shape and type, and the dimensions that the mesh splits.

    JAX stores only even shards, so a dimension that does not divide is stored with zeros at its
    end. Inside a program the compiler pads in the same way, so `unpad` moves nothing there.

    Attributes:
        in_use: How it is split while a layer computes with it.
        until_used: How a tensor grid splits it further, throughout a step.
        rest_dim: The dimension that `rest_axes` split while nothing computes with the array.
        tier: Where it rests between steps. `folder` is the disk tier's.
        copy_tier: Where a weight's compute copy and gradient lie.
        is_halved: Whether it is stored as `Halves`: the high one in `copy_tier`, the low in `tier`.
    """

    mesh: Mesh
    shape: tuple[int, ...]
    dtype: Any
    in_use: Splits = ()
    until_used: Splits = ()
    rest_dim: int | None = None
    rest_axes: tuple[str, ...] = ()
    tier: Tier = "device"
    copy_tier: Tier = "device"
    folder: str | None = None
    is_halved: bool = False

    def dim_of(self, axis: str) -> int | None:
        """The dimension that this axis splits in use."""
        return dict(self.in_use).get(axis)

    @property
    def tensor_dim(self) -> int | None:
        return self.dim_of(TENSOR)

    def moved(self, tier: Tier, folder: str | None = None) -> Self:
        return dataclasses.replace(self, tier=tier, folder=folder)

    @functools.cached_property
    def on_device(self) -> Self:
        return dataclasses.replace(self.moved("device"), copy_tier="device", is_halved=False)

    def working(self, dtype: Any) -> Self:
        """Of a weight's compute copy, or its gradient."""
        return dataclasses.replace(self.on_device, dtype=jnp.dtype(dtype), tier=self.copy_tier)

    def split_at_rest(self, axes: Sequence[str]) -> Self:
        """ZeRO: also split the first of the dimensions that need the least padding."""
        axes = tuple(axis for axis in splitting(self.mesh, axes) if self.dim_of(axis) is None)
        if not axes or math.prod(self.shape) <= 1:
            return self
        dims = range(len(self.shape))
        options = [dataclasses.replace(self, rest_dim=dim, rest_axes=axes) for dim in dims]
        return min(options, key=lambda o: (math.prod(o.stored_shape), o.cuts_padding_twice))

    @property
    def cuts_padding_twice(self) -> bool:
        return self.is_padded and self.rest_dim in dict(self.in_use + self.until_used).values()

    @functools.cached_property
    def stored_spec(self) -> P:
        return P(*(self._axes(dim) or None for dim in range(len(self.shape))))

    @property
    def stage_spec(self) -> P:
        """Split as it is stored, but on the one pipeline stage that computes with it."""
        axes = tuple(axis for axis in self.rest_axes if axis != PIPELINE)
        return dataclasses.replace(self, rest_axes=axes).stored_spec

    @property
    def compute_spec(self) -> P:
        """Gathered over ZeRO's axes."""
        return dataclasses.replace(self, rest_axes=()).stored_spec

    @property
    def used_spec(self) -> P:
        return dataclasses.replace(self, until_used=()).compute_spec

    @functools.cached_property
    def stored_shape(self) -> tuple[int, ...]:
        parts = [extent(self.mesh, self._axes(dim)) for dim in range(len(self.shape))]
        return tuple(-(-size // n) * n for size, n in zip(self.shape, parts, strict=True))

    @property
    def is_padded(self) -> bool:
        return self.stored_shape != self.shape

    @functools.cached_property
    def bytes(self) -> int:
        """Of one device's shard."""
        return math.prod(self.sharding.shard_shape(self.stored_shape)) * self.dtype.itemsize

    @property
    def resting_bytes(self) -> int:
        """In its tier. A high half counts as the compute copy that it is."""
        return self.bytes // 2 if self.is_halved else self.bytes

    @functools.cached_property
    def sharding(self) -> NamedSharding:
        """Of the stored array while it is on the devices."""
        return NamedSharding(self.mesh, self.stored_spec)

    @functools.cached_property
    def host_sharding(self) -> NamedSharding:
        # Virtual devices have no memories, and would drop the kind.
        mesh = self.mesh.abstract_mesh if is_virtual(self.mesh.devices.flat[0]) else self.mesh
        return NamedSharding(mesh, self.stored_spec, memory_kind=_PINNED)

    @functools.cached_property
    def stored(self) -> Any:
        """A `ShapeDtypeStruct`, or `Halves` of them."""
        if self.is_halved:
            low = dataclasses.replace(self, dtype=jnp.dtype(jnp.uint16), is_halved=False)
            return halves.Halves(self.working(jnp.bfloat16).stored, low.stored)
        sharding = self.host_sharding if self.tier == "host" else self.sharding
        return jax.ShapeDtypeStruct(self.stored_shape, self.dtype, sharding=sharding)

    @functools.cached_property
    def visible(self) -> jax.ShapeDtypeStruct:
        """As users and checkpoints see it: unpadded, and so whole along a padded dimension."""
        sizes = zip(self.stored_spec, self.shape, self.stored_shape, strict=True)
        spec = P(*(axes if size == stored else None for axes, size, stored in sizes))
        return jax.ShapeDtypeStruct(self.shape, self.dtype, sharding=NamedSharding(self.mesh, spec))

    def pad(self, x: Array) -> Array:
        """Traced: from the array's own shape to the stored one."""
        if not self.is_padded:
            return x
        x = jax.lax.with_sharding_constraint(x, self.sharding)
        return jnp.pad(
            x, [(0, n - size) for n, size in zip(self.stored_shape, x.shape, strict=True)]
        )

    def unpad(self, x: Array) -> Array:
        """Traced: from the stored shape to the array's own."""
        if not self.is_padded:
            return x
        x = x[tuple(map(slice, self.shape))]
        return jax.lax.with_sharding_constraint(x, self.sharding)

    def start_fetching(self, stored: Any) -> Callable[[], Array]:
        """Starts the copy to the devices, and returns what waits for it."""
        if isinstance(stored, DiskArray):
            return stored.start_reading().result
        fetched = stored if self.tier == "device" else jax.device_put(stored, self.sharding)
        if self.is_halved:
            return lambda: _start_converting(fetched, halves.join, (), self.sharding)
        return lambda: fetched

    def start_parking(self, array: Array) -> Callable[[], Any]:
        """Starts the copy from the devices to this tier, and returns what waits for it."""
        if self.tier == "disk":
            return DiskArray.start_writing(self, array).result
        if self.is_halved:
            array = _start_converting(array, halves.split, (), self.sharding)
        parked = self.adopt(array) if self.tier == "host" else array
        return functools.partial(jax.block_until_ready, parked)

    def adopt(self, stored: Any) -> Any:
        """Puts a stored array back in its tier, wherever `jax.tree.map` has left it."""
        if self.tier == "disk":
            return stored if isinstance(stored, DiskArray) else self.store(stored)
        return jax.device_put(stored, jax.tree.map(lambda x: x.sharding, self.stored))

    def fetch(self, stored: Any) -> Array:
        return self.start_fetching(stored)()

    def park(self, array: Array) -> Any:
        return array if self.tier == "device" else self.start_parking(array)()

    def view(self, stored: Any) -> Any:
        """A stored array in its own shape. It is the same array unless it is padded or halved."""
        if is_abstract(stored):
            return self.visible
        if not (self.is_padded or self.is_halved) or isinstance(stored, DiskArray):
            return stored
        if isinstance(stored, jax.core.Tracer):
            return self.unpad(stored)
        view, sharding = self.fetch(stored), self.visible.sharding
        if self.is_padded:
            view = _convert(view, Placement.unpad, (self.on_device,), sharding)
        if self.tier == "device":
            return view
        return jax.device_put(view, sharding.with_memory_kind(_PINNED)).block_until_ready()

    def store(self, value: Any) -> Any:
        """Places a JAX array, or anything that slices like a NumPy one, reading shard by shard."""
        if isinstance(value, jax.ShapeDtypeStruct):
            return self.stored
        if isinstance(value, DiskArray):
            value = jnp.asarray(value)
        if not isinstance(value, jax.Array):
            read = functools.partial(self._read_shard, value)
            return self.park(jax.make_array_from_callback(self.stored_shape, self.sharding, read))
        value = jax.device_put(value, self.visible.sharding)
        if self.is_padded or value.dtype != self.dtype or jax.typeof(value).weak_type:
            value = _convert(value, _cast_and_pad, (self.on_device,), self.sharding)
        return self.park(value)

    def store_copy(self, value: Any) -> Any:
        """A step donates its state, which must not take the caller's array with it."""
        stored = self.on_device.store(value)
        if isinstance(stored, jax.ShapeDtypeStruct):
            return self.stored
        with jax.set_mesh(self.mesh):
            return self.park(jnp.copy(stored) if isinstance(value, jax.Array) else stored)

    def take_over(self, stored: Any, old: "Placement") -> Any:
        """Moves an array here from another placement, and frees it there."""
        if self == (old if old.is_halved else dataclasses.replace(old, copy_tier=self.copy_tier)):
            return stored
        moved = old.fetch(stored)
        if old.on_device != self.on_device:
            moved = _convert(moved, _repad, (old.on_device, self.on_device), self.sharding)
        moved = jax.block_until_ready(self.park(moved))
        stored.delete()
        return moved

    def _read_shard(self, source: Any, index: Any) -> np.ndarray:
        bounds = [part.indices(n)[:2] for part, n in zip(index, self.stored_shape, strict=True)]
        shard = np.zeros([stop - start for start, stop in bounds], self.dtype)
        held = [slice(min(a, n), min(b, n)) for (a, b), n in zip(bounds, self.shape, strict=True)]
        if all(part.stop > part.start for part in held):
            shard[tuple(slice(part.stop - part.start) for part in held)] = source[tuple(held)]
        return shard

    def _axes(self, dim: int) -> tuple[str, ...]:
        own = tuple(axis for axis, split in self.in_use + self.until_used if split == dim)
        return own + self.rest_axes * (dim == self.rest_dim)


def is_abstract(stored: Any) -> bool:
    return any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(stored))


def _cast_and_pad(placement: Placement, x: Array) -> Array:
    return placement.pad(x.astype(placement.dtype))


def _repad(old: Placement, new: Placement, x: Array) -> Array:
    # One change at a time: XLA aborts where two axes of unequal sizes trade dimensions.
    x = constrain(old.unpad(x), [old.compute_spec, new.compute_spec])
    return new.pad(x)


def _convert(
    x: Array, function: Any, placements: tuple[Placement, ...], to: NamedSharding
) -> Array:
    # One at a time: that bounds memory, and many queued collectives deadlock simulated devices.
    return _start_converting(x, function, placements, to).block_until_ready()


def _start_converting(
    x: Any, function: Any, placements: tuple[Placement, ...], to: NamedSharding
) -> Any:
    with jax.set_mesh(to.mesh):  # type: ignore[arg-type]
        return _converter(function, placements, to)(x)


@functools.cache  # equal blocks have equal placements, and so share one small program
def _converter(function: Any, placements: tuple[Placement, ...], to: NamedSharding) -> Any:
    return jax.jit(functools.partial(function, *placements), out_shardings=to)
