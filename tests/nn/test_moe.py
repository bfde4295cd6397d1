"""The layer against one that runs every expert on every token."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import cai_jax as cai
from tests.nn.support import in_step
from tests.pallas_kernels.interpreter import as_if_on_hopper
from tests.pallas_kernels.tensor_cores import interpreted_tensor_cores, quicker_interpreter
from tests.parity import assert_close, mesh_of


def layer_and_inputs(shape=(8, 6, 8), inner=10, experts=8, skew=0.0, **options):
    """`skew` sends most tokens to the first two experts, and none to the last."""
    layer = cai.nn.MoE(shape[-1], inner, experts, rngs=nnx.Rngs(0), **options)
    rng = np.random.default_rng(0)
    x, cotangent = rng.standard_normal((2, *shape), np.float32)
    x[..., 0] = 1
    layer.router[0] += skew * np.array([1, 1, *[0] * (experts - 3), -9])
    return layer, x, rng.random(shape[:-1]) < 0.9, cotangent


def ours(layer, x, mask):
    y = layer(x, mask)
    terms = cai.nn.router_losses(layer, balance=1.0, z_loss=1.0)
    return y, terms["balance"].values, terms["router_z"].values


def dense(layer, x, mask):
    tokens, is_real, count = x.reshape(-1, x.shape[-1]), mask.ravel(), mask.sum()
    logits = tokens @ layer.router[...]
    gates, choices = jax.lax.top_k(jax.nn.softmax(logits), layer.top_k)
    gates = gates / gates.sum(1, keepdims=True) if layer.top_k > 1 else gates
    chosen = jax.nn.one_hot(choices.T, layer.experts) * is_real[:, None]
    kept = chosen.reshape(-1, layer.experts)
    if layer.capacity_factor:
        kept *= kept.cumsum(0) <= math.ceil(
            layer.capacity_factor * layer.top_k * count / layer.experts
        )
    shares = (kept.reshape(chosen.shape) * gates.T[..., None]).sum(0)
    up = tokens @ layer.up[...]
    hidden = nnx.silu(up) if layer.gate is None else nnx.silu(tokens @ layer.gate[...]) * up
    y = jnp.einsum("te,etw->tw", shares, hidden @ layer.down[...])
    load = chosen.sum((0, 1)) / (count * layer.top_k)
    balance = layer.experts * load @ jax.nn.softmax(logits)[is_real].mean(0)
    return y.reshape(x.shape), balance, (jax.nn.logsumexp(logits, 1)[is_real] ** 2).mean()


def gradients(function, mask, cotangent, layer, x):
    """Those of the output, and apart from them those of the router's losses."""
    graphdef, params, rest = nnx.split(layer, nnx.Param, ...)
    (y, *losses), pull = jax.vjp(
        lambda params, x: function(nnx.merge(graphdef, params, rest, copy=True), x, mask), params, x
    )
    of_output = pull((cotangent.astype(y.dtype), 0.0, 0.0))
    return y, losses, of_output, pull((jnp.zeros_like(y), 1.0, 0.5))[0]["router"]


def check(mesh, layer, x, mask, cotangent, tolerance=2e-5, **options):
    actual = in_step(functools.partial(gradients, ours, mask, cotangent), mesh, **options)(layer, x)
    wide = jax.tree.map(np.float32, (layer, x))
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(functools.partial(gradients, dense, mask, cotangent))(*wide)
    assert_close(jax.tree.map(np.float32, actual), expected, tolerance)
    return actual


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ({"data": 1}, {"top_k": 1, "gated": False}),
        ({"data": 2}, {"top_k": 3, "shape": (8, 8)}),
        ({"expert": 2, "data": 2}, {"capacity_factor": 0.8}),
        ({"expert": 4, "tensor": 2}, {"inner": 9}),
        ({"expert": 2, "sequence": 4}, {"top_k": 1, "capacity_factor": 1.25}),
        ({"expert": 8}, {"skew": 3}),
        ({"expert": 4}, {"shape": (3, 6, 8)}),
    ],
    ids=str,
)
def test_outputs_losses_and_raw_gradients(axes, options):
    check(mesh_of(**axes), *layer_and_inputs(**options))


def test_a_collapsed_router_drops_nothing_and_an_idle_expert_gets_no_gradient():
    _, _, (of_params, _), _ = check(mesh_of(data=2, expert=4), *layer_and_inputs(skew=8))
    assert not of_params["up"][-1].any() and of_params["up"][0].all()


def in_bf16(shape, inner, experts, **options):
    layer, x, *rest = layer_and_inputs(shape, inner, experts, **options)

    nnx.update(layer, jax.tree.map(jnp.bfloat16, nnx.state(layer, nnx.Param)))
    return layer, x.astype(jnp.bfloat16), *rest


KERNEL = {"tolerance": 2e-2, "kernels": cai.Kernels(experts="mosaic")}


def test_the_interpreted_kernels(monkeypatch):
    monkeypatch.setattr("pallas_kernels._matmul_plan._CLUSTER_BLOCKS", 1)
    with as_if_on_hopper(), quicker_interpreter(), interpreted_tensor_cores():
        check(mesh_of(data=1), *in_bf16((2, 8, 128), 128, 3, skew=1), **KERNEL)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [{"skew": 1}, {"gated": False, "capacity_factor": 1.0}], ids=str
)
@pytest.mark.parametrize("backend", ["mosaic", "xla"])
def test_on_a_card(options, backend):
    kernel = KERNEL | {"kernels": cai.Kernels(experts=backend)}
    check(mesh_of(data=1), *in_bf16((3, 1000, 512), 384, 8, **options), **kernel)


def test_load_and_dropped_tokens_are_reported():
    layer, x, *_ = layer_and_inputs(skew=20, capacity_factor=1.0)
    nnx.jit(lambda layer: layer(x))(layer)
    np.testing.assert_array_equal(layer.load, [48, 48, 0, 0, 0, 0, 0, 0])
    expected = {"expert_load_max": 4, "expert_load_min": 0, "expert_dropped": 0.75}
    assert cai.nn.expert_load(layer) == pytest.approx(expected)


def test_a_microbatch_of_padding_gives_zeros():
    layer, x, mask, cotangent = layer_and_inputs(capacity_factor=1.0)
    results = jax.jit(functools.partial(gradients, ours, mask * 0, cotangent))(layer, x)
    assert not any(leaf.any() for leaf in jax.tree.leaves(results))


def test_noise_is_for_training_and_a_trained_layer_can_be_closed_over():
    layer, x, *_ = layer_and_inputs(router_noise=1.0)
    quiet, call = jax.jit(lambda x: layer(x))(x), nnx.jit(lambda layer: layer(x))
    layer.train()
    assert not np.allclose(call(layer), call(layer))
    layer.eval()
    assert_close(call(layer), quiet)


def test_bad_requests_are_explained():
    layer, x, *_ = layer_and_inputs()
    with pytest.raises(cai.UsageError, match="does not divide 8 experts; use one of 1, 2, 4, 8"):
        in_step(lambda layer: layer(x), mesh_of(expert=3))(layer)
    with pytest.raises(cai.UsageError, match=r"takes \[\.\.\., 8\]"):
        layer(x[..., :4])
    with pytest.raises(cai.UsageError, match="from 1 to experts=8"):
        layer_and_inputs(top_k=9)
    with pytest.raises(cai.UsageError, match=r"has no cai\.nn\.MoE"):
        cai.nn.router_losses(nnx.Dropout(0.1))
