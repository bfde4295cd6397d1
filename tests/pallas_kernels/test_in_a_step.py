"""What choosing the Mosaic kernels does to a step: what it keeps, sends and refuses."""

import jax
import jax.numpy as jnp
import optax
import pytest

import cai_jax as cai
from tests.compiled import H100Program
from tests.nn.support import in_step
from tests.pallas_kernels.interpreter import as_if_on_hopper
from tests.parity import mesh_of

ROTATION = (jnp.ones((1, 32, 32)),) * 2

# A function of two activations, the backend of the norms, and how many activations it may keep.
OPERATIONS = {
    "rms_norm": (lambda x, y: cai.nn.RMSNorm(x.shape[-1]).branch(x, y), "xla", 1),
    "layer_norm": (lambda x, y: cai.nn.LayerNorm(x.shape[-1]).branch(x, y), "xla", 1),
    "norm_kernel": (lambda x, y: cai.nn.LayerNorm(x.shape[-1]).branch(x, y), "mosaic", 1),
    "swiglu": (cai.nn.swiglu, "xla", 2),
    "gelu": (lambda x, y: cai.nn.gelu(x), "xla", 1),
    "rotate": (lambda x, y: cai.nn.rotate(x, *ROTATION), "xla", 0),
}


@pytest.mark.parametrize(("function", "backend", "count"), OPERATIONS.values(), ids=OPERATIONS)
def test_the_backward_pass_keeps_at_most_the_inputs(function, backend, count):
    x, kept = jnp.ones((2, 32, 3, 64), jnp.bfloat16), []

    def record():
        kept.extend(jax.tree.leaves(jax.eval_shape(lambda: jax.vjp(function, x, x + 1)[1])))

    with as_if_on_hopper():
        in_step(record, mesh_of(data=1), kernels=cai.Kernels(norm=backend))()
    assert [each.dtype for each in kept if each.size > ROTATION[0].size] == [x.dtype] * count


def test_a_kernel_that_is_asked_for_raises_where_it_cannot_run():
    x, function = jnp.ones((2, 32, 3, 64)), OPERATIONS["rms_norm"][0]
    step = in_step(function, mesh_of(data=1), kernels=cai.Kernels(norm="mosaic"))
    with pytest.raises(cai.UsageError, match="need a Hopper GPU"):
        step(x, x)
    with as_if_on_hopper(), pytest.raises(cai.UsageError, match="int32 is not"):
        step(x.astype(int), x.astype(int))


@pytest.mark.h100
def test_the_kernels_add_no_collective_even_where_the_ranks_divide_nothing():
    heads = {"num_attention_heads": 3, "num_key_value_heads": 3, "head_dim": 64}
    sizes = {
        "num_hidden_layers": 1,
        "hidden_size": 192,
        "intermediate_size": 257,
        "vocab_size": 257,
    }
    batch = {"input_ids": jax.ShapeDtypeStruct((4, 64), jnp.int32)}

    def program(**options):
        return H100Program(
            cai.from_config("tiny", **heads | sizes),
            batch,
            {"data": 2, "tensor": 2},
            optimizer=optax.sgd(0.1),
            remat="none",
            **options,
        )

    ours = program(kernels=cai.Kernels(prefer_mosaic=True))
    for name in ("rms_norm_backward", "flash_attention_backward", "matmul_exponentials"):
        assert f"/{name}/" in ours.text
    assert ours.sent <= program().sent
