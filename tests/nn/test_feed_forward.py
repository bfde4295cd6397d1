"""The operation around the kernels, with references in their place, and whole steps on a card."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import cai_jax as cai
from cai_jax import hardware
from pallas_kernels import activations, quantize
from pallas_kernels import feed_forward as kernels
from tests.nn.support import in_step
from tests.parity import assert_close, leaves_of, mesh_of, reference_run
from tests.toy_models import squared_error, vector_batches

BATCH = vector_batches(1, rows=128, inputs=64, outputs=64)[0]
MOSAIC, XLA = (cai.Kernels(feed_forward=name, quantize=name) for name in ("mosaic", "xla"))


class Block(nnx.Module):
    def __init__(self, activation, has_bias=False, inner=128):
        linear = functools.partial(
            nnx.Linear, bias_init=nnx.initializers.normal(), rngs=nnx.Rngs(0)
        )
        self.gate = linear(64, inner, use_bias=has_bias) if activation == "silu" else None
        self.up, self.down = linear(64, inner, use_bias=has_bias), linear(inner, 64)
        self.activation = activation

    def __call__(self, x):
        x = x.astype(self.up.kernel.dtype)
        return cai.nn.feed_forward(
            x, self.up, self.down, gate=self.gate, activation=self.activation
        )


@pytest.fixture
def references(monkeypatch):
    """tests/pallas_kernels holds each kernel to the same definition."""

    def forward(kind, *arguments):
        inputs = kernels.projections(*arguments)
        return [activations.reference(kind, *inputs), *inputs]

    def backward(kind, dy, down, inputs):
        hidden, pull_back = jax.vjp(functools.partial(activations.reference, kind), *inputs)
        return [hidden, *pull_back(dy @ down.T)]

    def copies(function, inputs, scales, dtype):
        results = function(*(each.astype(jnp.float32) for each in inputs))
        wide = map(functools.partial(quantize.scaled, dtype=dtype), results, scales)
        narrow = (each.astype(jnp.bfloat16).astype(dtype) for each in wide)
        largest = (abs(each).max() / scale for each, scale in zip(results, scales, strict=True))
        return [quantize.Copies(x, x.T, most) for x, most in zip(narrow, largest, strict=True)]

    monkeypatch.setattr(hardware, "compute_capability", lambda _: (9, 0))
    monkeypatch.setattr(kernels, "unsupported", lambda *_: None)
    monkeypatch.setattr(kernels, "forward", forward)
    monkeypatch.setattr(kernels, "backward", backward)
    monkeypatch.setattr(quantize, "quantize", copies)


def first_step(model_fn, mesh, batch=BATCH, loss_fn=squared_error, **options):
    strategy = cai.Strategy(**options)
    state = cai.create_state(model_fn, optax.sgd(1.0), mesh, strategy)
    before = leaves_of(nnx.state(state.model))
    state, _ = cai.make_train_step(mesh, strategy, loss_fn)(state, batch)
    after = leaves_of(nnx.state(state.model))
    return state, {path: after[path] - before[path] for path in before}


def distances(updates, others):
    return [np.linalg.norm(updates[k] - others[k]) / np.linalg.norm(others[k]) for k in others]


@pytest.mark.parametrize(
    ("activation", "devices", "options"),
    [("silu", 2, {"zero": 3, "remat": "selective"}), ("gelu_tanh", 1, {})],
)
def test_the_fused_gradients_are_flaxs(references, activation, devices, options):
    def model_fn():
        return cai.Stack([Block(activation, has_bias=True)])

    mesh = mesh_of(data=devices)
    state, _ = first_step(model_fn, mesh, precision="fp32", kernels=MOSAIC, **options)
    expected = reference_run(model_fn, squared_error, [BATCH], optax.sgd(1.0))[0]
    assert_close(nnx.state(state.model), nnx.state(expected))


def test_in_fp8_it_rounds_and_reports_as_separate_layers_do(references):
    (fused, updates), (plain, expected) = (
        first_step(lambda: Block("silu"), mesh_of(data=2), precision="fp8", kernels=kernels)
        for kernels in (MOSAIC, XLA)
    )
    # Only values on the edge between two FP8 numbers differ. One rounding of all would give 0.05.
    assert max(distances(updates, expected)) < 0.02
    np.testing.assert_allclose(fused.counters.fp8_history, plain.counters.fp8_history, 2**-3)


def test_it_falls_back_where_the_kernels_cannot_run_and_raises_if_they_were_asked_for(monkeypatch):
    monkeypatch.setattr(hardware, "compute_capability", lambda _: (9, 0))
    block, x = Block("silu", inner=100), BATCH["x"]
    expected = block.down(nnx.silu(block.gate(x)) * block.up(x))
    assert_close(in_step(lambda x: block(x), mesh_of(data=1))(x), expected)
    for axes, reason in [({"data": 1}, "the input's type"), ({"tensor": 2}, "tensor parallelism")]:
        with pytest.raises(cai.UsageError, match=reason):
            in_step(lambda x: block(x), mesh_of(**axes), kernels=MOSAIC)(x)
    with pytest.raises(cai.UsageError, match="not one of silu"):
        Block("relu")(x)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("preset", "precision"), [("smollm2-135m", "bf16"), ("gpt2", "bf16"), ("smollm2-135m", "fp8")]
)
def test_a_step_with_every_kernel_is_as_close_to_fp32s_as_one_without(preset, precision):
    model_fn = cai.from_config(preset, num_hidden_layers=1, vocab_size=5001)
    ids = np.random.default_rng(0).integers(5001, size=(4, 336), dtype=np.int32)
    batch = {"input_ids": ids, "segment_ids": (ids < 40).cumsum(1)}

    def updates(precision, backend):
        operations = ("attention", "cross_entropy", "feed_forward", "norm", "quantize")
        options = {
            "precision": precision,
            "kernels": cai.Kernels(**dict.fromkeys(operations, backend)),
        }
        _, updates = first_step(model_fn, mesh_of(data=1), batch, None, remat="none", **options)
        return {k: v for k, v in updates.items() if "'key']['bias" not in k}  # it has no gradient

    exact = updates("fp32", "xla")
    ours, xlas = (np.array(distances(updates(precision, b), exact)) for b in ("mosaic", "xla"))
    np.testing.assert_array_less(ours, 1.25 * xlas)
