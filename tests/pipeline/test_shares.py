"""What each stage holds and computes, in programs compiled for simulated devices."""

import math

import jax
import optax
import pytest
from flax import nnx

import cai_jax as cai
from cai_jax import hardware
from cai_jax.hardware.hlo import Module
from cai_jax.pipeline import compiled_costs
from cai_jax.pipeline.scopes import is_lockstep_loop
from tests.parity import mesh_of
from tests.pipeline.models import Residual

WIDTH = 256


class Net(nnx.Module):
    def __init__(self, outputs):
        rngs = nnx.Rngs(0)
        self.blocks = cai.Stack([Residual(rngs, WIDTH) for _ in range(4)])
        self.head = nnx.Linear(WIDTH, outputs, rngs=rngs)

    def loss(self, batch):
        return self.head(self.blocks(batch)) ** 2


def compiled(microbatches=2, rows=4, outputs=1, data=1, **options):
    mesh = mesh_of(pipeline=2, data=data)
    strategy = cai.Strategy(precision="fp32", microbatches=microbatches, **options)
    state = cai.abstract_state(lambda: Net(outputs), optax.sgd(0.1), mesh, strategy)
    batch = jax.ShapeDtypeStruct((microbatches * rows, WIDTH), "float32")
    return cai.make_train_step(mesh, strategy).lower(state, batch).compile()


def test_1f1b_grows_with_the_microbatches_in_neither_memory_nor_code():
    few, many = compiled(microbatches=8, rows=256), compiled(microbatches=64, rows=256)
    memory = [each.memory_analysis().temp_size_in_bytes for each in (few, many)]
    code = [len(Module.parse(each.as_text()).instructions) for each in (few, many)]
    assert memory[1] < 1.01 * memory[0]
    assert code[1] < 1.02 * code[0]


def test_a_large_head_takes_the_place_of_blocks():
    program = compiled(outputs=2 * WIDTH)  # as costly as two blocks
    first, last = map(sum, compiled_costs(program, hardware.Rates(1, math.inf)))
    assert 0.85 < first / last < 1.15


@pytest.mark.parametrize(("zero", "copies"), [(2, 1 + 1 / 4), (3, 1 / 4 + 1 / 4)])
def test_zero_splits_the_weights_and_sums_that_a_stage_holds_between_ticks(zero, copies):
    """Nor is a weight stashed, or a row added for the block whose input needs no gradient."""
    module = Module.parse(compiled(data=4, zero=zero).as_text())
    [ticks] = filter(is_lockstep_loop, module.instructions.values())
    held = sum(array.size for array in ticks.results)
    assert held == pytest.approx(2 * WIDTH**2 * copies, rel=0.2)
