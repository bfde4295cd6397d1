"""Offloaded steps compiled for an H100: host bytes go up, and device bytes down."""

import functools

import jax
import pytest

import cai_jax as cai
from tests.compiled import H100Program

pytestmark = pytest.mark.h100

WIDTH, LENGTH = 1024, 4096


@functools.cache
def llama(depth, rows=1, **options):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4096, "vocab_size": 512}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8}
    model_fn = cai.from_config("llama2-7b", num_hidden_layers=depth, **sizes, **heads)
    batch = {"input_ids": jax.ShapeDtypeStruct((rows, LENGTH), "int32")}
    return H100Program(model_fn, batch, {"data": 1}, **options)


def test_with_everything_offloaded_the_gpu_holds_as_much_at_any_depth():
    shallow, deep = (llama(depth, offload="all") for depth in (6, 8))
    added = deep.parameter_count - shallow.parameter_count
    assert deep.bytes - shallow.bytes < 0.1 * added  # of 16 bytes for each, and the activations
    sizes, passes = deep.compiled.memory_analysis(), deep.compiled.passes.memory_analysis()
    assert sizes.host_argument_size_in_bytes == pytest.approx(12 * deep.parameter_count, rel=0.01)
    for size in (passes.host_argument_size_in_bytes, passes.host_output_size_in_bytes):
        assert size == pytest.approx(2 * deep.parameter_count, rel=0.01)


def test_gradient_sums_on_the_host_are_never_copied_within_it():
    program = llama(2, rows=2, offload="all", remat="full", microbatches=2)
    passes = program.compiled.passes.memory_analysis()
    assert passes.host_output_size_in_bytes == pytest.approx(4 * program.parameter_count, rel=0.01)
    assert not [line for line in program.text.splitlines() if "S(5)} copy(" in line]
