"""Tensor grids, the sequence axis and experts never change the answer, alone or together."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import cai_jax as cai
from cai_jax.sharding import overlap
from tests import parity
from tests.parity import SGD, assert_close, assert_parity, mesh_of
from tests.toy_models import (
    ConvBlock,
    ConvNet,
    Mlp,
    Transformer,
    image_batches,
    squared_error,
    token_batches,
    token_loss,
)

GRIDS = {
    "2d": {"tensor_mode": "2d"},
    "2.5d": {"tensor_mode": "2.5d", "tensor_depth": 2},
    "3d": {"tensor_mode": "3d"},
}
SIZES = {"hidden_size": 16, "intermediate_size": 24, "vocab_size": 37, "initializer_range": 0.3}
LLAMA = cai.from_config("tiny", **SIZES, num_hidden_layers=1)
MIXTRAL = cai.from_config("tiny-moe", **SIZES, router_aux_loss_coef=0.5)
GPT2 = cai.from_config("gpt2", n_embd=12, n_head=3, n_layer=1, vocab_size=37, n_positions=16)


def documents(length=16):
    """Packed and padded rows, whose documents and padding cross the shards' edges."""
    rng = np.random.default_rng(0)
    return [
        {
            "input_ids": batch["ids"],
            "segment_ids": (rng.random((8, length)) < 0.2).cumsum(1),
            "attention_mask": np.roll(batch["weights"] | (np.arange(length) < 9), 2, axis=1),
        }
        for batch in token_batches(rows=8, length=length, vocab=37)
    ]


@functools.cache
def reference(model_fn, length, microbatches, run=parity.reference_run):
    return run(model_fn, None, documents(length), microbatches=microbatches)


def check(model_fn, axes, length=16, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parity, "reference_run", lambda *a: reference(model_fn, length, a[-1]))
        return assert_parity(model_fn, None, documents(length), mesh_of(**axes), **options)


def shares_on_a_device(tree):
    return {x.addressable_shards[0].data.size / x.size for x in jax.tree.leaves(tree)}


@pytest.mark.parametrize(
    ("mode", "tensor", "share"), [("2d", 4, 1 / 4), ("2.5d", 8, 1 / 4), ("3d", 8, 1 / 8)]
)
def test_a_stock_flax_transformer_on_each_grid(mode, tensor, share):
    model_fn, mesh = functools.partial(Transformer, depth=1, dropout=0.1), mesh_of(tensor=tensor)
    state = assert_parity(model_fn, token_loss, token_batches(), mesh, **GRIDS[mode])
    assert state.mesh == mesh
    assert shares_on_a_device((nnx.state(state.model, nnx.Param), state.opt_state)) == {share}


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ({"tensor": 4, "data": 2}, GRIDS["2d"] | {"zero": 3}),
        ({"tensor": 8}, GRIDS["3d"] | {"remat": "selective"}),
        ({"tensor": 4, "sequence": 2}, GRIDS["2d"] | {"sequence_mode": "all_to_all", "zero": 2}),
        ({"sequence": 4, "data": 2}, {"zero": 3, "remat": "selective"}),
        ({"sequence": 2, "tensor": 2, "expert": 2}, {"offload": "all"}),
    ],
    ids=str,
)
def test_llama(axes, options):
    check(LLAMA, axes, **options)


@pytest.mark.parametrize(
    ("axes", "options"),
    [({"tensor": 8}, GRIDS["3d"]), ({"sequence": 4, "tensor": 2}, {})],
    ids=str,
)
def test_gpt2_where_no_head_count_width_or_length_divides(axes, options):
    check(GPT2, axes, length=13, **options)


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ({"expert": 2, "data": 2, "tensor": 2}, {"zero": 2}),
        ({"expert": 2, "tensor": 4}, GRIDS["2d"] | {"zero": 3, "remat": "full"}),
        ({"expert": 4, "pipeline": 2}, {"pipeline_schedule": "zero_bubble"}),
        ({"pipeline": 2, "tensor": 4}, GRIDS["2d"]),
    ],
    ids=str,
)
def test_mixtral_with_its_balance_loss(axes, options):
    state = check(MIXTRAL, axes, microbatches=2, **options)
    assert max(shares_on_a_device(state.model.blocks[0].mlp.up)) <= 1 / 8


def on_all_five_axes():
    axes = dict.fromkeys(("pipeline", "data", "expert", "sequence", "tensor"), 2)
    check(MIXTRAL, axes, microbatches=2)


def test_all_five_axes():
    program = f"from {__name__} import on_all_five_axes; on_all_five_axes()"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "32"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True, timeout=600)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(overlap, "_FEWEST_TOKENS", 16)
    jax.clear_caches()  # a block's trace does not depend on that constant
    yield
    jax.clear_caches()


def test_matmuls_in_pieces_with_first_and_second_derivatives(small_pieces):
    def with_a_penalty(model, batch):
        return jax.grad(lambda x: (model(x) ** 2).sum())(batch["x"]) ** 2

    check(LLAMA, {"tensor": 2, "sequence": 2, "data": 2}, zero=3, remat="selective")
    model_fn = functools.partial(Mlp, 8, 12, 8)
    assert_parity(model_fn, with_a_penalty, sequences(4, 8), mesh_of(tensor=2))


def sequences(rows, length, width=8):
    draw = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    return [{name: draw((rows, length, width)) for name in "xy"} for _ in range(2)]


def test_a_users_experts_after_a_bias_in_a_pipeline():
    def model_fn():
        rngs = nnx.Rngs(0)
        layers = ((nnx.LayerNorm(8, rngs=rngs), cai.nn.MoE(8, 12, 4, rngs=rngs)) for _ in range(2))
        return nnx.Sequential(cai.Stack([nnx.Sequential(*each) for each in layers]))

    mesh = mesh_of(pipeline=2, data=2, tensor=2)
    assert_parity(model_fn, squared_error, sequences(4, 8), mesh, microbatches=2)


def test_inferred_layouts_on_axes_of_unequal_sizes():
    def model_fn():
        return nnx.MultiHeadAttention(3, 12, decode=False, rngs=nnx.Rngs(0))

    assert_parity(model_fn, squared_error, sequences(6, 6, 12), mesh_of(sequence=3, tensor=2))


@pytest.mark.parametrize(
    ("length", "operation"),
    [(8, lambda x: x.at[:, 1:4].set(0.0).at[:, -1].add(1.0)), (7, lambda x: jnp.sort(x, 1))],
    ids=["updates", "sort"],
)
def test_operations_along_split_positions(length, operation):
    def model_fn():
        first, last = (nnx.Linear(8, 8, rngs=nnx.Rngs(seed)) for seed in (0, 1))
        return cai.Stack([first, operation, last])

    assert_parity(model_fn, squared_error, sequences(4, length), mesh_of(sequence=4))


def windowed():
    model, rngs = ConvNet(), nnx.Rngs(1)
    pool = functools.partial(nnx.max_pool, window_shape=(3, 3), padding="SAME")
    grouped = nnx.Conv(7, 14, (3, 3), feature_group_count=7, rngs=rngs)
    halves = nnx.Conv(14, 6, (3, 3), feature_group_count=2, rngs=rngs)
    model.blocks = cai.Stack([model.blocks[0], pool, grouped, halves, ConvBlock(6, 11, rngs)])
    return model


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ({"tensor": 4, "sequence": 2}, GRIDS["2d"]),
        ({"data": 2, "tensor": 2}, {"zero": 3}),
        ({"data": 2, "sequence": 2, "pipeline": 2}, {"microbatches": 1}),
    ],
    ids=str,
)
def test_convolutions_pooling_and_batch_statistics(axes, options):
    assert_parity(windowed, None, image_batches(), mesh_of(**axes), **options)


def test_a_checkpoint_and_an_export_leave_the_experts_mesh(tmp_path):
    cai.save_pretrained(tmp_path / "a", MIXTRAL())
    model_fn, strategy = cai.from_pretrained(tmp_path / "a"), cai.Strategy(**GRIDS["2d"])
    state = cai.create_state(model_fn, SGD, mesh_of(expert=2, tensor=4), strategy)
    cai.save(tmp_path / "run", state)
    like = cai.abstract_state(MIXTRAL, SGD, mesh_of(expert=4), cai.Strategy(offload="optimizer"))
    restored = cai.restore(tmp_path / "run", like=like)
    assert_close(restored.to_leaves(), state.to_leaves(), tolerance=0)
    cai.save_pretrained(tmp_path / "b", restored)
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in "ab"}) == 1


def test_rows_that_the_grid_does_not_divide_are_refused():
    mesh, strategy = mesh_of(expert=2, tensor=4), cai.Strategy(**GRIDS["2d"])
    state, batch = (
        cai.abstract_state(LLAMA, SGD, mesh, strategy),
        {"input_ids": np.ones((2, 8), int)},
    )
    with pytest.raises(cai.UsageError, match=r"expert=2 x the tensor grid's 2 .* multiple of 4"):
        cai.make_train_step(mesh, strategy).lower(state, batch)
