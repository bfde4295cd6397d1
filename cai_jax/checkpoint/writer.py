"""Writing checkpoints: in the background, atomically, and by one writer to a folder."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import jax
import orbax.checkpoint as ocp

from cai_jax.checkpoint.arrays import as_saved, without_empty
from cai_jax.checkpoint.folders import (
    MANIFEST,
    STEP_PREFIX,
    Folder,
    list_checkpoints,
    local_folder,
)
from cai_jax.checkpoint.manifest import Manifest
from cai_jax.checkpoint.portions import resting_tree_handler
from cai_jax.errors import CaiError, UsageError
from cai_jax.state import TrainState
from cai_jax.zero.resting import Resting

_UNFINISHED = f"{STEP_PREFIX}_*.orbax-checkpoint-tmp*"


def save(folder: Folder, state: TrainState) -> Path:
    """Writes `folder/step_N`, where N is `state.step`, and returns it once it is on the disk."""
    _check_has_values(state)
    with Writer(folder) as writer:
        return writer.save(state, int(state.step))


class Writer:
    """Owns a run's folder until it is closed, and keeps the newest `keep` checkpoints in it."""

    def __init__(self, folder: Folder, keep: int | None = None) -> None:
        if keep is not None and keep < 1:
            raise UsageError(f"keep={keep} would keep no checkpoint; use at least 1, or None.")
        self.folder = local_folder(folder)
        self._is_writing = False
        with contextlib.ExitStack() as resources:
            self.folder.mkdir(parents=True, exist_ok=True)
            if jax.process_index() == 0:
                resources.enter_context(_locked(self.folder))
                for unfinished in self.folder.glob(_UNFINISHED):
                    shutil.rmtree(unfinished)
            options = ocp.CheckpointManagerOptions(
                step_prefix=STEP_PREFIX,
                max_to_keep=keep,
                save_root_metadata=False,
                # Orbax renames and prunes after this callback, so only once the files are durable.
                async_options=ocp.AsyncOptions(post_finalization_callback=self._sync_unfinished),
            )
            handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
            handlers.add(None, ocp.args.JsonSave, ocp.JsonCheckpointHandler())
            handlers.add(None, ocp.args.StandardSave, ocp.StandardCheckpointHandler())
            handlers.add(None, ocp.args.PyTreeSave, resting_tree_handler())
            self._manager = ocp.CheckpointManager(
                self.folder, options=options, handler_registry=handlers
            )
            resources.callback(self._manager.close)
            self._resources = resources.pop_all()

    def save(self, state: TrainState, step: int, metadata: Mapping[str, Any] | None = None) -> Path:
        """Returns once the arrays are on the host, or written if they are offloaded."""
        _check_has_values(state)
        self.wait()
        if (newest := max(list_checkpoints(self.folder), default=-1)) >= step:
            raise UsageError(
                f"{self.folder} already holds step {newest}, so step {step} would overwrite it or "
                "never be the newest; save to another folder."
            )
        state = state.current()
        layout = state.layout
        resting = layout.by_group(layout.map(Resting, state.arrays))
        manifest = Manifest.describe(resting, state.strategy.precision, metadata or {})
        items: dict[str, Any] = {
            group: ocp.args.PyTreeSave(leaves)
            if layout.is_offloaded
            else ocp.args.StandardSave({path: as_saved(x) for path, x in leaves.items()})
            for group, leaves in without_empty(resting).items()
        }
        items[MANIFEST] = ocp.args.JsonSave(manifest.to_json())
        with self._explained_errors():
            self._manager.save(step, args=ocp.args.Composite(**items), force=True)
        self._is_writing = True
        return self.folder / f"{STEP_PREFIX}_{step}"

    def check(self) -> None:
        """Raises if a background write has failed. Does not wait for one that is under way."""
        if self._is_writing and not self._manager.is_saving_in_progress():
            self.wait()

    def wait(self) -> None:
        if self._is_writing:
            self._is_writing = False
            with self._explained_errors():
                self._manager.wait_until_finished()
                _sync(self.folder)  # the rename

    def close(self) -> None:
        with self._resources:
            self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _sync_unfinished(self) -> None:
        for checkpoint in self.folder.glob(_UNFINISHED):
            for path in (*checkpoint.rglob("*"), checkpoint):
                _sync(path)

    @contextlib.contextmanager
    def _explained_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            reason = str(error).partition(" [")[0]  # what follows is its source locations
            raise CaiError(
                f"A checkpoint could not be written to {self.folder} ({reason}). Earlier ones are "
                "untouched; check the disk's free space and permissions."
            ) from error


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The lock ends with its process, so a killed run leaves none behind."""
    with (folder / ".lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"Another run is saving to {folder}; choose another folder.") from None
        yield


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _check_has_values(state: Any) -> None:
    if not isinstance(state, TrainState):
        raise UsageError(f"Save the state from cai.create_state, not a {type(state).__name__}.")
    if any(isinstance(x, jax.ShapeDtypeStruct) or x.is_deleted() for x in jax.tree.leaves(state)):
        raise UsageError(
            "This state has no values: it is abstract, or a step has taken over its memory. Save "
            "the state that the last step returned."
        )
