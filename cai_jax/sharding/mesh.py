"""The device mesh."""

import functools
import math
from collections.abc import Iterable, Sequence

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from cai_jax.errors import UsageError
from cai_jax.strategy import Strategy

PIPELINE, DATA, EXPERT, SEQUENCE, TENSOR = "pipeline", "data", "expert", "sequence", "tensor"
# The more an axis communicates, the later it comes, so that it spans neighbouring devices.
AXES = (PIPELINE, DATA, EXPERT, SEQUENCE, TENSOR)
# Within a step, the other tensor modes fold that axis into a grid, whose columns keep its name.
DEPTH, ROW = "tensor_depth", "tensor_row"
_GRID_AXES = (*AXES[:-1], DEPTH, ROW, TENSOR)

DATA_AXES = (DATA, EXPERT)  # each of their devices brings its own rows
BATCH_AXES = (*DATA_AXES, DEPTH, ROW)
REPLICA_AXES = (*DATA_AXES, SEQUENCE)  # they share the dense weights, which ZeRO splits over them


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
    if mesh.axis_names == _GRID_AXES:
        return _auto_mesh(mesh.devices.reshape(*mesh.devices.shape[: len(AXES) - 1], -1))
    for axis in mesh.shape:
        if axis not in AXES:
            raise UsageError(f"The mesh has an axis {axis!r}; name it one of {', '.join(AXES)}.")
    ordered = mesh.devices.transpose([mesh.axis_names.index(a) for a in AXES if a in mesh.shape])
    return _auto_mesh(ordered.reshape([mesh.shape.get(axis, 1) for axis in AXES]))


def step_mesh(mesh: Mesh, strategy: Strategy) -> Mesh:
    """The standard mesh, with its tensor axis as the strategy's grid."""
    mesh, mode, depth = standard_mesh(mesh), strategy.tensor_mode, strategy.tensor_depth
    if mode == "1d":
        return mesh
    size = mesh.shape[TENSOR]
    grids = ((side if mode == "3d" else depth, side, side) for side in range(1, size + 5))
    by_size = {math.prod(grid): grid for grid in grids}
    if size not in by_size:
        form = {"2d": "q x q", "2.5d": f"q x q x tensor_depth={depth}", "3d": "q x q x q"}[mode]
        sizes = [str(each) for each in by_size if each > 1]
        depths = [size // side**2 for side in range(2, size) if size % side**2 == 0]
        other = f"tensor_depth={depths[-1]}" if depths and mode == "2.5d" else 'tensor_mode="1d"'
        raise UsageError(
            f'tensor_mode="{mode}" needs {form} devices, and tensor={size} is not that; use '
            f"{', '.join(sizes[:3])} or another such size, or {other}."
        )
    return _auto_mesh(mesh.devices.reshape(*mesh.devices.shape[:-1], *by_size[size]), _GRID_AXES)


def extent(mesh: Mesh, axes: Iterable[str]) -> int:
    """Into how many parts these axes cut together."""
    return math.prod(mesh.shape.get(axis, 1) for axis in axes)


def splitting(mesh: Mesh, axes: Iterable[str]) -> tuple[str, ...]:
    """Those of `axes` that have several devices."""
    return tuple(axis for axis in axes if mesh.shape.get(axis, 1) > 1)


def _auto_mesh(devices: np.ndarray, axes: tuple[str, ...] = AXES) -> Mesh:
    return Mesh(devices, axes, axis_types=(AxisType.Auto,) * len(axes))
