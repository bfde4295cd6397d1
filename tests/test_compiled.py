"""The programs compiled for H100s: their collectives, matmul types and bytes."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import cai_jax as cai
from cai_jax import compilation
from tests.compiled import GIB, H100Program, arrays_in
from tests.toy_models import (
    Transformer,
    linen_mlp,
    squared_error,
    token_batches,
    token_loss,
    vector_batches,
)

pytestmark = pytest.mark.h100

WIDTH = 1024


def llama(depth=2, **overrides):
    sizes = {
        "hidden_size": WIDTH,
        "intermediate_size": 4 * WIDTH,
        "head_dim": 128,
        "vocab_size": 2048,
    }
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8}
    return cai.from_config("llama3-1b", num_hidden_layers=depth, **sizes | heads | overrides)


def tokens(rows, length, *extra):
    return dict.fromkeys(("input_ids", *extra), jax.ShapeDtypeStruct((rows, length), jnp.int32))


@pytest.mark.parametrize(
    ("options", "reduced", "scattered", "gathered"),
    [
        ({"zero": 0}, 1, 0, 0),
        ({"zero": 1}, 0, 1, 1),
        ({"zero": 1, "microbatches": 4}, 0, 1, 1),
        ({"zero": 3}, 0, 1, 2),
    ],
)
def test_a_step_moves_the_zero_papers_volume_in_bf16(options, reduced, scattered, gathered):
    program = H100Program(llama(), tokens(32, 64), {"data": 8}, **options)
    count = program.parameter_count
    # The embedding lies outside the blocks, so it is gathered once even at stage 3.
    twice = count - 2048 * WIDTH
    expected = {
        "all-reduce": reduced * count,
        "reduce-scatter": scattered * count / 8,
        "all-gather": [0, count, count + twice][gathered],
    }
    actual = {kind: program.elements(kind) for kind in expected}
    assert actual == pytest.approx(expected, abs=count / 1000)
    large = [transfer for transfer in program.transfers if transfer.size > 10 * WIDTH]
    assert {(transfer.dtype, transfer.in_loop) for transfer in large} == {("bf16", False)}


def bytes_per_added_parameter(**options):
    """Two depths cancel what does not grow with the model. Activations are too few to count."""
    shallow, deep = (
        H100Program(
            llama(depth), tokens(16, 16), {"data": 8}, microbatches=2, remat="full", **options
        )
        for depth in (4, 8)
    )
    return (deep.bytes - shallow.bytes) / (deep.parameter_count - shallow.parameter_count)


def test_stage_two_never_holds_whole_gradients():
    # Split: masters, moments and fp32 sums. Whole: the bf16 weights. Whole gradients would add 2.
    assert bytes_per_added_parameter(zero=2) == pytest.approx(16 / 8 + 2, abs=0.5)


def test_stage_three_never_holds_whole_weights():
    assert bytes_per_added_parameter(zero=3) == pytest.approx(18 / 8, abs=0.5)


def assert_megatron_traffic(program, activation, pairs):
    """Each pair of matmuls gathers and scatters one activation, forward and backward."""
    # The embedding and the head make one more pair.
    assert program.elements("all-gather") == pytest.approx(2 * (pairs + 1) * activation, rel=0.02)
    reduced = 4 * program.elements("reduce-scatter") + program.elements("all-reduce")
    assert reduced == pytest.approx(2 * (pairs + 1) * activation, rel=0.02)
    assert program.elements("all-reduce") < 1.1 * activation
    assert program.elements("all-to-all") == program.elements("collective-permute") == 0


def test_tensor_parallel_llama_moves_what_megatron_does():
    program = H100Program(llama(), tokens(2, 512), {"tensor": 4})
    assert_megatron_traffic(program, 2 * 512 * WIDTH, pairs=4)


def test_so_does_a_model_without_annotations():
    model_fn = functools.partial(Transformer, vocab=2048, width=WIDTH, heads=8)
    program = H100Program(model_fn, token_batches(1, 2, 512)[0], {"tensor": 4}, token_loss)
    assert_megatron_traffic(program, 2 * 512 * WIDTH, pairs=4)
    assert set(program.matmul_input_types) == {"bf16"}


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16", "bf16"), ("fp16", "f16"), ("fp32", "f32")]
)
def test_every_matmul_has_the_strategys_type(precision, dtype):
    model_fn = cai.from_config("gpt2", n_layer=1)
    program = H100Program(model_fn, tokens(2, 128), {"data": 1}, precision=precision)
    assert set(program.matmul_input_types) == {dtype}


def test_linen_matmuls_are_bf16_even_on_fp32_inputs():
    batch = vector_batches(1, 256, 256, 256)[0]
    program = H100Program(
        functools.partial(linen_mlp, 256, 256, 256), batch, {"data": 1}, squared_error
    )
    assert set(program.matmul_input_types) == {"bf16"}


@pytest.mark.parametrize(
    "extra", [(), ("attention_mask",), ("segment_ids",), ("segment_ids", "attention_mask")]
)
def test_flash_attention_and_the_fused_loss_hold_no_scores_and_not_all_logits(extra):
    length, vocab = 3072, 50257
    model_fn = llama(1, vocab_size=vocab, num_key_value_heads=2)
    program = H100Program(model_fn, tokens(4, length, *extra), {"data": 2, "tensor": 4})
    assert "__cudnn$fmhaSoftmaxBackward" in program.text
    shapes = {shape for dtype, shape in arrays_in(program.text) if dtype != "s8"}  # cuBLAS scratch
    assert not [shape for shape in shapes if shape.count(length) > 1]
    assert max(map(math.prod, shapes)) < 2 * length * vocab / 4 / 3


def test_stock_flax_attention_becomes_flash_attention():
    program = H100Program(
        lambda: nnx.MultiHeadAttention(4, 256, decode=False, rngs=nnx.Rngs(0)),
        jax.ShapeDtypeStruct((2, 128, 256), jnp.float32),
        {"data": 2},
        lambda model, x: model(x) ** 2,
    )
    assert "__cudnn$fmhaSoftmaxBackward" in program.text


def test_recomputation_trades_memory_and_selective_does_not_repeat_attention():
    none, selective, full = (
        H100Program(llama(4), tokens(4, 2048), {"data": 1}, remat=remat)
        for remat in ("none", "selective", "full")
    )
    assert none.bytes > selective.bytes > full.bytes
    forwards = [p.text.count('"__cudnn$fmhaSoftmax"') for p in (none, selective, full)]
    assert forwards == [4, 4, 8]


def test_the_mosaic_kernels_add_no_collective_and_selective_repeats_only_norms():
    options = {"zero": 3, "remat": "selective", "microbatches": 2}
    default, plain = (
        H100Program(llama(1), tokens(4, 512, "segment_ids"), {"data": 2}, **options | kernels)
        for kernels in ({"kernels": cai.Kernels(prefer_mosaic=True)}, {})
    )
    calls = re.findall(r'"mosaic_gpu\w*".*?/(\w+)/mpmd_map', default.text)
    assert sorted(name for name in calls if "norm" not in name) == [
        "flash_attention_backward",
        "flash_attention_forward",
        "matmul_exponentials",
        "matmul_silu_backward",
        "matmul_silu_forward",
        "redo_exponentials",
    ]
    assert default.sent <= plain.sent


def test_each_xla_option_changes_the_program_and_yields_to_the_users(monkeypatch):
    def operations():
        text = H100Program(llama(1), tokens(8, 64), {"data": 8}, zero=3).text
        return [line.split(" = ")[0] for line in text.splitlines() if " = " in line]

    default = operations()
    for name in compilation.GPU_OPTIONS:
        # XLA has read its flags already, so naming one only withdraws our setting.
        monkeypatch.setenv("XLA_FLAGS", f"--{name}=true")
        assert operations() != default, name


def test_the_optimizer_moves_the_fewest_bytes_that_adamw_can():
    program = H100Program(llama(), tokens(2, 512), {"data": 1})
    # Gradients in bf16, twice because of clipping; three fp32 arrays in and out; the bf16 copy out.
    fewest = 2 * 2 + 3 * 4 * 2 + 2
    assert program.fusion_bytes("optimizer") / program.parameter_count < 1.05 * fewest
    casts = re.findall(r"= bf16\[\d+,\d{4}\]\S* fusion\(%arrays_params", program.text)
    assert not casts


def test_llama2_7b_fits_eight_h100s_without_recomputation():
    program = H100Program(
        cai.from_config("llama2-7b"), tokens(16, 4096), {"data": 8}, zero=3, remat="none"
    )
    assert program.parameter_count == 6_738_415_616
    assert program.bytes < 59 * GIB  # the three quarters of the card that JAX takes by default
