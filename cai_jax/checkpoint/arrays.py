"""A state's arrays as they are stored, and their checksums."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, UInt32

from cai_jax.zero.resting import Resting

type Groups = dict[str, dict[str, Any]]  # group, then dotted path


def is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def as_saved(array: Resting) -> Array:
    view = array.on_devices()
    return jax.random.key_data(view) if is_key(view) else view


def without_keys(shapes: Mapping[str, Any]) -> dict[str, Any]:
    """Random keys become their uint32 data, which is all that a file holds of them."""

    def key_data(key: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        data = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(key.shape, key.dtype))
        return jax.ShapeDtypeStruct(data.shape, data.dtype, sharding=key.sharding)

    return {path: key_data(leaf) if is_key(leaf) else leaf for path, leaf in shapes.items()}


def without_empty(groups: Groups) -> Groups:
    """Orbax stores neither an array without elements nor a group without arrays."""
    filled = {
        group: {path: leaf for path, leaf in leaves.items() if leaf.size}
        for group, leaves in groups.items()
    }
    return {group: leaves for group, leaves in filled.items() if leaves}


def checksum(array: Array) -> int:
    """Orbax loads changed bytes without noticing. This is the same under any sharding."""
    # Waits for it: simulated devices deadlock when dozens of collectives are queued.
    return int(_checksum(array))


@jax.jit
def _checksum(array: Array) -> UInt32[Array, ""]:
    unsigned = f"uint{8 * min(array.dtype.itemsize, 4)}"
    words = jnp.atleast_1d(array).view(unsigned).astype(jnp.uint32)
    index = jnp.uint32(0)
    for dim, size in enumerate(words.shape):  # no reshape, which would gather the shards
        index = index * jnp.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, words.shape, dim)
    return ((words ^ (words >> 16)) * (2 * index + 1)).sum(dtype=jnp.uint32)
