"""Arrays that rest in scratch files, which TensorStore reads and writes."""

import concurrent.futures
import contextlib
import fcntl
import math
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import tensorstore as ts

from cai_jax.errors import CaiError

if TYPE_CHECKING:
    from cai_jax.zero.placement import Placement

_PREFIX, _LOCK = "cai-offload-", "lock"
_CHUNK_BYTES = 2**24  # TensorStore works on chunks in parallel
_THREADS = concurrent.futures.ThreadPoolExecutor(8, "cai-disk")


class _Scratch:
    """A folder that only this user can read, and that goes when its last array does."""

    def __init__(self, parent: str) -> None:
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        lock = (self.path / f"{_LOCK}.new").open("w")
        fcntl.flock(lock, fcntl.LOCK_EX)
        Path(lock.name).rename(self.path / _LOCK)  # so that no other run sees it unlocked
        weakref.finalize(self, lock.close)
        weakref.finalize(self, _remove, self.path, os.getpid())
        # Nothing here has to survive a crash, so nothing waits for the disk to confirm it.
        self.context = ts.Context({"file_io_sync": False})
        _SCRATCH_IN[parent] = self


_SCRATCH_IN = weakref.WeakValueDictionary[str, _Scratch]()
_OPENING = threading.Lock()


def _remove(folder: Path | str, owner: int) -> None:
    if os.getpid() == owner:  # a forked child ends while its parent trains on
        shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned(parent: str) -> None:
    """The folders of runs that were killed. A lock ends with its process."""
    for path in Path(parent).glob(f"{_PREFIX}*/{_LOCK}"):
        with contextlib.suppress(OSError), path.open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(path.parent)


class _File:
    """This process's shards of one array."""

    def __init__(self, placement: "Placement") -> None:
        assert placement.folder
        with _explained_errors(placement):
            with _OPENING:
                self._scratch = _SCRATCH_IN.get(placement.folder) or _Scratch(placement.folder)
            path = tempfile.mkdtemp(dir=self._scratch.path)
            weakref.finalize(self, _remove, path, os.getpid())
            rows, *rest = placement.sharding.shard_shape(placement.stored_shape)
            pieces = math.ceil(placement.bytes / _CHUNK_BYTES)
            self.store = ts.open(
                {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{path}/"}},
                create=True,
                dtype=np.dtype(placement.dtype),
                shape=placement.stored_shape,
                chunk_layout=ts.ChunkLayout(chunk_shape=[math.ceil(rows / pieces), *rest]),
                context=self._scratch.context,
            ).result()


class DiskArray:
    """A leaf of `state.opt_state` that is in a file. `np.asarray` and `jnp.asarray` read it."""

    def __init__(self, placement: "Placement", file: _File) -> None:
        self.placement, self._file = placement, file
        self.shape, self.dtype = placement.shape, np.dtype(placement.dtype)
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self._is_deleted = False

    @classmethod
    def start_writing(
        cls, placement: "Placement", array: jax.Array
    ) -> concurrent.futures.Future["DiskArray"]:
        """From an array in its stored shape."""
        pinned = jax.device_put(array, placement.host_sharding)

        def write() -> DiskArray:
            file = _File(placement)
            shards = {str(shard.index): shard for shard in pinned.addressable_shards}
            with _explained_errors(placement):
                writes = [
                    file.store[shard.index].write(
                        np.asarray(shard.data), can_reference_source_data_indefinitely=True
                    )
                    for shard in shards.values()
                ]
                for each in writes:
                    each.result()
            return cls(placement, file)

        return _THREADS.submit(write)

    def start_reading(self) -> concurrent.futures.Future[jax.Array]:
        """To the devices, in the stored shape."""
        if self._is_deleted:
            raise RuntimeError("This array is gone: a step has taken over its state.")
        placement, file = self.placement, self._file

        def read_shard(index: Any) -> np.ndarray:
            with _explained_errors(placement):
                return file.store[index].read().result()

        return _THREADS.submit(
            jax.make_array_from_callback, placement.stored_shape, placement.sharding, read_shard
        )

    def __jax_array__(self) -> jax.Array:
        return self.placement.on_device.view(self.start_reading().result())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.__jax_array__(), dtype)

    def __getitem__(self, index: Any) -> jax.Array:
        return self.__jax_array__()[index]

    def __repr__(self) -> str:
        return f"DiskArray({self.dtype}{list(self.shape)} in {self.placement.folder})"

    def is_deleted(self) -> bool:
        return self._is_deleted

    def delete(self) -> None:
        """The file goes once the reads that are under way have ended."""
        self._is_deleted = True
        vars(self).pop("_file", None)


@contextlib.contextmanager
def _explained_errors(placement: "Placement") -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
        reason = str(error).partition(" [")[0]  # what follows is its source locations
        raise CaiError(
            f"The disk tier in {placement.folder} failed ({reason}). Checkpoints are untouched; "
            "free some space or choose another offload_dir, and resume from the last one."
        ) from error
