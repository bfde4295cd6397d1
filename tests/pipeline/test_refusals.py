"""What a pipeline cannot run is refused before anything is compiled."""

import functools

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import cai_jax as cai
from tests.parity import SGD, mesh_of
from tests.pipeline.models import Balance, Chain
from tests.toy_models import Mlp, squared_error, vector_batches


def lower(model_fn=Chain, loss_fn=squared_error, rows=16, **options):
    mesh, strategy = mesh_of(pipeline=4), cai.Strategy(**options)
    state = cai.abstract_state(model_fn, SGD, mesh, strategy)
    step, batch = cai.make_train_step(mesh, strategy, loss_fn), vector_batches(rows=rows)[0]
    step.lower(state, batch)
    return step.resolved_strategy(state, batch)


def with_two_stacks():
    model = Chain()
    model.other = Chain().blocks
    return model


def with_memory():
    model = Chain()
    model.memory = Balance(jnp.zeros(8))
    return model


def remembers(model, batch):
    x = model.blocks(model.first(batch["x"]) + model.memory[...])
    model.memory[...] = x.mean(0)
    return x


def loops(model, batch):
    return functools.reduce(lambda x, block: block(x), model.blocks, model.first(batch["x"]))


def prints(model, batch):
    jax.debug.print("{}", batch["x"])
    return model(batch["x"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model_fn": Mlp}, "this model has none"),
        ({"model_fn": with_two_stacks}, "blocks and other could be it; pass pipeline=False"),
        ({"model_fn": lambda: Chain(3)}, "3 blocks cannot fill pipeline=4"),
        ({"pipeline_chunks": 3}, "9 blocks cannot fill pipeline=4 x pipeline_chunks=3"),
        ({"microbatches": 5}, "16 rows does not divide"),
        ({"pipeline_schedule": "zb"}, "use one of '1f1b'"),
        ({"pipeline_schedule": ["F0+B0"]}, "rows are for pipeline=1, not 4"),
        ({"loss_fn": loops}, "loops over the blocks itself"),
        ({"loss_fn": nnx.remat(squared_error)}, "under remat"),
        ({"loss_fn": lambda m, b: m.blocks(m.blocks(m.first(b["x"])))}, "runs the Stack again"),
        ({"model_fn": with_memory, "loss_fn": remembers}, "memory is changed by one part"),
        ({"loss_fn": prints}, "cannot run jax.debug"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused_by_name(arguments, message):
    with pytest.raises(cai.UsageError, match=message):
        lower(**arguments)


@pytest.mark.parametrize(("rows", "microbatches"), [(16, 4), (6, 3)])
def test_by_default_the_microbatches_just_fill_the_pipeline(rows, microbatches):
    assert lower(rows=rows).microbatches == microbatches
