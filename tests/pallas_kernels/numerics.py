import jax
import jax.numpy as jnp
import numpy as np

DTYPES = ["bfloat16", "float16", "float32"]


def normal(seed, shape, dtype, deviation=1.0):
    values = np.random.default_rng(seed).standard_normal(shape, np.float32) * deviation
    return values.astype(jnp.dtype(dtype))


def assert_rounded_once(actual, exact, dtype):
    """`actual` is the float64 result up to fp32 arithmetic and one rounding to `dtype`."""
    assert (actual.shape, actual.dtype) == (exact.shape, jnp.dtype(dtype))
    precision = jnp.finfo(dtype)
    largest = np.abs(exact[np.isfinite(exact)]).max(initial=0)
    np.testing.assert_allclose(
        np.asarray(actual, np.float64),
        exact,
        rtol=float(precision.eps) / 2 + 1e-5,
        atol=1e-6 * largest + float(precision.smallest_subnormal),
        equal_nan=False,
    )


def jitted(function, *arguments):
    """In place of the `run` fixture, for references and for tests that need a card."""
    return jax.jit(function)(*arguments)


def assert_sum_rounded_once(actual, exact):
    """For results of long sums in fp32: only the largest has its full relative precision."""
    assert actual.shape == exact.shape
    tolerance = float(jnp.finfo(actual.dtype).eps) / 2 + 1e-5
    actual = np.asarray(actual, np.float64)
    np.testing.assert_allclose(actual, exact, tolerance, 1e-5 * abs(exact).max(), equal_nan=False)
