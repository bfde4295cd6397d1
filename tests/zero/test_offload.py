"""Offloading never changes the answer, and each array rests where the strategy says."""

import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import example, given
from hypothesis import strategies as st

import cai_jax as cai
from cai_jax.host_memory import GIB
from cai_jax.zero import halves
from cai_jax.zero.disk import DiskArray
from tests.parity import SGD, assert_close, assert_parity, mesh_of
from tests.pipeline.models import Chain, Tangled
from tests.toy_models import (
    Mlp,
    Transformer,
    squared_error,
    token_batches,
    token_loss,
    vector_batches,
)

BATCHES = vector_batches()
CLIPPED = optax.chain(optax.clip_by_global_norm(0.1), SGD)


def tiers_of(tree):
    def tier(leaf):
        return "disk" if isinstance(leaf, DiskArray) else leaf.sharding.memory_kind

    return [tier(leaf) for leaf in jax.tree.leaves(tree) if leaf.size > 1]


def train(strategy, model_fn=Mlp, batches=BATCHES, optimizer=SGD, mesh=None, state=None):
    mesh = mesh or mesh_of(data=2)
    state = state or cai.create_state(model_fn, optimizer, mesh, strategy)
    step, history = cai.make_train_step(mesh, strategy, squared_error), []
    for batch in batches:
        state, metrics = step(state, batch)
        history.append(metrics)
    return state, history


def matrices(params):
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.01, eps=1e-3, mask=matrices)),
        optax.chain(optax.lamb(optax.linear_schedule(0.1, 0, 5), eps=1e-3), CLIPPED),
        optax.inject_hyperparams(optax.adafactor, "min_dim_size_to_factor")(0.1, 2),
        optax.chain(optax.add_noise(0.01, 0.5, key=0), optax.contrib.prodigy()),
    ],
    ids=["clipped-masked-adamw", "lamb-then-clipping", "adafactor", "noisy-prodigy"],
)
def test_optax_chains_are_exact(optimizer):
    mesh = mesh_of(data=1)
    state = assert_parity(Mlp, squared_error, BATCHES, mesh, optimizer, offload="optimizer")
    assert set(tiers_of((state.model, state.opt_state))) == {"pinned_host"}


def test_equal_blocks_keep_rates_that_print_alike():
    def by_depth(updates, _):
        leaves, structure = jax.tree.flatten(updates)
        return structure.unflatten(x * np.array(1 - i / 200) for i, x in enumerate(leaves))

    model_fn, optimizer = functools.partial(Chain, 2), optax.chain(optax.stateless(by_depth), SGD)
    with np.printoptions(precision=1):
        assert_parity(model_fn, squared_error, BATCHES, mesh_of(data=1), optimizer, offload="all")


class Odd(nnx.Module):
    """Scalar, empty, shared and unused weights."""

    def __init__(self):
        self.gain, self.empty = nnx.Param(jnp.float32(1.5)), nnx.Param(jnp.zeros((0, 4)))
        self.first = self.second = nnx.Linear(5, 5, use_bias=False, rngs=nnx.Rngs(0))
        self.unused = nnx.Param(jnp.ones(7))

    def __call__(self, x):
        return self.second(self.first(x) * self.gain[...])[:, :3] + self.empty[...].sum()


def test_everything_streams_through_a_tied_transformer_whose_sizes_do_not_divide(tmp_path):
    model_fn = functools.partial(Transformer, vocab=33, dropout=0.1, tied=True)
    options = {"offload": "all", "offload_dir": tmp_path, "remat": "offload", "zero": 3}
    mesh = mesh_of(data=2, tensor=2)
    state = assert_parity(model_fn, token_loss, token_batches(), mesh, CLIPPED, **options)
    assert set(tiers_of(state.opt_state)) == {"disk"}
    assert set(tiers_of(state.rounded)) == {"pinned_host"}


@pytest.mark.parametrize(
    ("model_fn", "axes", "options"),
    [
        (lambda: Tangled(3), {"data": 2}, {"offload": "all", "microbatches": 2}),
        (Chain, {"data": 1}, {"remat": "offload", "microbatches": 2}),
        (Chain, {"data": 2, "pipeline": 2}, {"offload": "all", "zero": 2}),
        (Odd, {"data": 2}, {"offload": "all"}),
    ],
    ids=["accumulation", "activations", "pipeline", "odd-weights"],
)
def test_it_composes(model_fn, axes, options):
    loss_fn = squared_error if model_fn in (Chain, Odd) else None
    assert_parity(model_fn, loss_fn, BATCHES, mesh_of(**axes), CLIPPED, **options)


def test_frozen_weights_stream_and_evaluation_reads_the_copies():
    trainable, mesh = nnx.All(nnx.Param, nnx.PathContains("bias")), mesh_of(data=2)
    model_fn = functools.partial(Chain, 3)
    state = assert_parity(model_fn, squared_error, BATCHES, mesh, SGD, trainable, offload="all")
    assert set(tiers_of(state.model)) == {"pinned_host"}
    metrics = cai.make_eval_step(mesh, state.strategy, squared_error)(state, BATCHES[0])
    model = jax.tree.map(lambda leaf: jnp.asarray(np.asarray(leaf)), state.model)
    assert_close(metrics["loss"], squared_error(model, BATCHES[0]).mean())


def test_fp16_skips_and_rescales_as_it_does_on_the_device():
    batches = [BATCHES[0], BATCHES[0] | {"y": np.full((16, 3), np.inf)}, *BATCHES * 2]
    (state, history), (expected, expected_history) = (
        train(cai.Strategy(precision="fp16", offload=offload), batches=batches)
        for offload in ("optimizer", "none")
    )
    assert history[1]["skipped"] and not history[-1]["skipped"]
    scales = [[float(m["loss_scale"]) for m in each] for each in (history, expected_history)]
    assert scales[0] == scales[1]
    assert_close(state.to_leaves(), expected.to_leaves(), tolerance=2**-9)


def test_fp8_loses_no_step_to_an_evaluation_before_it():
    model_fn, mesh = functools.partial(Mlp, 16, 16, 16), mesh_of(data=1)
    batches = vector_batches(inputs=16, outputs=16)
    strategy = cai.Strategy(precision="fp8", offload="all")
    state = cai.create_state(model_fn, SGD, mesh, strategy)
    cai.make_eval_step(mesh, strategy, squared_error)(state, batches[0])
    state, _ = train(strategy, batches=batches, mesh=mesh, state=state)
    expected, _ = train(strategy, model_fn, batches, mesh=mesh)
    assert state.step == len(batches)
    assert_close(state.to_leaves(), expected.to_leaves(), tolerance=0)


@given(st.lists(st.integers(0, 2**32 - 1), min_size=6, max_size=6))
@example([0x7FFFFFFF, 0x7F7FFFFF, 0xFF800000, 0x80000000, 0x3F808000, 0x3F818000])
def test_halves_hold_every_bit_and_the_nearest_bf16(bits):
    weights = np.array(bits, np.uint32).view(np.float32)
    both, is_number = jax.jit(halves.split)(weights), ~np.isnan(weights)
    joined, high = np.asarray(jax.jit(halves.join)(both)), np.asarray(both.high)
    assert (joined.view(np.uint32) == bits)[is_number].all()
    assert np.isnan(joined[~is_number]).all() and np.isnan(high[~is_number]).all()
    is_tie = np.array(bits) % 2**16 == 2**15
    assert (high == weights.astype(jnp.bfloat16))[is_number & ~is_tie].all()


@pytest.mark.parametrize("offload", ["optimizer", "all"])
def test_in_bf16_half_of_each_master_is_its_compute_copy(offload):
    def model_fn():
        model = Mlp()
        model.down.dtype = jnp.float32  # its copy is then an array of its own
        return model

    (state, _), (expected, _) = (
        train(cai.Strategy(offload=each), model_fn, optimizer=CLIPPED) for each in (offload, "none")
    )
    assert_close(state.to_leaves(), expected.to_leaves())
    assert {leaf.dtype.itemsize for leaf in jax.tree.leaves(state.arrays.params)} == {2}
    assert [x.dtype for x in state.rounded] == [x.dtype for x in expected.rounded]


def test_import_and_export_of_an_offloaded_model(tmp_path):
    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": 33, "n_positions": 8}
    original = cai.from_config("gpt2", **sizes)()
    cai.save_pretrained(tmp_path / "a", original)
    strategy = cai.Strategy(offload="all")
    state = cai.create_state(cai.from_pretrained(tmp_path / "a"), SGD, mesh_of(data=2), strategy)
    cai.save_pretrained(tmp_path / "b", state)
    first, second = ((tmp_path / name / "model.safetensors").read_bytes() for name in "ab")
    assert first == second


def wide_chain():
    rngs, model = nnx.Rngs(1), Chain(0)
    model.first, model.last = nnx.Linear(5, 128, rngs=rngs), nnx.Linear(128, 3, rngs=rngs)
    model.blocks = cai.Stack([nnx.Linear(128, 128, use_bias=False, rngs=rngs) for _ in range(24)])
    return model


@pytest.mark.parametrize(
    ("mebibytes", "offload", "on_host"),
    [(64, "none", [0]), (5.5, "optimizer", range(1, 24)), (3, "all", range(24))],
)
def test_auto_moves_only_what_does_not_fit(mebibytes, offload, on_host):
    mesh, budget = mesh_of(data=1), mebibytes * 2**20
    optimizer = optax.sgd(0.01, momentum=0.9)
    options = {"offload": "auto", "memory_budget_gib": budget / GIB, "remat": "none"}
    state = assert_parity(wide_chain, squared_error, BATCHES, mesh, optimizer, **options)
    assert tiers_of(state.opt_state).count("pinned_host") in on_host
    step = cai.make_train_step(mesh, state.strategy, squared_error)
    assert step.resolved_strategy(state, BATCHES[0]).offload == offload


def test_auto_moves_more_for_a_batch_that_needs_more():
    mesh, batches = mesh_of(data=1), [BATCHES[0], *vector_batches(1, rows=240)]
    options = {"offload": "auto", "memory_budget_gib": 5.5 * 2**20 / GIB, "remat": "none"}
    optimizer = optax.sgd(0.01, momentum=0.9)
    state = assert_parity(wide_chain, squared_error, batches, mesh, optimizer, **options)
    assert "pinned_host" in tiers_of(state.rounded)


def test_a_checkpoint_holds_the_disk_tier_and_scratch_files_go_with_the_state(tmp_path, caplog):
    scratch = tmp_path / "scratch"
    strategy = cai.Strategy(offload="optimizer", offload_dir=scratch, disk_share=0.5)
    state, _ = train(strategy)
    assert set(tiers_of(state.opt_state)) == {"disk", "pinned_host"}
    [folder] = scratch.iterdir()
    assert folder.stat().st_mode & 0o077 == 0
    cai.save(tmp_path / "run", state)
    assert not caplog.records
    saved = jax.tree.map(np.array, state.to_leaves())
    expected = jax.tree.map(np.array, train(strategy, state=state)[0].to_leaves())
    del state
    gc.collect()
    assert not list(scratch.iterdir())

    plain = cai.abstract_state(Mlp, SGD, mesh_of(data=3), cai.Strategy())
    assert_close(cai.restore(tmp_path / "run", like=plain).to_leaves(), saved, tolerance=0)
    like = cai.abstract_state(Mlp, SGD, mesh_of(data=2), strategy)
    resumed, _ = train(strategy, state=cai.restore(tmp_path / "run", like=like))
    assert_close(resumed.to_leaves(), expected, tolerance=0)


def test_edits_to_an_offloaded_state_rest_where_the_old_arrays_did(tmp_path):
    state, _ = train(cai.Strategy(offload="all", offload_dir=tmp_path), mesh=mesh_of(data=1))
    state.model.up.kernel[...] = np.zeros((5, 11), np.float32)
    edited = state.replace(
        opt_state=jax.tree.map(lambda x: jnp.asarray(x) * 0 + 2, state.opt_state)
    )
    assert set(tiers_of(edited)) == {"disk", "pinned_host"}
    assert not np.asarray(edited.model.up.kernel[...]).any() and not edited.rounded
    assert all((np.asarray(leaf) == 2).all() for leaf in jax.tree.leaves(edited.opt_state))


@pytest.mark.parametrize("copy", [jnp.copy, np.array])
def test_a_mapped_copy_goes_through_the_step_that_was_compiled_ahead(copy, tmp_path):
    strategy = cai.Strategy(offload="all", offload_dir=tmp_path, memory_budget_gib=1)
    state = cai.create_state(Mlp, SGD, mesh_of(data=2), strategy)
    assert jax.tree.structure(state.abstract()) == jax.tree.structure(state)
    step = cai.make_train_step(state.mesh, strategy, squared_error)
    actual, _ = step.lower(state.abstract(), BATCHES[0]).compile()(
        jax.tree.map(copy, state), BATCHES[0]
    )
    assert_close(actual.to_leaves(), step(state, BATCHES[0])[0].to_leaves(), tolerance=0)


def test_a_state_that_a_step_has_taken_says_so():
    strategy = cai.Strategy(offload="optimizer")
    state = cai.create_state(Mlp, SGD, mesh_of(data=2), strategy)
    train(strategy, state=state)
    with pytest.raises(cai.UsageError, match="took over this state's memory"):
        train(strategy, state=state)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        {"offload": "optimizer"},
        {"offload": "all", "remat": "offload"},
        {"offload": "all", "microbatches": 2, "disk_share": 0.5},
    ],
    ids=str,
)
def test_on_a_gpu(options, tmp_path):
    options = options | ({"offload_dir": tmp_path} if "disk_share" in options else {})
    model_fn, mesh = functools.partial(Chain, 6), mesh_of(data=1)
    with jax.default_matmul_precision("highest"):
        state = assert_parity(model_fn, squared_error, BATCHES, mesh, CLIPPED, **options)
    cai.save(tmp_path / "run", state)
    restored = cai.restore(tmp_path / "run", like=state.abstract())
    assert tiers_of(restored) == tiers_of(state) and "device" not in tiers_of(state)
    assert_close(restored.to_leaves(), state.to_leaves(), tolerance=0)
