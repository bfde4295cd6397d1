import functools

import jax
import numpy as np
import pytest

from pallas_kernels import norm
from tests.pallas_kernels.numerics import DTYPES, assert_rounded_once, jitted, normal

EPSILON = 1e-5
REAL_WIDTHS = [576, 768, 1536, 2048, 3072, 4096, 8192]
REGISTERS_PER_MULTIPROCESSOR = 65536

either_norm = pytest.mark.parametrize("centred", [False, True], ids=["rms", "layer"])


def kernels(x, update, scale, bias, dy, dstream):
    stream, y = norm.forward(x, update, scale, bias, EPSILON)
    return stream, y, *norm.backward(stream, scale, bias, dy, dstream, EPSILON)


def reference(x, update, scale, bias, dy, dstream):
    y, pull_back = jax.vjp(functools.partial(norm.reference, epsilon=EPSILON), x, scale, bias)
    return x, y, *pull_back(dy)


def exact(x, update, scale, bias, dy, dstream):
    def mean(values):
        return values.mean(-1, keepdims=True)

    def column_sums(values):
        return values.reshape(-1, scale.size).sum(0)

    stream = (x if update is None else x + update).astype(np.float64)
    dy, centred = dy.astype(np.float64), bias is not None
    deviations = stream - centred * mean(stream)
    rms = np.sqrt(mean(deviations**2) + EPSILON)
    dx = dy * scale / rms - deviations * mean(dy * scale * deviations) / rms**3
    dx += (0 if dstream is None else dstream) - centred * mean(dx)
    y = deviations / rms * scale + (bias if centred else 0)
    return stream, y, dx, column_sums(dy * deviations / rms), column_sums(dy) if centred else None


def check(run, shape, dtype, centred, *, adds=True, function=kernels, deviation=1.0):
    x, dy = normal(0, shape, dtype, deviation), normal(1, shape, dtype)
    update, dstream = (normal(seed, shape, dtype) if adds else None for seed in (2, 3))
    scale, bias = (normal(seed, shape[-1], "float32") for seed in (4, 5))
    arguments = x, update, scale, bias if centred else None, dy, dstream
    results, expected = jax.tree.leaves(run(function, *arguments)), exact(*arguments)
    assert len(results) == 4 + centred
    for each in zip(results, expected, [dtype] * 3 + ["float32"] * 2, strict=False):
        assert_rounded_once(*each)


@either_norm
@pytest.mark.parametrize("dtype", DTYPES)
def test_reference_matches_float64(dtype, centred):
    check(jitted, (3, 5, 100), dtype, centred, adds=False, function=reference)


@pytest.mark.parametrize(
    ("shape", "dtype", "centred", "adds"),
    [
        ((32,), "bfloat16", True, False),
        ((7, 576), "bfloat16", False, True),
        ((2, 3, 768), "float16", True, True),
        ((3, 2880), "bfloat16", False, False),
        ((2, 4096), "float32", False, True),
    ],
    ids=str,
)
def test_kernels_match_float64_on_ragged_shapes(run, shape, dtype, centred, adds):
    check(run, shape, dtype, centred, adds=adds)


@pytest.mark.parametrize("deviation", [0.0, 1e-3, 1e3])
def test_fp16_rows_whose_squares_vanish_or_overflow(run, deviation):
    check(run, (4, 128), "float16", False, adds=False, deviation=deviation)


@pytest.mark.parametrize("shape", [(20, 576), (3, 8192)], ids=["registers", "shared-memory"])
def test_sums_of_blocks_that_take_unequal_numbers_of_tiles(run, monkeypatch, shape):
    monkeypatch.setattr(norm, "MULTIPROCESSORS", 1)
    check(run, shape, "bfloat16", True)


@pytest.mark.gpu
@either_norm
@pytest.mark.parametrize("shape", [*((1028, w) for w in REAL_WIDTHS), (4099, 576)], ids=str)
def test_kernels_match_float64_at_real_sizes(shape, centred):
    check(jitted, shape, "bfloat16", centred)


@pytest.mark.parametrize(
    ("shape", "dtype", "reason"),
    [
        ((4, 100), "bfloat16", "not a multiple of 32"),
        ((4, 8320), "bfloat16", "does not fit the registers"),
        ((4, 2080), "bfloat16", "does not fit the registers"),
        ((0, 128), "bfloat16", "no rows"),
        ((4, 128), "int32", "int32 is not"),
    ],
)
def test_unsupported_input_is_refused_with_its_reason(shape, dtype, reason):
    assert reason in norm.unsupported(shape, dtype)
    with pytest.raises(ValueError, match=reason):
        norm.forward(np.ones(shape, dtype), None, np.ones(shape[-1], dtype), None, EPSILON)


def test_operands_of_another_shape_are_refused():
    x = np.ones((4, 128), np.float32)
    with pytest.raises(ValueError, match=r"bias has shape \(64,\)"):
        norm.forward(x, None, x[0], x[0, :64], EPSILON)
    with pytest.raises(ValueError, match=r"update is float32 of shape \(2, 128\)"):
        norm.forward(x, x[:2], x[0], None, EPSILON)


@pytest.mark.h100
@pytest.mark.parametrize(
    ("rows", "width", "dtype", "centred"),
    [
        (32767, 576, "bfloat16", False),
        (32768, 768, "bfloat16", True),
        (32766, 1536, "float16", True),
        (32768, 2048, "bfloat16", False),
        (32768, 3072, "bfloat16", False),
        (32768, 4096, "bfloat16", False),
        (32768, 8192, "bfloat16", True),
        (32768, 8192, "float32", False),
    ],
)
def test_compiles_for_h100_without_spills_or_copies(compile_for_h100, rows, width, dtype, centred):
    def step(x, update, scale, bias, dy, dstream):
        return kernels(x, update, scale, bias if centred else None, dy, dstream)

    x, weight = ((rows, width), dtype), ((width,), dtype)
    program, assembled = compile_for_h100(step, x, x, weight, weight, x, x)

    name = "layer_norm" if centred else "rms_norm"
    assert set(assembled) == {f"{name}_forward", f"{name}_backward"}
    assert [kernel.spilled_bytes for kernel in assembled.values()] == [0, 0]
    assert program.memory_analysis().temp_size_in_bytes < rows * width / 2
    resident = norm._resident_backward_blocks(norm._Tile.of(jax.ShapeDtypeStruct(*x)), centred)
    assert resident * 128 * assembled[f"{name}_backward"].registers <= REGISTERS_PER_MULTIPROCESSOR
    if width >= 768:
        assert all("ld.v4.b32" in kernel.ptx for kernel in assembled.values())
