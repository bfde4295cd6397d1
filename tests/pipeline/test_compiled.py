"""What a pipeline's program holds, compiled for H100s."""

import functools

import jax
import optax
import pytest

import cai_jax as cai
from cai_jax import hardware
from cai_jax.pipeline import compiled_costs, make_schedule
from cai_jax.pipeline.scopes import as_branch
from tests.compiled import H100Program

pytestmark = pytest.mark.h100

LENGTH, WIDTH, INNER = 2048, 2048, 5632
RATES = hardware.Rates(989e12, 3.35e12)


def llama(axes, **options):
    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_attention_heads": 16}
    model_fn = cai.from_config(
        "llama2-7b", num_hidden_layers=2, vocab_size=128, num_key_value_heads=16, **sizes
    )
    batch = {"input_ids": jax.ShapeDtypeStruct((4 * axes.get("data", 1), LENGTH), "int32")}
    options |= {"optimizer": optax.sgd(0.1), "microbatches": 4, "remat": "none"}
    return H100Program(model_fn, batch, axes, **options)


@functools.cache
def three_axes():
    return llama({"pipeline": 2, "data": 2, "tensor": 2})


@functools.cache
def zero_bubble():
    return llama({"pipeline": 2}, pipeline_schedule="zero_bubble")


@pytest.mark.parametrize(("program", "ranks"), [(three_axes, 2), (zero_bubble, 1)])
def test_no_product_is_computed_twice(program, ranks):
    block = 6 * LENGTH * (4 * WIDTH**2 + 3 * WIDTH * INNER) / ranks
    head = 6 * LENGTH * WIDTH * 128  # each rank's columns are padded to as many
    assert program().matmul_flops_in_branches == pytest.approx(block + head, rel=1e-3)


def test_idle_shares_with_the_programs_own_costs():
    def idle(name, program):
        return make_schedule(name, 4, 16).idle_share(compiled_costs(program.compiled, RATES)[0])

    assert idle("1f1b", three_axes()) == pytest.approx(3 / 19, abs=0.01)
    assert idle("zero_bubble", zero_bubble()) < idle("1f1b", zero_bubble()) / 2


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
