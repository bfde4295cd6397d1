import numpy as np
import pytest

from pallas_kernels import exponentials
from tests.pallas_kernels.numerics import jitted, normal
from tests.pallas_kernels.tensor_cores import assert_well_compiled

pytestmark = pytest.mark.usefixtures("tensor_cores")


def check(run, function, rows, width, columns, deviation, dtype="bfloat16"):
    """Returns by how much the shifts were raised."""
    states, table = normal(0, (rows, width), dtype), normal(1, (columns, width), dtype, deviation)
    valid, labels = columns - 47, np.random.default_rng(0).integers(columns - 47, size=rows)
    logits = states.astype(np.float64) @ table[:valid].astype(np.float64).T
    some_logits = logits[np.arange(rows), labels].astype(np.float32)
    labels[:3] = -100, valid, valid - 1
    table[valid:] = np.nan

    results = run(function, states, table, np.int32(valid), labels.astype(np.int32), some_logits)

    values, sums, shifts = (np.asarray(each, np.float64) for each in results)
    exact = np.exp(logits - shifts[:, None]) * (np.arange(valid) != labels[:, None])
    # Half a unit of the stored type, and the error of a logit's sum in fp32.
    of_logits = 2e-6 * abs(logits).max() + 1e-6
    of_type = 2**-8 if dtype == "bfloat16" else 0
    np.testing.assert_allclose(
        values[:, :valid], exact, of_type + of_logits, 2e-38, equal_nan=False
    )
    np.testing.assert_allclose(sums, exact.sum(1), of_logits, 1e-30, equal_nan=False)
    assert not values[:, valid:].any() and values.max() < 1e27
    return shifts - some_logits


def test_reference_matches_float64():
    check(jitted, exponentials.reference, 5, 16, 100, 9.0, "float32")


@pytest.mark.parametrize("deviation", [0.3, 3.0], ids=["in-range", "overflowing"])
def test_kernel_matches_float64_and_raises_only_the_shifts_that_overflow(run, deviation):
    raised = check(run, exponentials.exponentials, 24, 64, 128, deviation)
    assert not raised.all() and raised.any() == (deviation > 1)


@pytest.mark.gpu
@pytest.mark.parametrize("deviation", [0.1, 0.6], ids=["in-range", "overflowing"])
def test_kernel_matches_float64_at_a_real_size(deviation):
    raised = check(jitted, exponentials.exponentials, 1000, 768, 50304, deviation)
    assert raised.any() == (deviation > 0.5)


@pytest.mark.h100
def test_compiles_for_h100_without_spills_or_a_second_array(compile_for_h100, tmp_path):
    matrices = [((rows, 2048), "bfloat16") for rows in (4096, 128256)]
    per_row = ((), "int32"), ((4096,), "int32"), ((4096,), "float32")
    program, kernels = compile_for_h100(exponentials.exponentials, *matrices, *per_row)
    assert_well_compiled(kernels, tmp_path)
    assert program.memory_analysis().temp_size_in_bytes < 4096 * 128256 / 10
