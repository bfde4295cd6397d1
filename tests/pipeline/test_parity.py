"""A pipeline never changes the answer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import cai_jax as cai
from tests.parity import SGD, assert_close, assert_parity, mesh_of, reference_run
from tests.pipeline.models import Chain, FusedBlock, Residual, Tangled
from tests.toy_models import (
    ConvBlock,
    ConvNet,
    Transformer,
    image_batches,
    squared_error,
    token_batches,
    token_loss,
    vector_batches,
)

BATCHES = vector_batches(rows=24)
HALF_RECOMPUTED = {"remat": "full", "remat_share": 0.5}


@functools.cache
def chains_reference(depth):
    """Nothing in a `Chain` couples the rows, so one run serves for any number of microbatches."""
    return reference_run(functools.partial(Chain, depth), squared_error, BATCHES)


@pytest.mark.parametrize(
    ("schedule", "depth", "axes", "options"),
    [
        ("gpipe", 2, {"pipeline": 2}, {"microbatches": 1}),
        ("gpipe", 4, {"pipeline": 4, "data": 2}, {"zero": 3}),
        ("1f1b", 4, {"pipeline": 2, "data": 2, "tensor": 2}, {"zero": 2, "microbatches": 6}),
        ("1f1b", 4, {"pipeline": 4}, {"microbatches": 12}),
        ("interleaved", 4, {"pipeline": 2}, {"microbatches": 3}),
        ("interleaved", 9, {"pipeline": 4, "data": 2}, {"zero": 0, "microbatches": 12}),
        ("zero_bubble", 4, {"pipeline": 2, "data": 4}, {"pipeline_chunks": 2, "microbatches": 6}),
        ("zero_bubble", 9, {"pipeline": 4}, {"microbatches": 8, **HALF_RECOMPUTED}),
        (["F0 F1 . . B0 F2 B1 . B2", ". F0 B0 F1 B1 . F2 B2"], 2, {"pipeline": 2}, {}),
    ],
    ids=str,
)
def test_every_schedule(schedule, depth, axes, options, monkeypatch):
    monkeypatch.setattr("tests.parity.reference_run", lambda *_: chains_reference(depth))
    model_fn, mesh = functools.partial(Chain, depth), mesh_of(**axes)
    assert_parity(model_fn, squared_error, BATCHES, mesh, pipeline_schedule=schedule, **options)


def test_tied_transformer_with_dropout_on_three_axes():
    model_fn = functools.partial(Transformer, depth=2, dropout=0.1, tied=True)
    mesh = mesh_of(pipeline=2, data=2, tensor=2)
    options = {"zero": 3, "remat": "selective", "microbatches": 2}
    assert_parity(model_fn, token_loss, token_batches(), mesh, **options)


def test_packed_llama_with_sizes_that_do_not_divide():
    sizes = {"hidden_size": 12, "intermediate_size": 18, "vocab_size": 37, "num_hidden_layers": 2}
    model_fn = cai.from_config(
        "llama3-1b", num_attention_heads=2, num_key_value_heads=1, head_dim=6, **sizes
    )
    batches = [{"input_ids": b["ids"], "segment_ids": 1 * b["weights"]} for b in token_batches()]
    mesh = mesh_of(pipeline=2, data=2, tensor=2)
    assert_parity(model_fn, None, batches, mesh, pipeline_schedule="zero_bubble", microbatches=2)


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ({"pipeline": 4, "data": 2}, {"pipeline_schedule": "zero_bubble", "zero": 2}),
        ({"pipeline": 2}, {"pipeline_schedule": "interleaved", "remat": "full"}),
    ],
    ids=str,
)
def test_skips_side_outputs_shared_streams_and_learned_loss_weights(axes, options):
    assert_parity(Tangled, None, BATCHES, mesh_of(**axes), microbatches=2, **options)


def test_nested_stages_of_different_shapes():
    def model_fn():
        model, rngs = ConvNet(), nnx.Rngs(1)
        pool = functools.partial(nnx.avg_pool, window_shape=(2, 2), strides=(2, 2))
        model.blocks = cai.Stack([model.blocks, pool, ConvBlock(11, 11, rngs)])
        return model

    assert_parity(model_fn, None, image_batches(), mesh_of(pipeline=4, data=2), microbatches=2)


def test_solvers_and_callbacks_on_three_axes():
    def solve(x):
        sign = jax.pure_callback(np.sign, x, jax.lax.stop_gradient(x))
        return jnp.linalg.solve(x.T @ x + 8 * jnp.eye(8), (x + sign).T).T

    def loss_fn(model, batch):
        return solve(model.blocks(model.first(batch["x"]))) ** 2

    mesh = mesh_of(pipeline=2, data=2, tensor=2)
    assert_parity(functools.partial(Chain, 2), loss_fn, BATCHES, mesh, microbatches=1)


def test_blocks_that_differ_only_in_a_custom_gradient_stay_apart():
    def block(rngs, index):
        @jax.custom_vjp
        def scale_gradient(x):
            return x

        scale_gradient.defvjp(lambda x: (x, None), lambda _, g: (g * (index - 1.5),))
        return nnx.Sequential(Residual(rngs), lambda x: scale_gradient(x))

    assert_parity(functools.partial(Chain, 4, block), squared_error, BATCHES, mesh_of(pipeline=2))


def test_shared_and_frozen_blocks_called_twice_under_jit_and_vmap():
    def model_fn():
        model = Chain(3)
        model.blocks.append(model.blocks[0])
        return model

    def loss_fn(model, batch):
        pairs = nnx.jit(lambda model, x: model(x))(model, batch["x"])
        return (pairs - jax.vmap(model)(-batch["x"]) - batch["y"]) ** 2

    trainable = nnx.All(nnx.Param, nnx.Not(nnx.Any(nnx.PathContains(1), nnx.PathContains("first"))))
    mesh = mesh_of(pipeline=2, data=2)
    assert_parity(model_fn, loss_fn, BATCHES, mesh, trainable=trainable, zero=3)


def test_clipping_and_lamb_see_the_users_leaves_when_one_stage_dominates():
    def model_fn():
        model = Chain(4)
        model.last.kernel[...] *= 0.01  # the earlier stages' gradients are then 100 times smaller
        return model

    optimizer = optax.chain(optax.clip_by_global_norm(0.1), optax.scale_by_trust_ratio(), SGD)
    assert_parity(model_fn, squared_error, BATCHES, mesh_of(pipeline=4), optimizer=optimizer)


def test_evaluation_and_a_checkpoint_that_leaves_the_pipeline(tmp_path):
    model_fn = functools.partial(Chain, 2, lambda rngs, _: FusedBlock(rngs))
    mesh = mesh_of(pipeline=2, data=2)
    state = assert_parity(model_fn, squared_error, BATCHES, mesh, microbatches=2)
    model = nnx.clone(state.model)
    model.eval()
    metrics = cai.make_eval_step(mesh, state.strategy, squared_error)(state, BATCHES[0])
    assert_close(metrics["loss"], nnx.jit(squared_error)(model, BATCHES[0]).mean())

    cai.save(tmp_path, state)
    like = cai.abstract_state(model_fn, SGD, mesh_of(data=3), cai.Strategy(precision="fp32"))
    assert_close(cai.restore(tmp_path, like=like).to_leaves(), state.to_leaves(), tolerance=0)


@pytest.mark.parametrize("precision", ["fp16", "fp8"])
def test_low_precision_matches_the_same_without_a_pipeline(precision):
    def model_fn():
        model, rngs = Chain(0), nnx.Rngs(1)
        model.first, model.last = nnx.Linear(5, 16, rngs=rngs), nnx.Linear(16, 3, rngs=rngs)
        model.blocks = cai.Stack([Residual(rngs, 16) for _ in range(2)])
        return model

    def train(mesh):
        strategy = cai.Strategy(precision=precision, microbatches=2)
        state = cai.create_state(model_fn, SGD, mesh, strategy)
        step, skipped = cai.make_train_step(mesh, strategy, squared_error), []
        for batch in [BATCHES[0], BATCHES[0] | {"y": np.full((24, 3), np.inf)}, *BATCHES * 2]:
            state, metrics = step(state, batch)
            skipped.append(bool(metrics["skipped"]))
        return state.to_leaves(), skipped

    (leaves, skipped), (expected, expected_skipped) = map(
        train, (mesh_of(pipeline=2), mesh_of(data=1))
    )
    assert skipped == expected_skipped and skipped[1] and not skipped[-1]
    eps = float(jnp.finfo(jnp.float16 if precision == "fp16" else jnp.float8_e4m3fn).eps)
    assert_close(
        leaves["model"], expected["model"], tolerance=eps * (8 if precision == "fp16" else 1)
    )
