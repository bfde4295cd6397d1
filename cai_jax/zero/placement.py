"""Where one array of the training state lies, at rest and while the model computes with it."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import NamedSharding, P
from jax.sharding import Mesh
from jaxtyping import Array

from cai_jax.sharding.mesh import PIPELINE, TENSOR


@dataclasses.dataclass(frozen=True)
class Placement:
    """An array's own shape and type, and the dimensions that the mesh splits.

    JAX stores only even shards, so a dimension that does not divide is stored with zeros at its
    end. Inside a program the compiler pads in the same way, so `unpad` moves nothing there.

    Attributes:
        rest_dim: The dimension that `rest_axes` split while nothing computes with the array.
    """

    mesh: Mesh
    shape: tuple[int, ...]
    dtype: Any
    tensor_dim: int | None = None
    rest_dim: int | None = None
    rest_axes: tuple[str, ...] = ()

    def split_at_rest(self, axes: Sequence[str]) -> Self:
        """ZeRO: also split the first of the dimensions that need the least padding."""
        axes = tuple(axis for axis in axes if self.mesh.shape[axis] > 1)
        if not axes or math.prod(self.shape) <= 1:
            return self
        dims = range(len(self.shape))
        options = [dataclasses.replace(self, rest_dim=dim, rest_axes=axes) for dim in dims]
        return min(options, key=lambda o: (math.prod(o.stored_shape), o.cuts_padding_twice))

    @property
    def cuts_padding_twice(self) -> bool:
        return self.rest_dim == self.tensor_dim and self.is_padded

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
        return dataclasses.replace(self, rest_axes=()).stored_spec

    @functools.cached_property
    def stored_shape(self) -> tuple[int, ...]:
        parts = [
            math.prod(self.mesh.shape[a] for a in self._axes(d)) for d in range(len(self.shape))
        ]
        return tuple(-(-size // n) * n for size, n in zip(self.shape, parts, strict=True))

    @property
    def is_padded(self) -> bool:
        return self.stored_shape != self.shape

    @functools.cached_property
    def stored(self) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(self.mesh, self.stored_spec)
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
        x = jax.lax.with_sharding_constraint(x, self.stored.sharding)
        return jnp.pad(
            x, [(0, n - size) for n, size in zip(self.stored_shape, x.shape, strict=True)]
        )

    def unpad(self, x: Array) -> Array:
        """Traced: from the stored shape to the array's own."""
        if not self.is_padded:
            return x
        x = x[tuple(map(slice, self.shape))]
        return jax.lax.with_sharding_constraint(x, self.stored.sharding)

    def view(self, stored: Any) -> Any:
        """A stored array in its own shape. It is the same array unless it is padded."""
        if isinstance(stored, jax.ShapeDtypeStruct):
            return self.visible
        if not self.is_padded:
            return stored
        if isinstance(stored, jax.core.Tracer):
            return self.unpad(stored)
        return _convert(stored, Placement.unpad, (self,), self.visible.sharding)

    def store(self, value: Any) -> Any:
        """Places a JAX array, or anything that slices like a NumPy one, reading shard by shard."""
        if isinstance(value, jax.ShapeDtypeStruct):
            return self.stored
        if not isinstance(value, jax.Array):
            read = functools.partial(self._read_shard, value)
            return jax.make_array_from_callback(self.stored_shape, self.stored.sharding, read)
        value = jax.device_put(value, self.visible.sharding)
        if not self.is_padded and value.dtype == self.dtype and not jax.typeof(value).weak_type:
            return value
        return _convert(value, _cast_and_pad, (self,), self.stored.sharding)

    def store_copy(self, value: Any) -> Any:
        """A step donates its state, which must not take the caller's array with it."""
        stored = self.store(value)
        with jax.set_mesh(self.mesh):
            return jnp.copy(stored) if isinstance(value, jax.Array) else stored

    def take_over(self, stored: Array, old: "Placement") -> Array:
        """Moves an array here from another placement, and frees it there."""
        if self == old:
            return stored
        moved = _convert(stored, _repad, (old, self), self.stored.sharding)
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
        return (TENSOR,) * (dim == self.tensor_dim) + self.rest_axes * (dim == self.rest_dim)


def _cast_and_pad(placement: Placement, x: Array) -> Array:
    return placement.pad(x.astype(placement.dtype))


def _repad(old: Placement, new: Placement, x: Array) -> Array:
    return new.pad(old.unpad(x))


def _convert(
    x: Array, function: Any, placements: tuple[Placement, ...], to: NamedSharding
) -> Array:
    with jax.set_mesh(placements[0].mesh):
        converted = _converter(function, placements, to)(x)
    # One at a time: that bounds memory, and many queued collectives deadlock simulated devices.
    return converted.block_until_ready()


@functools.cache  # equal blocks have equal placements, and so share one small program
def _converter(function: Any, placements: tuple[Placement, ...], to: NamedSharding) -> Any:
    return jax.jit(functools.partial(function, *placements), out_shardings=to)
