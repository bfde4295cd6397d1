import jax
from flax import nnx

import cai_jax as cai
from tests.pallas_kernels.numerics import normal
from tests.parity import assert_close


def ours(x, up):
    return cai.nn.swiglu(x, up), cai.nn.gelu(x), cai.nn.gelu(up, approximate=False)


def flax(x, up):
    return nnx.silu(x) * up, nnx.gelu(x), nnx.gelu(up, approximate=False)


def with_gradients(function):
    def call(x, up, dy):
        results, pull_back = jax.vjp(function, x, up)
        return results, pull_back((dy,) * 3)

    return jax.jit(call)


def test_matches_flax():
    arrays = [normal(seed, (2, 3, 99), "float32", deviation=2) for seed in range(3)]
    assert_close(with_gradients(ours)(*arrays), with_gradients(flax)(*arrays))
