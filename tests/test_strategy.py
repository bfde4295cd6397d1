import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import P

from cai_jax import Kernels, LossScale, Strategy, UsageError


@given(
    zero=st.integers(0, 3),
    microbatches=st.none() | st.integers(1, 64),
    rules=st.dictionaries(
        st.sampled_from([r"up\.kernel", 'a"b', r"\d+$"]),
        st.sampled_from([P(), P(None, "tensor"), ("tensor", None)]),
    ),
    initial=st.floats(1, 1e6),
    attention=st.sampled_from(["auto", "xla"]),
)
def test_round_trip_through_toml(zero, microbatches, rules, initial, attention):
    strategy = Strategy(
        zero=zero,
        precision="fp16",
        microbatches=microbatches,
        sharding_rules=rules,
        loss_scale=LossScale(initial=initial),
        kernels=Kernels(attention=attention, loss_chunk=microbatches),
        xla_options={"xla_b": True, "xla_a": 3},
    )
    restored = Strategy.from_toml(strategy.to_toml())
    assert restored == strategy and hash(restored) == hash(strategy)


def test_a_strategy_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Strategy().zero = 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("zero = 4", "one of 0, 1, 2, 3"),
        ("zero = true", "one of 0, 1, 2, 3"),
        ("precision = 'half'", "'bf16'"),
        ("microbatches = 0", "at least 1"),
        ("microbatches = 2.0", "whole number"),
        ("zer0 = 1", "no 'zer0'; it has zero"),
        ("zero =", "not valid TOML"),
        ("tensor_depth = 2", 'only with tensor_mode="2.5d"'),
        ("offload_dir = 'scratch'", 'needs offload="optimizer"'),
        ("disk_share = 0.5", "needs an offload_dir"),
        ("memory_budget_gib = -1", "a positive number"),
        ("remat_share = 0.5", 'needs remat="selective"'),
        ("xla_options = 'fast'", "must map names"),
        ("kernels.attention_tiles = 'wide'", 'attention="mosaic"'),
        ("kernels = 'xla'", "cai.Kernels"),
        ("kernels.attention = 'triton'", "'cudnn'"),
        ("loss_scale.initial = 4", 'precision="fp16"'),
        ("loss_scale.minimum = 1e9", "minimum <= initial"),
        ("loss_scale.backoff_factor = 2", "backoff_factor < 1"),
        ("sharding_rules.'(' = ['tensor']", "regular expressions"),
        ("sharding_rules.up = ['data']", "`zero` splits over 'data'"),
        ("sharding_rules.up = 'tensor'", "None for each dimension"),
    ],
)
def test_a_bad_setting_is_named(text, message):
    with pytest.raises(UsageError, match=message):
        Strategy.from_toml(text)
