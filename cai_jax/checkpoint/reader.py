"""Reading a checkpoint into any layout."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp

from cai_jax.checkpoint.arrays import Groups, checksum, is_key, without_empty, without_keys
from cai_jax.checkpoint.folders import Folder, find_checkpoint
from cai_jax.checkpoint.manifest import Manifest, damaged, read_manifest
from cai_jax.checkpoint.portions import portions
from cai_jax.errors import UsageError
from cai_jax.layout import named_leaves
from cai_jax.state import TrainState
from cai_jax.zero.resting import Resting
from cai_jax.zero.tiers import claim_room

_OWNERS = {"model": "model", "opt_state": "optimizer", "counters": "kind of training state"}
_MOST_NAMES = 5


def restore(folder: Folder, like: TrainState, step: int | None = None) -> TrainState:
    """The saved state, on the mesh and with the strategy of `like`.

    Args:
        folder: A run's folder, or the folder of one step in it.
        like: A state of the same model and optimizer. An abstract one saves its memory.
        step: Which of a run's checkpoints; by default the newest.
    """
    checkpoint = find_checkpoint(folder, step)
    manifest = read_manifest(checkpoint)
    wanted = _wanted(like, _OWNERS)
    if manifest.precision == like.strategy.precision:
        return like.abstract().from_leaves(_read(checkpoint, manifest, wanted, like))
    # Scales belong to their precision, so only the step carries over.
    whole = wanted["counters"]["step"].sharding
    wanted["counters"] = {
        path: jax.ShapeDtypeStruct(tuple(saved["shape"]), jnp.dtype(saved["dtype"]), sharding=whole)
        for path, saved in manifest.arrays["counters"].items()
    }
    leaves = _read(checkpoint, manifest, wanted, like)
    counters = like.layout.initial_counters()._replace(step=leaves["counters"]["step"])
    leaves["counters"] = named_leaves(counters)
    return like.abstract().from_leaves(leaves)


def restore_model(folder: Folder, like: TrainState, step: int | None = None) -> Any:
    """The saved model alone. The optimizer's state is neither read nor compared."""
    checkpoint = find_checkpoint(folder, step)
    leaves = _read(checkpoint, read_manifest(checkpoint), _wanted(like, ["model"]), like)
    return like.abstract().from_leaves(leaves).model


def _wanted(like: TrainState, groups: Collection[str]) -> Groups:
    if not isinstance(like, TrainState):
        raise UsageError(
            f"`like` must come from cai.abstract_state or cai.create_state, not be a "
            f"{type(like).__name__}."
        )
    return {k: v for k, v in like.abstract().to_leaves().items() if k in groups}


def _read(checkpoint: Path, manifest: Manifest, wanted: Groups, like: TrainState) -> Groups:
    layout = like.layout
    targets = {
        group: _targets(checkpoint, group, manifest.arrays[group], without_keys(leaves))
        for group, leaves in wanted.items()
    }
    families = layout.families
    if "opt_state" not in wanted:
        families = [family._replace(optimizer=()) for family in families]
    claim_room(families, layout.strategy)
    placements = layout.by_group(layout.placements)

    def revive(group: str, path: str, array: jax.Array) -> Any:
        if checksum(array) != manifest.arrays[group][path]["checksum"]:
            raise damaged(checkpoint, f"{group}.{path} fails its checksum")
        if is_key(leaf := wanted[group][path]):
            return jax.random.wrap_key_data(array, dtype=leaf.dtype)
        if (placement := placements[group].get(path)) and placement.tier != "device":
            return Resting(placement, placement.store(array))
        return array

    leaves = {
        group: {path: jnp.zeros(x.shape, x.dtype) for path, x in shapes.items() if not x.size}
        for group, shapes in wanted.items()
    }
    for group, shapes in without_empty(targets).items():
        paths, is_resting = list(shapes), layout.is_offloaded and group != "counters"
        whole = [list(range(len(paths)))]
        for portion in portions([placements[group][p] for p in paths]) if is_resting else whole:
            arrays = _load(checkpoint, group, {paths[i]: shapes[paths[i]] for i in portion})
            leaves[group] |= {path: revive(group, path, arrays.pop(path)) for path in list(arrays)}
    return leaves


def _targets(
    checkpoint: Path, group: str, saved: dict[str, Any], wanted: dict[str, Any]
) -> dict[str, jax.ShapeDtypeStruct]:
    """Each array in its saved type and its new sharding, once the two sides are known to match."""
    differences = [f"{path} is not in the checkpoint" for path in wanted if path not in saved]
    differences += [f"{path} is only in the checkpoint" for path in saved if path not in wanted]
    for path in (path for path in wanted if path in saved):
        shape, dtype, leaf = tuple(saved[path]["shape"]), saved[path]["dtype"], wanted[path]
        are_floats = all(jnp.issubdtype(jnp.dtype(t), jnp.floating) for t in (dtype, leaf.dtype))
        if shape != leaf.shape or not (are_floats or dtype == leaf.dtype.name):
            differences.append(
                f"{path} is {dtype}{list(shape)} there and {leaf.dtype}{list(leaf.shape)} here"
            )
    if differences:
        more = len(differences) - _MOST_NAMES
        listed = "; ".join(differences[:_MOST_NAMES]) + (f"; and {more} more" if more > 0 else "")
        raise UsageError(f"{checkpoint} was saved from another {_OWNERS[group]}: {listed}.")
    return {
        path: jax.ShapeDtypeStruct(x.shape, jnp.dtype(saved[path]["dtype"]), sharding=x.sharding)
        for path, x in wanted.items()
    }


def _load(checkpoint: Path, group: str, targets: dict[str, Any]) -> dict[str, jax.Array]:
    try:
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
            how = ocp.checkpoint_utils.construct_restore_args(targets)
            args = ocp.args.PyTreeRestore(targets, how, partial_restore=True)
            return checkpointer.restore(checkpoint / group, args=args)
    except (PermissionError, MemoryError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # Orbax and TensorStore raise every kind, plain Exception included
        raise damaged(checkpoint, f"its {group} arrays cannot be read") from error
