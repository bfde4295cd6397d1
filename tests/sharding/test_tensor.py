"""Which dimension the tensor axis splits: by rule, by annotation, or inferred."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import cai_jax as cai
from cai_jax.forward import Forward
from tests.parity import SGD, mesh_of
from tests.toy_models import (
    ConvNet,
    Mlp,
    Transformer,
    image_batches,
    linen_mlp,
    squared_error,
    token_batches,
    token_loss,
    vector_batches,
)

VECTORS = vector_batches(1, inputs=8, outputs=8)[0]


def split_dims(model_fn, loss_fn=squared_error, batch=VECTORS, **options):
    state = cai.abstract_state(model_fn, SGD, mesh_of(tensor=2), cai.Strategy(**options))
    layout = Forward(state.layout, state.layout, loss_fn, training=True).decided_layout(batch)
    return {path: p.tensor_dim for path, p in layout.weights.items() if p.tensor_dim is not None}


def test_a_transformer_gets_megatrons_layout():
    dims = split_dims(functools.partial(Transformer, depth=1), token_loss, token_batches(1)[0])
    projections = [f"blocks.0.attention.{name}" for name in ("query", "key", "value")]
    columns = [*projections, "blocks.0.up", "head"]
    assert dims == {
        **{f"{layer}.kernel": 1 for layer in columns},
        **{f"{layer}.bias": 0 for layer in columns},
        "blocks.0.attention.out.kernel": 0,
        "blocks.0.down.kernel": 0,
        "embed.embedding": 0,
    }


class SquareBlock(nnx.Module):
    """Raw, square weights with meaningless names, after an input projection and a norm."""

    def __init__(self):
        for name in "abcdefgh":
            setattr(self, name, nnx.Param(jnp.eye(8)))

    def __call__(self, x):
        x = x[:, None] @ self.a
        normed = jax.nn.standardize(x)
        q, k, v = ((normed @ w).reshape(-1, 1, 2, 4) for w in (self.b, self.c, self.d))
        x = x + cai.nn.attention(q, k, v).reshape(x.shape) @ self.e
        return (x + (nnx.silu(x @ self.f) * (x @ self.g)) @ self.h[...].T)[:, 0]


def test_pairs_come_from_dataflow_not_from_names_or_shapes():
    assert split_dims(SquareBlock) == dict(zip("abcdefgh", [1, 1, 1, 1, 0, 1, 1, 1], strict=True))


def test_convolutions_pair_across_a_batch_norm():
    dims = split_dims(ConvNet, None, image_batches(1)[0])
    assert (dims["blocks.0.conv.kernel"], dims["blocks.1.conv.kernel"]) == (3, 2)


def test_linen_layers_pair_too():
    dims = split_dims(functools.partial(linen_mlp, 8, 4, 8))
    assert dims == {"layers_0.kernel": 1, "layers_0.bias": 0, "layers_2.kernel": 0}


def test_the_first_step_moves_the_state_to_the_inferred_layout():
    mesh, strategy = mesh_of(tensor=2), cai.Strategy()
    state = cai.create_state(lambda: Mlp(8, 4, 8), SGD, mesh, strategy)
    state, _ = cai.make_train_step(mesh, strategy, squared_error)(state, VECTORS)
    for tree in (state.model.up.kernel, state.opt_state[0].trace["up"]["kernel"]):
        assert tree[...].addressable_shards[0].data.shape == (8, 2)


def annotated(*names):
    def model_fn():
        model = Mlp(8, 4, 8)
        init = nnx.with_partitioning(nnx.initializers.normal(), names)
        model.up = nnx.Linear(8, 4, use_bias=False, kernel_init=init, rngs=nnx.Rngs(0))
        return model

    return model_fn


def test_rules_win_over_annotations_which_win_over_inference():
    assert split_dims(annotated("embed", "mlp")) == {"up.kernel": 1, "down.kernel": 0}
    assert split_dims(annotated("model", None))["up.kernel"] == 0
    assert "up.kernel" not in split_dims(annotated("embed", "mlp"), sharding_rules={"up": ()})


def test_other_logical_names_need_flaxs_rules():
    with pytest.raises(cai.UsageError, match=r"up\.kernel has the unknown logical axis 'wide'"):
        split_dims(annotated("wide", None))
    with nnx.logical_axis_rules([("wide", "tensor")]):
        assert split_dims(annotated("wide", None))["up.kernel"] == 0


def test_an_annotated_model_is_built_in_place():
    state = cai.create_state(annotated("mlp", "embed"), SGD, mesh_of(tensor=2), cai.Strategy())
    kernel = state.model.up.kernel[...]
    assert kernel.addressable_shards[0].data.shape == (4, 4) and np.std(kernel) > 0


@pytest.mark.parametrize(
    ("rules", "message"),
    [({"upp": ()}, "'upp' matches no path"), ({"up": (None, "tensor")}, "up.bias has shape")],
)
def test_a_rule_that_does_not_fit_is_refused(rules, message):
    with pytest.raises(cai.UsageError, match=message):
        split_dims(Mlp, sharding_rules=rules)
