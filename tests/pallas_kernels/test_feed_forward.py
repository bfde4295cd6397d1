import functools
import math

import jax
import numpy as np
import pytest

from pallas_kernels import _matmul_plan, activations, feed_forward
from tests.pallas_kernels.numerics import assert_sum_rounded_once, jitted, normal
from tests.pallas_kernels.tensor_cores import assert_well_compiled

pytestmark = pytest.mark.usefixtures("tensor_cores")


def exact_activation(kind, x):
    """The value and the slope in float64, from the textbook's definitions."""

    def function(x):
        if kind == "silu":
            return x / (1 + np.exp(-x))
        if kind == "gelu_tanh":
            return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
        return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2

    return function(x), (function(x + 1e-6) - function(x - 1e-6)) / 2e-6


def check(run, kind, rows, width, inner, dtype, has_bias):
    count = 2 if kind == "silu" else 1
    x, dy = (normal(seed, (rows, width), dtype) for seed in (0, 1))
    weights = [normal(2 + i, (width, inner), dtype, 2 / math.sqrt(width)) for i in range(count)]
    biases = [normal(4 + i, (inner,), dtype) if has_bias else None for i in range(count)]
    down = normal(6, (inner, width), dtype, 0.1)

    hidden, *inputs = run(functools.partial(feed_forward.forward, kind), x, weights, biases)
    again, *d_inputs = run(functools.partial(feed_forward.backward, kind), dy, down, inputs)

    x, dy, down, weights, biases, rounded = jax.tree.map(
        lambda each: np.asarray(each, np.float64), (x, dy, down, weights, biases, inputs)
    )
    first, *up = feed_forward.projections(x, weights, biases)
    expected = [exact_activation(kind, first)[0] * math.prod(up), first, *up]
    (value, slope), up, d_hidden = exact_activation(kind, rounded[0]), rounded[1:], dy @ down.T
    expected += [value * math.prod(up), d_hidden * slope * math.prod(up), d_hidden * value]
    for actual, wanted in zip([hidden, *inputs, again, *d_inputs], expected, strict=False):
        assert_sum_rounded_once(actual, wanted)


@pytest.mark.parametrize(
    ("kind", "rows", "width", "inner", "dtype", "has_bias"),
    [("silu", 136, 128, 256, "bfloat16", False), ("gelu_tanh", 8, 192, 640, "float16", True)],
)
def test_kernels_match_float64_when_two_blocks_take_every_tile(
    run, monkeypatch, kind, rows, width, inner, dtype, has_bias
):
    monkeypatch.setattr(_matmul_plan, "MULTIPROCESSORS", 2)
    check(run, kind, rows, width, inner, dtype, has_bias)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "rows", "width", "inner", "has_bias"),
    [
        ("silu", 4392, 2048, 1408, False),
        ("silu", 2000, 576, 1536, True),
        ("gelu_tanh", 4000, 768, 3072, True),
        ("gelu_exact", 1000, 64, 640, True),
    ],
)
def test_kernels_match_float64_at_real_sizes(kind, rows, width, inner, has_bias):
    check(jitted, kind, rows, width, inner, "bfloat16", has_bias)


@pytest.mark.parametrize("kind", ["silu", "gelu_tanh", "gelu_exact"])
def test_the_kernels_arithmetic_is_exact_to_fp32_and_finite_far_out(kind):
    x = np.concatenate([np.linspace(-30, 30, 601), [-1e4, 1e4]]).astype(np.float32)
    actual = jitted(functools.partial(activations.value_and_gradients, kind), np.ones_like(x), x)
    with np.errstate(over="ignore"):
        expected = exact_activation(kind, x.astype(np.float64))
    np.testing.assert_allclose(actual, expected, 5e-6, 5e-6, equal_nan=False)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(8, 64, 128), (5000, 8192, 640)])
def test_every_tile_gets_one_turn_of_one_block(monkeypatch, rows, depth, columns):
    plan = _matmul_plan.Plan.of(rows, depth, columns, 1, False, 0, 1)
    monkeypatch.setattr(_matmul_plan, "block_index", lambda: np.arange(plan.units, dtype=np.int32))
    locate = jax.vmap(lambda: plan.locate(0), axis_name="cluster", axis_size=2)
    places = np.ravel_multi_index(jax.jit(locate)(), (2 * plan.unit_rows, plan.unit_columns))
    np.testing.assert_array_equal(np.sort(places, axis=None), np.arange(2 * plan.units))


@pytest.mark.parametrize(
    ("rows", "weight", "dtype", "reason"),
    [
        (8, (64, 128), "float32", "float32 is not"),
        (12, (64, 128), "bfloat16", "12 rows are not a multiple of 8"),
        (8, (64, 192), "bfloat16", "192 outputs are not a multiple of 128"),
        (8, (128, 128), "bfloat16", r"needs bfloat16 of shape \(64, 128\)"),
    ],
)
def test_unsupported_input_is_refused_with_its_reason(rows, weight, dtype, reason):
    with pytest.raises(ValueError, match=reason):
        feed_forward.forward("silu", np.ones((rows, 64), dtype), [np.ones(weight, dtype)], [None])


@pytest.mark.h100
def test_compiles_for_h100_without_spills(compile_for_h100, tmp_path):
    def both_ways(x, weight, down):
        _, *inputs = feed_forward.forward("silu", x, [weight] * 2, [None] * 2)
        return feed_forward.backward("silu", x, down, inputs)

    shapes = (16000, 2048), (2048, 8192), (8192, 2048)
    _, kernels = compile_for_h100(both_ways, *((shape, "bfloat16") for shape in shapes))
    assert set(kernels) == {"matmul_silu_forward", "matmul_silu_backward"}
    assert_well_compiled(kernels, tmp_path)
