"""The device mesh."""

import functools
import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from cai_jax.errors import UsageError

PIPELINE, DATA, TENSOR = "pipeline", "data", "tensor"
# The more an axis communicates, the later it comes, so that it spans neighbouring devices.
AXES = (PIPELINE, DATA, "expert", "sequence", TENSOR)


def make_mesh(
    *,
    data: int | None = None,
    tensor: int = 1,
    pipeline: int = 1,
    sequence: int = 1,
    expert: int = 1,
    devices: Sequence[jax.Device] | None = None,
) -> Mesh:
    """Arranges `devices`, all of them by default. `data` takes those that the other axes leave.

    Example:
        >>> make_mesh(tensor=2).shape["data"] == jax.device_count() // 2
        True
    """
    devices = jax.devices() if devices is None else devices
    if not isinstance(devices, Sequence | np.ndarray) or not len(devices):
        raise UsageError(f"devices={devices!r} must be a list, such as jax.devices()[:2].")
    sizes = dict(
        zip(AXES, (pipeline, 1 if data is None else data, expert, sequence, tensor), strict=True)
    )
    for axis, size in sizes.items():
        if not isinstance(size, int | np.integer) or isinstance(size, bool) or size < 1:
            raise UsageError(f"The mesh axis {axis}={size!r} must be a whole number of at least 1.")
    count, asked = np.size(devices), math.prod(sizes.values())
    if count % asked or (data is not None and count != asked):
        given = " x ".join(f"{axis}={size}" for axis, size in sizes.items() if size > 1) or "data=1"
        raise UsageError(
            f"A mesh of {given} does not fit {count} device(s): the axes must multiply to {count}. "
            "Change them, leave `data` to take the rest, or choose other devices."
        )
    sizes[DATA] *= count // asked
    return _auto_mesh(np.reshape(np.array(devices), tuple(sizes.values())))


@functools.cache
def standard_mesh(mesh: Mesh) -> Mesh:
    """A user's mesh with all of our axes, in our order, and left to the compiler (Auto)."""
    if not isinstance(mesh, Mesh):
        raise UsageError(f"Expected a mesh from cai.make_mesh(), not a {type(mesh).__name__}.")
    for axis, size in mesh.shape.items():
        if axis not in AXES:
            raise UsageError(f"The mesh has an axis {axis!r}; name it one of {', '.join(AXES)}.")
        if size > 1 and axis not in (PIPELINE, DATA, TENSOR):
            raise UsageError(
                f"{axis}={size} is not implemented; give those devices to `data` or `tensor`."
            )
    ordered = mesh.devices.transpose([mesh.axis_names.index(a) for a in AXES if a in mesh.shape])
    return _auto_mesh(ordered.reshape([mesh.shape.get(axis, 1) for axis in AXES]))


def _auto_mesh(devices: np.ndarray) -> Mesh:
    return Mesh(devices, AXES, axis_types=(AxisType.Auto,) * len(AXES))
