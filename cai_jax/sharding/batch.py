"""Batches: checking them, splitting them over the data axis, and cutting microbatches."""

from typing import Any

import jax
import numpy as np
from jax import NamedSharding, P
from jax.sharding import Mesh
from jaxtyping import PyTree

from cai_jax.errors import UsageError
from cai_jax.sharding.mesh import (
    BATCH_AXES,
    DATA,
    DATA_AXES,
    DEPTH,
    EXPERT,
    ROW,
    extent,
    splitting,
    standard_mesh,
)


def shard_batch(local: PyTree, mesh: Mesh) -> PyTree:
    """Builds the whole batch from this host's rows. On one host it starts the copy to devices."""
    mesh = standard_mesh(mesh)
    if jax.process_count() == 1:
        return jax.device_put(local, _shardings(abstract_batch(local, mesh)))
    return jax.tree.map(
        lambda leaf: jax.make_array_from_process_local_data(_sharding(leaf, mesh), leaf), local
    )


def place_batch(batch: PyTree, abstract: PyTree) -> PyTree:
    return jax.device_put(batch, _shardings(abstract))


def count_rows(batch: PyTree) -> int:
    """The length of the first axis, which all of a batch's arrays share. Scalars have none."""
    rows = {}
    for path, leaf in jax.tree.leaves_with_path(batch):
        name = f"batch{jax.tree_util.keystr(path)}"
        if not _is_numeric(leaf):
            kind = getattr(leaf, "dtype", type(leaf).__name__)
            raise UsageError(f"{name} holds {kind}, but a batch may hold only arrays of numbers.")
        if np.ndim(leaf):
            rows[np.shape(leaf)[0]] = name
    if len(rows) > 1:
        found = ", ".join(f"{name} has {count}" for count, name in rows.items())
        raise UsageError(f"A batch's arrays need the same number of rows, axis 0, but {found}.")
    if not any(rows):
        raise UsageError("The batch has no rows; pass NumPy or JAX arrays, batch axis first.")
    return next(iter(rows))


def abstract_batch(batch: PyTree, mesh: Mesh, microbatches: int = 1) -> PyTree:
    """The batch's shapes, types and shardings, once it is known to divide evenly."""
    rows, parts = count_rows(batch), extent(mesh, BATCH_AXES) * microbatches
    if rows % parts:
        others = {f"{EXPERT}=": (EXPERT,), "the tensor grid's ": (DEPTH, ROW)}
        named = [f" x {k}{extent(mesh, v)}" for k, v in others.items() if splitting(mesh, v)]
        raise UsageError(
            f"A batch of {rows} rows does not divide over data={mesh.shape[DATA]}{''.join(named)} "
            f"x microbatches={microbatches}; use a multiple of {parts}, padding with zero weights."
        )
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(
            np.shape(leaf), jax.dtypes.result_type(leaf), sharding=_sharding(leaf, mesh)
        ),
        batch,
    )


def cut_microbatches(batch: PyTree, mesh: Mesh, count: int) -> PyTree:
    """Adds a leading axis of consecutive slices, so that their rows do not depend on the mesh."""

    def cut(leaf: jax.Array) -> jax.Array:
        if not leaf.ndim:
            return jax.lax.broadcast(leaf, (count,))
        slices = leaf.reshape(count, len(leaf) // count, *leaf.shape[1:])
        rows = NamedSharding(mesh, P(None, splitting(mesh, DATA_AXES)))
        return jax.lax.with_sharding_constraint(slices, rows)

    return jax.tree.map(cut, batch)


def _is_numeric(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMmT"
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | int | float)


def _sharding(leaf: Any, mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, P((DATA, *splitting(mesh, [EXPERT]))) if np.ndim(leaf) else P())


def _shardings(abstract: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.sharding, abstract)
