import functools

import numpy as np
import pytest

from pallas_kernels import _matmul_plan, grouped_matmul
from pallas_kernels.grouped_matmul import BAND
from tests.pallas_kernels.numerics import assert_sum_rounded_once, jitted, normal
from tests.pallas_kernels.tensor_cores import assert_well_compiled

pytestmark = pytest.mark.usefixtures("tensor_cores")


def all_three(x, dy, weights, groups):
    product = functools.partial(grouped_matmul.matmul, weights=weights, groups=groups)
    return product(x), product(dy, transposed=True), grouped_matmul.weight_gradient(x, dy, groups)


def check(run, sizes, inputs, outputs):
    groups = grouped_matmul.groups_of(np.array(sizes), sum(sizes) + BAND)
    starts, rows = np.array(groups.starts) * BAND, len(groups.of_band) * BAND
    x, dy = normal(0, (rows, inputs), "bfloat16"), normal(1, (rows, outputs), "bfloat16")
    x[starts[-1] :] = dy[starts[-1] :] = np.nan
    weights = normal(2, (len(sizes), inputs, outputs), "bfloat16")
    y, dx, d_weights = map(np.asarray, run(all_three, x, dy, weights, groups))

    x, dy, weights = (each.astype(np.float64) for each in (x, dy, weights))
    for group, own in enumerate(map(slice, starts, starts[1:])):
        assert own.stop - own.start >= sizes[group]
        assert_sum_rounded_once(y[own], x[own] @ weights[group])
        assert_sum_rounded_once(dx[own], dy[own] @ weights[group].T)
        assert_sum_rounded_once(d_weights[group], x[own].T @ dy[own])


def test_kernels_match_float64_when_one_block_takes_every_tile(run, monkeypatch):
    monkeypatch.setattr(_matmul_plan, "MULTIPROCESSORS", 2)
    check(run, [0, 257], 128, 128)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "inputs", "outputs"),
    [([3000, 0, 1, 700, 256], 1024, 1408), ([300] * 20, 384, 640), ([5000], 2048, 512)],
)
def test_kernels_match_float64_at_real_sizes(sizes, inputs, outputs):
    check(jitted, sizes, inputs, outputs)


@pytest.mark.h100
def test_compiles_for_h100_without_spills(compile_for_h100, tmp_path):
    def run(x, dy, weights, sizes):
        return all_three(x, dy, weights, grouped_matmul.groups_of(sizes, 8192 - 8 * BAND))

    shapes = (8192, 1024), (8192, 1408), (8, 1024, 1408)
    _, kernels = compile_for_h100(run, *((each, "bfloat16") for each in shapes), ((8,), "int32"))
    assert set(kernels) == {"matmul_grouped", "matmul_grouped_gradient"}
    assert_well_compiled(kernels, tmp_path)
