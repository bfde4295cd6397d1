import jax
import jax.numpy as jnp
import pytest

import cai_jax as cai
from tests.pallas_kernels.numerics import normal
from tests.parity import assert_close


def ours(x, angles):
    return cai.nn.rotate(x, jnp.cos(angles), jnp.sin(angles))


def complex_product(x, angles):
    turned = jax.lax.complex(*jnp.split(x, 2, axis=-1)) * jnp.exp(1j * angles[:, :, None])
    return jnp.concatenate([turned.real, turned.imag], axis=-1)


@pytest.mark.parametrize("angle_rows", [1, 2])
def test_is_a_complex_product(angle_rows):
    def with_gradients(function):
        return jax.jit(jax.value_and_grad(lambda *a: (jnp.sin(function(*a)) ** 2).sum(), (0, 1)))

    arrays = normal(0, (2, 17, 3, 16), "float32"), normal(1, (angle_rows, 17, 8), "float32")
    assert_close(with_gradients(ours)(*arrays), with_gradients(complex_product)(*arrays))


def test_angles_of_another_shape_are_refused():
    with pytest.raises(cai.UsageError, match=r"cos and sin must be \(2, 5, 4\) or \(1, 5, 4\)"):
        ours(jnp.ones((2, 5, 3, 8)), jnp.ones((5, 4)))
