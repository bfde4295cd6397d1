"""No stage waits for a collective that another one skips."""

import functools

import jax
import jax.numpy as jnp
import pytest

import cai_jax as cai
from cai_jax import programs
from cai_jax.pipeline.deadlock import segments_with_permutes
from tests.parity import SGD, assert_parity, mesh_of
from tests.pipeline.models import Chain, FusedBlock
from tests.toy_models import squared_error, vector_batches

BATCHES = vector_batches(rows=24)
TICK = "jit(step)/pipeline/shard_map/lockstep/while"
BRANCH = f"{TICK}/body/forward_pass/segment_3_of_parts_0/cond"
PERMUTE = "collective-permute-start(%x), source_target_pairs={{0,1},{4,5}}"
CONDITIONAL = "conditional(%x), branch_computations={%inner}"
MESH = "mesh['pipeline'=2,'data'=2,'tensor'=2]"


def unsafe_segments(collective, control=CONDITIONAL, scope=BRANCH):
    text = f"""
%inner () -> f32[] {{
  ROOT %collective = f32[] {collective}
}}
ENTRY %main () -> f32[] {{
  ROOT %control = f32[] {control}, metadata={{op_name="{scope}"}}
}}"""
    with jax.set_mesh(mesh_of(pipeline=2, data=2, tensor=2)):
        return segments_with_permutes(text)


@pytest.mark.parametrize(
    ("within_a_stage", "across_stages"),
    [
        ("{{0,2},{1,3},{4,6},{5,7}}", "{{0,4},{1,5},{2,6},{3,7}}"),
        ("[2,4]<=[8]", "[1,8]<=[8]"),
        ("[4,2]<=[2,2,2]T(0,2,1)", "[4,2]<=[2,4]T(1,0)"),
        (f"{MESH} {{'tensor','data'}}", f"{MESH} {{'pipeline'}}"),
        ("{{0},{1},{2},{3},{4},{5},{6},{7}}", "a notation to come"),
    ],
)
def test_a_branch_may_hold_only_its_own_stages_collectives(within_a_stage, across_stages):
    assert unsafe_segments(f"all-reduce(%x), replica_groups={within_a_stage}") == set()
    assert unsafe_segments(f"all-reduce(%x), replica_groups={across_stages}") == {3}


@pytest.mark.parametrize(
    ("control", "scope"),
    [
        (CONDITIONAL, ""),
        (CONDITIONAL, f"{TICK}/body/renamed"),
        ("while(%x), condition=%inner", f"{TICK}/body/while"),
    ],
)
def test_a_permute_under_unknown_control_is_refused(control, scope):
    with pytest.raises(cai.UsageError, match="would hang a pipeline"):
        unsafe_segments(PERMUTE, control, scope)


def test_all_stages_agree_on_the_ticks_and_in_the_optimizer():
    assert unsafe_segments(PERMUTE, "while(%x), body=%inner", TICK) == set()
    assert unsafe_segments(PERMUTE, CONDITIONAL, "jit(step)/optimizer/cond") == set()


def test_a_segment_that_would_hang_runs_on_every_stage(monkeypatch):
    found = []
    monkeypatch.setattr(
        programs,
        "segments_with_permutes",
        lambda text: found.append(segments_with_permutes(text)) or found[-1],
    )
    model_fn = functools.partial(Chain, 2, lambda rngs, _: FusedBlock(rngs))
    rules = {r"up\.kernel": (None, "tensor"), r"down\.kernel": ("tensor", None)}
    options = {"pipeline_schedule": "zero_bubble", "microbatches": 2, "sharding_rules": rules}
    assert_parity(model_fn, squared_error, BATCHES, mesh_of(pipeline=2, tensor=2), **options)
    assert found[0]


def test_the_models_own_branch_that_would_hang_is_refused_in_evaluation_too():
    def loss_fn(model, batch):
        x = model(batch["x"])
        return jax.lax.cond(x[0, 0] > 0, lambda x: jnp.roll(x, 1, 0), jnp.sin, x) * batch["y"]

    mesh, strategy = mesh_of(pipeline=2, data=2), cai.Strategy(precision="fp32")
    state = cai.abstract_state(functools.partial(Chain, 2), SGD, mesh, strategy)
    with pytest.raises(cai.UsageError, match=r"Use jnp\.where"):
        cai.make_eval_step(mesh, strategy, loss_fn).lower(state, BATCHES[0])
