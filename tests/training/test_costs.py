import jax
import jax.numpy as jnp
import pytest

from cai_jax import hardware
from cai_jax.compilation import GPU_OPTIONS
from cai_jax.hardware import costs
from cai_jax.hardware.hlo import Module
from pallas_kernels import feed_forward, flash_attention

pytestmark = pytest.mark.h100

BF16, FP8 = jnp.bfloat16, jnp.float8_e4m3fn


def operations(function, *arrays, **options):
    sharding = jax.NamedSharding(jax.sharding.Mesh(hardware.virtual_h100s(1), ("x",)), jax.P())
    shapes = [jax.ShapeDtypeStruct(*array, sharding=sharding) for array in arrays]
    compiled = jax.jit(function, compiler_options=GPU_OPTIONS, **options).lower(*shapes).compile()
    return list(costs.operations(Module.parse(compiled.as_text())).values())


def flops(found, kind):
    return sum(each.runs * each.flops for each in found if each.kind == kind)


@pytest.mark.parametrize(("dtype", "peak"), [(BF16, 989e12), (FP8, 2 * 989e12)])
def test_a_matmul_in_a_loop_counts_once_a_trip_at_its_types_rate(dtype, peak):
    def products(stacked, b):
        return jax.lax.map(
            lambda a: jnp.einsum("ik,jk->ij", a, b, preferred_element_type=BF16), stacked
        )

    found = operations(products, ((5, 4096, 2048), dtype), ((8192, 2048), dtype))
    (matmul,) = (each for each in found if each.kind == "matmul")
    rates = hardware.rates(hardware.virtual_h100s(1)[0])
    assert matmul.floor(rates) == pytest.approx(5 * 2 * 4096 * 2048 * 8192 / peak)


def test_a_fusion_moves_only_the_slices_that_it_touches():
    def double_row(x, y, row):
        return jax.lax.dynamic_update_index_in_dim(y, 2 * x[row], row, 0)

    matrix = (64, 4096), jnp.float32
    found = operations(double_row, matrix, matrix, ((), jnp.uint32), donate_argnums=1)
    assert sum(each.bytes for each in found) == pytest.approx(2 * 4 * 4096, rel=0.01)


def test_a_convolution_costs_the_same_in_each_direction():
    def gradients(x, kernel):
        return jax.grad(lambda *a: (jax.lax.conv(*a, (1, 1), "SAME") ** 2).sum(), (0, 1))(x, kernel)

    found = operations(gradients, ((2, 8, 16, 16), BF16), ((32, 8, 3, 3), BF16))
    assert flops(found, "matmul") == 3 * 2 * (2 * 32 * 16 * 16) * (8 * 3 * 3)


@pytest.mark.parametrize("backend", ["cudnn", "mosaic"])
def test_causal_attention_is_seven_half_products(backend):
    @jax.named_scope("attention")
    def total(q, k, v):
        if backend == "cudnn":
            return jax.nn.dot_product_attention(
                q, k, v, is_causal=True, implementation=backend
            ).sum()
        mask = flash_attention.make_mask(2, 256, causal=True)
        return flash_attention.flash_attention(q, k, v, mask, scale=0.125)[0].sum()

    q, kv = ((2, 256, 4, 64), BF16), ((2, 256, 2, 64), BF16)
    found = operations(jax.grad(total, (0, 1, 2)), q, kv, kv)
    assert flops(found, "attention") == 7 * (2 * 4 * 256 * 256 * 64)


def test_a_gated_matmul_kernel_is_two_products():
    def gated(x, weight):
        return feed_forward.forward("silu", x, [weight] * 2, [None] * 2)

    found = operations(gated, ((256, 64), BF16), ((64, 128), BF16))
    assert flops(found, "matmul") == 2 * 2 * 256 * 64 * 128
