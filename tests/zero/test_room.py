"""Too little room in any tier is reported by name, and before anything is lost."""

import gc
import os
import resource
import shutil
import signal
import subprocess
import sys

import jax
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cai_jax as cai
from cai_jax import host_memory
from cai_jax.checkpoint import restore_model
from cai_jax.host_memory import CAP_VARIABLE, GIB
from cai_jax.zero.pinned_pool import regions_for
from tests.parity import SGD, assert_close, mesh_of
from tests.toy_models import Mlp, squared_error, vector_batches

[BATCH] = vector_batches(1)


def create(model_fn=Mlp, optimizer=SGD, **options):
    return cai.create_state(model_fn, optimizer, mesh_of(data=1), cai.Strategy(**options))


def step_of(state):
    return cai.make_train_step(state.mesh, state.strategy, squared_error)


def huge():
    return Mlp(2**20, 2**20)


def test_too_little_gpu_memory_for_the_state():
    with pytest.raises(cai.UsageError, match=r'8,192 GiB of GPU memory.* 80 GiB.*offload="auto"'):
        create(huge, memory_budget_gib=80)


def test_too_little_gpu_memory_for_the_step_leaves_the_state():
    state = create(offload="optimizer", memory_budget_gib=1e-6)
    with pytest.raises(cai.UsageError, match=r'The step needs .* GPU memory.*offload="all"'):
        step_of(state)(state, BATCH)
    assert_close(state.to_leaves(), create().to_leaves())


def test_too_little_host_memory():
    with pytest.raises(cai.UsageError, match=r"GiB of host memory for each of 1 .* offload_dir"):
        create(huge, offload="optimizer")


def test_too_little_host_memory_for_the_step_leaves_the_state(monkeypatch):
    state = create(offload="all", memory_budget_gib=1)
    monkeypatch.setattr(host_memory, "pinnable_bytes", lambda: 1000)
    with pytest.raises(cai.UsageError, match=r'GiB of host memory .* remat="full"'):
        step_of(state)(state, BATCH)
    assert_close(state.to_leaves(), create().to_leaves())


def test_restoring_only_the_model_needs_no_room_for_the_optimizer(tmp_path):
    cai.save(tmp_path, state := create())
    weights = sum(leaf.nbytes for leaf in jax.tree.leaves(state.model))
    strategy = cai.Strategy(memory_budget_gib=weights / GIB)
    like = cai.abstract_state(Mlp, SGD, state.mesh, strategy)
    assert_close(restore_model(tmp_path, like), state.model, tolerance=0)
    with pytest.raises(cai.UsageError, match="The state needs"):
        cai.restore(tmp_path, like)


def test_too_little_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _, real=shutil.disk_usage: real("/")._replace(free=9)
    )
    with pytest.raises(cai.UsageError, match=f"of disk in {tmp_path}, and .* is free"):
        create(offload="optimizer", offload_dir=tmp_path)


def test_a_disk_that_fills_up_is_a_clear_error_and_the_checkpoint_stays(tmp_path):
    state = create(offload="optimizer", offload_dir=tmp_path / "scratch")
    state, _ = (step := step_of(state))(state, BATCH)
    cai.save(tmp_path / "run", state)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8, limits[1]))
    try:
        with pytest.raises(cai.CaiError, match=r"The disk tier in .* failed.*resume from the last"):
            step(state, BATCH)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    with pytest.raises(cai.UsageError, match="took over this state's memory"):
        step(state, BATCH)
    assert cai.restore(tmp_path / "run", like=state.abstract()).step == 1


def test_only_the_scratch_of_runs_that_have_ended_is_removed(tmp_path):
    alive = create(offload="optimizer", offload_dir=tmp_path)
    for name in ("cai-offload-killed", "users-own"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "lock").touch()
    create(offload="optimizer", offload_dir=tmp_path)
    assert not (tmp_path / "cai-offload-killed").exists() and (tmp_path / "users-own").exists()
    assert_close(alive.opt_state, create().opt_state)


def test_a_forked_child_leaves_its_parents_scratch_alone(tmp_path, monkeypatch):
    state = create(offload="optimizer", offload_dir=tmp_path)
    files = set(tmp_path.rglob("*"))
    monkeypatch.setattr(os, "getpid", lambda: 0)  # forking JAX's threads could hang
    del state
    gc.collect()
    assert files and set(tmp_path.rglob("*")) == files


@pytest.mark.parametrize("wrap", [optax.MultiSteps, optax.apply_if_finite])
def test_an_optimizer_that_spans_all_weights_is_refused(wrap):
    with pytest.raises(cai.UsageError, match=r"spans several, as optax\.MultiSteps"):
        state = create(optimizer=wrap(SGD, 2), offload="optimizer")
        step_of(state)(state, BATCH)


@given(st.integers(2 * GIB, 2000 * GIB))
def test_the_pool_is_pinned_in_ascending_powers_of_two_with_little_waste(size):
    regions = regions_for(size)
    assert regions == sorted(set(regions)) and all(region.bit_count() == 1 for region in regions)
    assert size <= sum(regions) <= max(1.25 * size, size + GIB)


@pytest.mark.parametrize(
    ("before", "cap"),
    [("", host_memory.pinnable_bytes() // GIB), ("import jax; jax.devices();", 64)],
)
def test_importing_raises_xlas_cap_while_xla_has_yet_to_read_it(before, cap):
    code = f"{before} import cai_jax; print(cai_jax.host_memory.pool_cap_bytes())".strip()
    environment = {name: value for name, value in os.environ.items() if name != CAP_VARIABLE}
    output = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert int(output.stdout) == cap * GIB
