import functools

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import quantize
from tests.pallas_kernels.numerics import jitted, normal

pytestmark = pytest.mark.usefixtures("tensor_cores")

SCALES = np.float32([2.0**-6, 2.0**-14])  # the second result is clipped


def product_and_sum(a, b):
    return a * b, a + b


def check(run, shape, dtype):
    inputs = [normal(seed, shape, "bfloat16") for seed in (0, 1)]
    function = functools.partial(quantize.quantize, product_and_sum, dtype=dtype)
    results, limit = run(function, inputs, SCALES), float(jnp.finfo(dtype).max)
    exact = product_and_sum(*(each.astype(np.float32) for each in inputs))
    for copies, wide, scale in zip(results, exact, SCALES, strict=True):
        assert copies.largest == abs(wide / scale).max()
        wide = np.clip(wide / scale, -limit, limit)
        rounded = wide.astype(jnp.bfloat16).astype(dtype).astype(np.float32)
        np.testing.assert_array_equal(np.float32(copies.values), rounded)
        np.testing.assert_array_equal(np.float32(copies.transposed), rounded.T)
    assert results[1].largest > limit


def test_both_copies_are_the_rounded_results(run):
    check(run, (128, 128), jnp.float8_e5m2)


@pytest.mark.gpu
def test_both_copies_are_the_rounded_results_at_a_real_size():
    check(jitted, (4096, 1536), jnp.float8_e4m3fn)


def test_ragged_input_is_refused():
    with pytest.raises(ValueError, match="not both multiples of 64"):
        check(jitted, (64, 100), jnp.float8_e5m2)
