"""What a pipeline's program holds, compiled for H100s."""

import functools

import jax
import pytest

import cai_jax as cai
from cai_jax import hardware
from cai_jax.pipeline import compiled_costs, make_schedule
from cai_jax.pipeline.scopes import as_branch
from tests.compiled import H100Program

pytestmark = pytest.mark.h100

LENGTH, WIDTH, INNER = 2048, 2048, 5632
RATES = hardware.Rates(989e12, 3.35e12)


@functools.cache
def llama(depth=4, vocab=128, microbatches=16, axes=(("pipeline", 4),), **options):
    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_attention_heads": 16}
    model_fn = cai.from_config(
        "llama2-7b", num_hidden_layers=depth, vocab_size=vocab, num_key_value_heads=16, **sizes
    )
    rows = microbatches * dict(axes).get("data", 1)
    batch = {"input_ids": jax.ShapeDtypeStruct((rows, LENGTH), "int32")}
    return H100Program(
        model_fn, batch, dict(axes), microbatches=microbatches, remat="none", **options
    )


def three_axes():
    return llama(depth=2, microbatches=4, axes=(("pipeline", 2), ("data", 2), ("tensor", 2)))


def test_1f1b_grows_with_the_microbatches_in_neither_memory_nor_code():
    few, many = llama(), llama(microbatches=64)
    assert many.temporary_bytes < 1.01 * few.temporary_bytes
    assert len(many.module.instructions) < 1.02 * len(few.module.instructions)


@pytest.mark.parametrize("options", [{}, {"pipeline_schedule": "zero_bubble"}], ids=str)
def test_no_product_is_computed_twice(options):
    blocks = 6 * LENGTH * (4 * WIDTH**2 + 3 * WIDTH * INNER)
    head = 6 * LENGTH * WIDTH * 128
    assert llama(**options).matmul_flops_in_branches == pytest.approx(blocks + head, rel=1e-3)


def test_idle_shares_with_the_programs_own_costs():
    def idle(name, **options):
        costs = compiled_costs(llama(**options).compiled, RATES)
        return make_schedule(name, 4, 16).idle_share(costs[1])

    assert idle("1f1b") == pytest.approx(3 / 19, abs=0.01)
    assert idle("zero_bubble", pipeline_schedule="zero_bubble") < idle("1f1b") / 2


def test_a_large_head_takes_the_place_of_blocks():
    program = llama(vocab=50_000, axes=(("pipeline", 2),))  # as costly as two blocks
    first, last = map(sum, compiled_costs(program.compiled, RATES))
    assert 0.85 < first / last < 1.15


def test_gradients_cross_the_data_axis_once_and_weights_are_dealt_once():
    program = three_axes()
    activations = 64 * LENGTH * WIDTH  # far more than the tensor axis exchanges in one tick
    in_loop = [each for each in program.transfers if each.in_loop]
    assert max(each.size for each in in_loop) <= LENGTH * WIDTH
    assert sum(each.size for each in in_loop) < activations
    per_stage = (4 * WIDTH**2 + 3 * WIDTH * INNER + 2 * 128 * WIDTH) / 2
    assert program.elements("reduce-scatter", in_loop=False) == pytest.approx(
        per_stage / 2, rel=0.01
    )
    assert program.elements("all-to-all", dtype="bf16") == pytest.approx(per_stage, rel=0.01)


def test_each_transfer_overlaps_a_pass():
    [tick] = [
        body for body in three_axes().module.computations.values() if any(map(as_branch, body))
    ]
    events = [
        branch.kind if (branch := as_branch(each)) else each.opcode.rpartition("-")[2]
        for each in tick
        if (as_branch(each) and as_branch(each).segment == 1) or "permute" in each.opcode
    ]
    assert events == ["start", "F", "done", "start", "B", "done"]
