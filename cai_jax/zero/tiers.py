"""Which arrays rest on the devices, on the host or on disk, and whether each tier has the room."""

import dataclasses
import math
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import psutil
from jax.sharding import Mesh

from cai_jax import hardware, host_memory
from cai_jax.errors import UsageError
from cai_jax.host_memory import GIB
from cai_jax.strategy import Strategy
from cai_jax.zero import disk, pinned_pool
from cai_jax.zero.placement import Placement

# The rest of a device's memory is for queued batches, and for gaps between the state's arrays.
_USABLE_SHARE = 0.97
# A weight this much smaller than the largest costs more to move than its memory is worth.
_NEGLIGIBLE_SHARE = 2**-10
_GUESSED_ACTIVATION_SHARE = 0.2


class Family(NamedTuple):
    """A weight, and the optimizer state that belongs to it."""

    weight: Placement
    optimizer: tuple[Placement, ...] = ()
    is_trained: bool = True

    @property
    def members(self) -> tuple[Placement, ...]:
        return self.weight, *self.optimizer

    @property
    def bytes(self) -> int:
        return sum(member.bytes for member in self.members)


def device_budget(mesh: Mesh, strategy: Strategy) -> int | None:
    """The bytes that a step may take on each device; None where there is no limit."""
    limit = hardware.memory_limit(_local_devices(mesh)[0])
    usable = limit and int(limit * _USABLE_SHARE)
    asked = strategy.memory_budget_gib and math.ceil(strategy.memory_budget_gib * GIB)
    return min((int(size) for size in (usable, asked) if size), default=None)


def _largest_bytes(families: Iterable[Family]) -> int:
    return max(each.bytes for each in families if each.is_trained)


def assign_tiers(
    families: Sequence[Family], strategy: Strategy, streams_weights: bool, to_free: float
) -> list[Family]:
    """Moves masters and optimizer state off the device, the largest first, until `to_free` is.

    Args:
        streams_weights: Whether compute copies, gradients and frozen weights go to the host too.
    """
    sizes = [math.prod(family.weight.shape) for family in families]
    order = sorted(range(len(families)), key=lambda index: -sizes[index])
    assigned = [_on_device(family) for family in families]
    for index in order:
        weight, optimizer, is_trained = family = assigned[index]
        if sizes[index] <= max(1, _NEGLIGIBLE_SHARE * max(sizes)):
            break
        if streams_weights:
            weight = dataclasses.replace(weight, copy_tier="host")
        if to_free > 0 if is_trained else streams_weights:
            to_free -= family.bytes * is_trained
            optimizer = tuple(placement.moved("host") for placement in optimizer)
            is_halved = is_trained and strategy.precision in ("bf16", "fp8")
            weight = dataclasses.replace(weight, tier="host", is_halved=is_halved)
        assigned[index] = Family(weight, optimizer, is_trained)
    if strategy.offload_dir is None:
        return assigned

    movable = _bytes(assigned, "host") - _bytes((Family(f.weight) for f in assigned), "host")
    overflow = host_bytes(assigned, strategy) - _host_capacity(families[0].weight.mesh)
    by_default = overflow if strategy.offload == "auto" else movable
    to_disk = by_default if strategy.disk_share is None else strategy.disk_share * movable
    for index in order:
        moved = list(assigned[index].optimizer)
        for number, placement in enumerate(moved):
            if to_disk > 0 and placement.tier == "host":
                to_disk -= placement.bytes
                moved[number] = placement.moved("disk", strategy.offload_dir)
        assigned[index] = assigned[index]._replace(optimizer=tuple(moved))
    return assigned


def guess_tiers(families: Sequence[Family], strategy: Strategy, budget: int) -> tuple[bool, float]:
    """Arguments for `assign_tiers`, before any batch has shown how large the activations are.

    A state that may fit stays on the devices, since pinned memory is never given back. Any other
    leaves ample room, so that the first step moves arrays to the devices and needs no more of it.
    """
    families = list(map(_on_device, families))
    state, working = _bytes(families, "device"), working_bytes(families, strategy, "device")
    if state + working <= budget:
        return False, 0
    room = budget * (1 - _GUESSED_ACTIVATION_SHARE)
    frozen = sum(family.bytes for family in families if not family.is_trained)
    streams_weights = frozen + working > budget * (1 - _GUESSED_ACTIVATION_SHARE / 2)
    return streams_weights, state - room + (-frozen if streams_weights else working)


def resident_bytes(families: Iterable[Family]) -> int:
    """The master weights and optimizer state on each device."""
    return _bytes((family for family in families if family.is_trained), "device")


def working_bytes(families: Iterable[Family], strategy: Strategy, tier: str) -> int:
    """The trained weights' compute copies and gradients, as they are split at rest."""
    width = 4 if strategy.precision == "fp32" else 2
    width += width if (strategy.microbatches or 1) == 1 else 4
    weights = (each.weight for each in families if each.is_trained)
    return sum(weight.bytes // 4 * width for weight in weights if weight.copy_tier == tier)


def host_bytes(families: Sequence[Family], strategy: Strategy) -> int:
    """For each device, with room for the arrays in flight and the gaps in XLA's pool."""
    held = _bytes(families, "host") + working_bytes(families, strategy, "host")
    return held and held + 2 * _largest_bytes(families)


def claim_room(
    families: Sequence[Family], strategy: Strategy, since: Sequence[Family] = ()
) -> None:
    """Refuses a state that some tier cannot hold, and otherwise pins the host's part of it.

    Args:
        since: The same arrays as they lie now, if they exist.
    """
    mesh = families[0].weight.mesh
    devices = _local_devices(mesh)
    needed, budget = _bytes(families, "device"), device_budget(mesh, strategy)
    if budget and needed > budget:
        raise too_large_for_device("state", needed, budget, strategy)

    needed, capacity = host_bytes(families, strategy), _host_capacity(mesh)
    ours = max(pinned_pool.reserved_bytes(devices[0]), _bytes(since, "host"))
    capacity = min(capacity, psutil.virtual_memory().available // len(devices) + ours)
    if needed > capacity:
        raise _too_large_for_host(needed, capacity, mesh, "Add offload_dir, or raise disk_share")
    if strategy.offload_dir and (on_disk := _bytes(families, "disk") - _bytes(since, "disk")) > 0:
        _check_disk(strategy.offload_dir, (on_disk + 2 * _largest_bytes(families)) * len(devices))
    pinned_pool.reserve(devices, needed)


def check_step_fits_host(needed: int, mesh: Mesh) -> None:
    """Only a compiled step shows how much its activations add to the state."""
    if needed > (capacity := _host_capacity(mesh)):
        raise _too_large_for_host(needed, capacity, mesh, 'Try more microbatches, or remat="full"')


def too_large_for_device(what: str, needed: int, budget: int, strategy: Strategy) -> UsageError:
    fixes = {"none": 'offload="auto"', "optimizer": 'offload="all"'}
    return UsageError(
        f"The {what} needs {_gib(needed)} of GPU memory on each device, and {_gib(budget)} may be "
        f"used. Try {fixes.get(strategy.offload, 'more microbatches')}, more devices, or a higher "
        f"{'memory_budget_gib' if strategy.memory_budget_gib else 'XLA_CLIENT_MEM_FRACTION'}."
    )


def _too_large_for_host(needed: int, capacity: int, mesh: Mesh, fix: str) -> UsageError:
    if capacity == host_memory.pool_cap_bytes() < host_memory.pinnable_bytes() - GIB:
        fix = f"Import cai_jax before using JAX's devices, or raise {host_memory.CAP_VARIABLE}"
    return UsageError(
        f"Offloading needs {_gib(needed)} of host memory for each of {len(_local_devices(mesh))} "
        f"device(s), and {_gib(capacity)} can be pinned. {fix}."
    )


def _check_disk(folder: str, needed: int) -> None:
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"offload_dir must be a folder: {folder}: {error.strerror}.") from None
    disk.remove_abandoned(folder)
    if needed > (free := shutil.disk_usage(folder).free):
        raise UsageError(
            f"Offloading needs {_gib(needed)} of disk in {folder}, and {_gib(free)} is free. "
            "Choose another offload_dir, or lower disk_share."
        )


def _host_capacity(mesh: Mesh) -> int:
    devices = _local_devices(mesh)
    share = host_memory.pinnable_bytes() // len(devices)
    return min(share, host_memory.pool_cap_bytes()) if devices[0].platform == "gpu" else share


def _on_device(family: Family) -> Family:
    optimizer = tuple(placement.on_device for placement in family.optimizer)
    return Family(family.weight.on_device, optimizer, family.is_trained)


def _bytes(families: Iterable[Family], tier: str) -> int:
    return sum(p.resting_bytes for family in families for p in family.members if p.tier == tier)


def _local_devices(mesh: Mesh) -> list[jax.Device]:
    return [device for device in mesh.devices.flat if device.process_index == jax.process_index()]


def _gib(size: int) -> str:
    return f"{size / GIB:.3g} GiB" if size < 999 * GIB else f"{size / GIB:,.0f} GiB"
