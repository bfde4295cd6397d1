"""Grows XLA's pools of pinned memory to about the size that a state needs.

A pool grows by regions, each a power of two and no smaller than the last, and never shrinks. Left
to double, it would pin up to twice what it holds, and pinning takes about a second for each GiB.
"""

import collections
from collections.abc import Sequence

import jax
import numpy as np
from jax import NamedSharding, P
from jax.sharding import Mesh

from cai_jax.host_memory import GIB

_REGIONS = 3  # they overshoot by at most a quarter

_reserved: dict[jax.Device, int] = collections.defaultdict(int)


def reserved_bytes(device: jax.Device) -> int:
    return _reserved[device]


def regions_for(size: int) -> list[int]:
    """A few ascending powers of two, whose sum is at least `size`."""
    unit = max(2 ** (size.bit_length() - _REGIONS), GIB)
    units = -(-size // unit)
    return [unit << bit for bit in range(units.bit_length()) if units >> bit & 1]


def reserve(devices: Sequence[jax.Device], size: int) -> None:
    """An array just over half a region's size fits no smaller one, and so makes XLA pin it."""
    if size < 2 * GIB:
        return
    for device in devices:
        if device.platform != "gpu" or _reserved[device]:
            continue
        pinned = NamedSharding(Mesh(np.array([device]), ("pool",)), P(), memory_kind="pinned_host")
        for region in regions_for(size):
            jax.device_put(np.zeros(region // 8 + 1024, np.uint32), pinned).block_until_ready()
            _reserved[device] += region
