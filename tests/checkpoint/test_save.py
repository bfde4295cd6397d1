import errno
import signal
import subprocess
import sys
import threading
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import cai_jax as cai
from cai_jax.checkpoint import Writer, list_checkpoints
from cai_jax.checkpoint.arrays import checksum
from tests.checkpoint.states import Net, assert_identical, state_of, trained, values_of
from tests.parity import mesh_of

KILLED_BEFORE_ITS_SECOND_SAVE_ENDS = """
import os, signal, sys
import orbax.checkpoint as ocp
from cai_jax.checkpoint import Writer
from tests.checkpoint.states import state_of
from tests.parity import mesh_of

state, writer = state_of(), Writer(sys.argv[1], keep=1)
writer.save(state.replace(step=1), 1)
writer.wait()
ocp.StandardCheckpointHandler.finalize = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
writer.save(state.replace(step=2), 2)
writer.wait()
"""


@pytest.mark.parametrize("step", [3, 2])
def test_a_step_that_is_not_the_newest_is_refused(tmp_path, step):
    state = state_of()
    assert cai.save(tmp_path, state.replace(step=3)) == tmp_path / "step_3"
    with pytest.raises(cai.UsageError, match="already holds step 3"):
        cai.save(tmp_path, state.replace(step=step))


def test_a_state_without_values_is_refused(tmp_path):
    donated = state_of()
    trained(donated, 1)
    for state in (donated, state_of(abstract=True)):
        with pytest.raises(cai.UsageError, match="has no values"):
            cai.save(tmp_path, state)


def test_a_folder_has_one_writer_at_a_time(tmp_path):
    with Writer(tmp_path), pytest.raises(cai.UsageError, match="Another run is saving"):
        Writer(tmp_path)
    assert cai.save(tmp_path, state_of()).is_dir()


def test_a_kill_in_mid_save_leaves_the_one_kept_checkpoint(tmp_path):
    command = [sys.executable, "-c", KILLED_BEFORE_ITS_SECOND_SAVE_ENDS, tmp_path]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == -signal.SIGKILL
    state = cai.restore(tmp_path, like=state_of(abstract=True))
    assert int(state.step) == 1
    with Writer(tmp_path, keep=1) as writer:
        writer.save(state, 2)
    assert [path.name for path in tmp_path.glob("step*")] == ["step_2"]


def test_a_failed_write_is_raised_and_prunes_nothing(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    state = state_of()
    cai.save(tmp_path, state)
    monkeypatch.setattr(ocp.StandardCheckpointHandler, "finalize", full_disk)
    with pytest.raises(cai.CaiError, match="No space left"), Writer(tmp_path, keep=1) as writer:
        writer.save(state, 1)
    assert list(list_checkpoints(tmp_path)) == [0]


@pytest.mark.parametrize("axes", [{"data": 1}, {"data": 2}])
def test_donating_steps_during_a_write_do_not_change_it(tmp_path, monkeypatch, axes):
    from orbax.checkpoint._src.serialization import jax_array_handlers

    write, stepped = jax_array_handlers._async_serialize_replica_slices, threading.Event()
    held_back = []

    async def write_after_the_steps(*args, **kwargs):
        held_back.append(stepped.wait(60))
        await write(*args, **kwargs)

    monkeypatch.setattr(
        jax_array_handlers, "_async_serialize_replica_slices", write_after_the_steps
    )
    state = trained(state_of(lambda: Net(width=4096), optax.sgd(0.1, 0.9), axes), 1)
    expected = values_of(state)
    with Writer(tmp_path) as writer:
        writer.save(state, 1)
        state = jax.block_until_ready(trained(state, 3))
        stepped.set()
    assert held_back
    assert all(held_back)
    assert_identical(cai.restore(tmp_path, like=state), expected)


def test_hundreds_of_sharded_arrays_do_not_deadlock_simulated_devices():
    sharding = jax.NamedSharding(mesh_of(data=2), jax.P("data"))
    array = jax.device_put(np.ones((1536, 576), np.float32), sharding)
    assert {checksum(array) for _ in range(500)} == {checksum(np.asarray(array))}
