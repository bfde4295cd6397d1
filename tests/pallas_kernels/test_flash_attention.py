import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.flash_attention import (
    TILES,
    Tiles,
    _forward,
    _walk,
    backward,
    flash_attention,
    forward,
    make_mask,
    reference,
    unsupported,
)
from tests.pallas_kernels.numerics import normal
from tests.pallas_kernels.tensor_cores import assert_well_compiled

pytestmark = pytest.mark.usefixtures("tensor_cores")

SCALE = 0.11


def documents_of(*rows):
    """Document numbers, from each row's document lengths."""
    return np.stack([np.repeat(np.arange(len(lengths)), lengths) for lengths in rows])


def visibility(batch, length, *, causal, window=None, documents=None):
    query, key = np.arange(length)[:, None], np.arange(length)
    visible = np.ones((batch, length, length), bool)
    if causal:
        visible &= key <= query
    if window is not None:
        visible &= abs(query - key) < window
    if documents is not None:
        visible &= documents[:, :, None] == documents[:, None, :]
    return visible


def inputs(batch, length, heads, kv_heads, head_dim, dtype="bfloat16", kv_length=None):
    """q, k, v and the gradients of the output and of the log-sum-exp."""
    q_shape = batch, length, heads, head_dim
    k_shape = batch, kv_length or length, kv_heads, head_dim
    shapes = q_shape, k_shape, k_shape, q_shape
    arrays = [normal(seed, shape, dtype) for seed, shape in enumerate(shapes)]
    return *arrays, normal(4, (batch, heads, length), "float32")


def value_and_gradients(attention, mask, q, k, v, d_output, d_lse):
    results, pull_back = jax.vjp(lambda *qkv: attention(*qkv, mask, scale=SCALE), q, k, v)
    return *results, *pull_back((d_output, d_lse))


def exact(visible, q, k, v, d_output, d_lse):
    """Output, lse, dq, dk and dv in float64."""
    group = q.shape[2] // k.shape[2]
    q, k, v, d_output = (each.astype(np.float64).swapaxes(1, 2) for each in (q, k, v, d_output))
    k, v = k.repeat(group, axis=1), v.repeat(group, axis=1)
    weights = np.exp(q @ k.mT * SCALE) * visible[:, None]
    total = weights.sum(-1)
    weights /= np.where(total > 0, total, 1)[..., None]
    lse = np.log(total, out=np.full_like(total, -np.inf), where=total > 0)
    d_weights = d_output @ v.mT
    d_scores = weights * (d_weights - ((weights * d_weights).sum(-1) - d_lse)[..., None]) * SCALE
    dk, dv = (
        each.reshape(len(k), -1, group, *k.shape[2:]).sum(2).swapaxes(1, 2)
        for each in (d_scores.mT @ q, weights.mT @ d_output)
    )
    return (weights @ v).swapaxes(1, 2), lse, (d_scores @ k).swapaxes(1, 2), dk, dv


def assert_matches(results, expected, dtype):
    """Each result has passed through about two roundings to `dtype`, of half an epsilon at most."""
    epsilon = max(float(jnp.finfo(dtype).eps), 1e-6)
    names = ["output", "lse", "dq", "dk", "dv"][: len(results)]
    for name, actual, wanted in zip(names, results, expected, strict=False):
        assert (actual.shape, actual.dtype) == (wanted.shape, "float32" if name == "lse" else dtype)
        actual = np.asarray(actual, np.float64)
        tolerance = 2e-5 if name == "lse" else epsilon * abs(wanted).max()
        np.testing.assert_allclose(actual, wanted, 0, tolerance, equal_nan=False, err_msg=name)
        if name != "lse":
            assert np.linalg.norm(actual - wanted) <= epsilon / 2 * np.linalg.norm(wanted), name


def check(run, mask, visible, arrays):
    results = run(compiled_once(flash_attention), mask, *arrays)
    assert_matches(results, exact(visible, *arrays), arrays[0].dtype)
    return results


@functools.cache
def compiled_once(attention):
    """A mask is data, so tests of one shape share a program."""
    return jax.jit(functools.partial(value_and_gradients, attention))


LENGTH = 264  # two tiles and a sliver
GROUPED = 1, LENGTH, 2, 1, 64
DOCUMENTS = documents_of([128, 1, 90, 45])
MASKS = {
    "full": {"causal": False},
    "causal": {"causal": True},
    "window": {"causal": False, "window": 140},
    "packed": {"causal": False, "documents": DOCUMENTS},
    "all": {"causal": True, "window": 50, "documents": DOCUMENTS},
}


@pytest.mark.parametrize("options", [*MASKS.values(), {"causal": True, "window": 1}])
def test_both_sides_of_a_mask_and_of_its_blocks_follow_the_definition(options):
    mask, visible = make_mask(1, LENGTH, **options), visibility(1, LENGTH, **options)
    for part, wanted in (
        (mask, visible),
        (mask.block(100, 70, 30, 120), visible[:, 100:170, 30:150]),
    ):
        _, length, kv_length = wanted.shape
        np.testing.assert_array_equal(part.keys_of_query.dense(kv_length), wanted)
        np.testing.assert_array_equal(part.queries_of_key.dense(length), wanted.mT)


@pytest.mark.parametrize("options", MASKS.values(), ids=MASKS)
def test_tile_ranges_are_exactly_the_touched_and_the_full_tiles(options):
    ranges = np.asarray(make_mask(1, LENGTH, **options).keys_of_query.tile_ranges(48, 16))[0]
    tiles = np.pad(visibility(1, LENGTH, **options)[0], [(0, 24), (0, 8)]).reshape(6, 48, 17, 16)
    first, end, first_full, end_full = ranges.T[..., None]
    index = np.arange(17)
    np.testing.assert_array_equal((first <= index) & (index < end), tiles.any((1, 3)))
    np.testing.assert_array_equal((first_full <= index) & (index < end_full), tiles.all((1, 3)))


def test_reference_matches_float64_with_queries_that_see_nothing():
    options = {"causal": True, "window": 9, "documents": documents_of([30, 10], [5, 35])}
    mask = make_mask(2, 40, **options).block(0, 33, 4, 20)
    arrays = inputs(2, 33, 6, 2, 24, "float32", kv_length=20)
    with jax.default_matmul_precision("highest"):
        results = compiled_once(reference)(mask, *arrays)
    assert_matches(results, exact(visibility(2, 40, **options)[:, :33, 4:24], *arrays), "float32")


@pytest.mark.parametrize("options", MASKS.values(), ids=MASKS)
def test_kernels_match_float64_under_each_mask(run, options):
    check(run, make_mask(1, LENGTH, **options), visibility(1, LENGTH, **options), inputs(*GROUPED))


def test_wide_fp16_heads_and_odd_unequal_lengths(run):
    options = {"causal": True, "documents": documents_of([150, 150], [20, 280])}
    mask = make_mask(2, 300, **options).block(100, 131, 0, 197)
    arrays = inputs(2, 131, 1, 1, 128, "float16", kv_length=197)
    check(run, mask, visibility(2, 300, **options)[:, 100:231, :197], arrays)


@pytest.mark.parametrize("key_offset", [150, LENGTH], ids=["some", "all"])
def test_queries_that_see_nothing_get_zeros_and_minus_infinity(run, key_offset):
    mask = make_mask(1, 2 * LENGTH, causal=True).block(0, LENGTH, key_offset, LENGTH)
    visible = visibility(1, 2 * LENGTH, causal=True)[:, :LENGTH, key_offset : key_offset + LENGTH]
    output, lse, dq, _, _ = check(run, mask, visible, inputs(*GROUPED))
    assert np.all(np.asarray(lse)[..., :key_offset] == -np.inf)
    assert not np.asarray(output)[:, :key_offset].any() and not np.asarray(dq)[:, :key_offset].any()


@pytest.mark.parametrize(
    ("tiles", "head_dim"),
    [(TILES["tall"], 128), (Tiles(stages=2, take_turns=False), 64)],
    ids=["tall", "shallow"],
)
def test_blocks_that_take_several_heads_with_other_tiles(run, monkeypatch, tiles, head_dim):
    monkeypatch.setattr(_forward, "_FEWEST_WAVES", 1)
    monkeypatch.setattr(_forward, "MULTIPROCESSORS", 1)
    arrays = inputs(1, 392, 2, 2, head_dim)
    mask = make_mask(1, 600, causal=True).block(0, 392, 200, 392)
    results = run(functools.partial(forward, scale=SCALE, tiles=tiles), *arrays[:3], mask)
    visible = visibility(1, 600, causal=True)[:, :392, 200:592]
    assert_matches(results, exact(visible, *arrays), "bfloat16")


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 5, 7), (4, 9, 32), (7, 12, 100), (1, 3, 512)])
def test_every_tile_of_every_head_gets_one_block(monkeypatch, shape):
    monkeypatch.setattr(_walk, "block_index", lambda: jnp.arange(np.prod(shape)))
    places = np.ravel_multi_index(jax.jit(lambda: _walk.locate_block(*shape))(), shape)
    np.testing.assert_array_equal(np.sort(places), np.arange(np.prod(shape)))


def test_scores_far_beyond_the_range_of_exp(run):
    q, k, v, d_output, d_lse = inputs(*GROUPED)
    q[..., 0], k[..., 0] = 0, 32
    expected = exact(visibility(1, LENGTH, causal=True), q, k, v, d_output, d_lse)
    q[..., 0] = -32  # moves every score by the same -113, which only the log-sum-exp shows
    mask = make_mask(1, LENGTH, causal=True)
    output, lse, *gradients = run(compiled_once(flash_attention), mask, q, k, v, d_output, d_lse)
    assert_matches([output], expected, "bfloat16")
    np.testing.assert_allclose(lse, expected[1] - 32 * 32 * SCALE, rtol=2e-6)
    assert all(np.isfinite(np.asarray(each, np.float32)).all() for each in gradients)


def test_changing_one_document_leaves_the_others_alone(run):
    mask, arrays = make_mask(1, LENGTH, **MASKS["packed"]), inputs(*GROUPED)
    changed = DOCUMENTS[0] == 2
    before = run(compiled_once(flash_attention), mask, *arrays)
    for array in arrays[:4]:
        array[:, changed] *= -3
    after = run(compiled_once(flash_attention), mask, *arrays)
    for index in 0, 3, 4:  # dq is summed in no fixed order
        old, new = np.asarray(before[index], np.float32), np.asarray(after[index], np.float32)
        np.testing.assert_array_equal(old[:, ~changed], new[:, ~changed])
        assert (old[:, changed] != new[:, changed]).mean() > 0.9


@pytest.mark.parametrize("run", ["interpreter"], indirect=True)
def test_empty_tiles_cost_no_matmul(run, tensor_cores):
    tensor_cores.started.clear()
    run(compiled_once(flash_attention), make_mask(1, LENGTH, **MASKS["all"]), *inputs(*GROUPED))
    tiles, heads, warpgroups, matmuls = 4, 2, 2, 2 + 5  # four of the nine tiles hold something
    blocks = 3  # each drops one product, of the step before its first
    assert tensor_cores.started.total() == (tiles * heads * matmuls + blocks) * warpgroups


@pytest.mark.gpu
@pytest.mark.parametrize("tiles", TILES)
@pytest.mark.parametrize("shape", [(4, 1000, 36, 12, 64), (2, 2048, 36, 36, 128)], ids=str)
def test_kernels_match_float64_at_real_sizes(shape, tiles):
    batch, length, heads, kv_heads, _ = shape
    options = {"causal": True, "documents": documents_of(*[[300, length - 300]] * batch)}
    attention = functools.partial(flash_attention, tiles=TILES[tiles])
    arrays = inputs(*shape)
    results = compiled_once(attention)(make_mask(batch, length, **options), *arrays)

    def last_group(array):
        if array.ndim == 3:
            return array[-1:, -heads // kv_heads :]
        return array[-1:, :, -array.shape[2] // kv_heads :]

    expected = exact(visibility(batch, length, **options)[-1:], *map(last_group, arrays))
    assert_matches([last_group(each) for each in results], expected, "bfloat16")


@pytest.mark.parametrize(
    ("q_shape", "k_shape", "dtype", "reason"),
    [
        ((1, 8, 2, 64), (1, 8, 2, 64), "float32", "float32 is not"),
        ((1, 8, 2, 80), (1, 8, 2, 80), "bfloat16", "head size 80"),
        ((1, 8, 3, 64), (1, 8, 2, 64), "bfloat16", "2 key heads do not divide 3"),
        ((1, 8, 2, 64), (2, 8, 2, 64), "bfloat16", "differ in batch"),
        ((1, 0, 2, 64), (1, 8, 2, 64), "bfloat16", "not a non-empty"),
    ],
)
def test_unsupported_input_is_refused_with_its_reason(q_shape, k_shape, dtype, reason):
    assert reason in unsupported(q_shape, k_shape, dtype)
    q, k = np.ones(q_shape, dtype), np.ones(k_shape, dtype)
    with pytest.raises(ValueError, match=reason):
        flash_attention(q, k, k, make_mask(1, 8, causal=True), scale=SCALE)


def test_arguments_that_disagree_are_refused():
    q, k, v, d_output, lse = inputs(1, 8, 2, 1, 64)
    mask = make_mask(1, 8, causal=True)
    for reason, call in {
        "v has shape": lambda: forward(q, k, q, mask, scale=SCALE),
        "share a type": lambda: forward(q, k, v.astype(np.float16), mask, scale=SCALE),
        "The mask is for": lambda: forward(q, k, v, make_mask(1, 9, causal=True), scale=SCALE),
        "must be positive": lambda: backward(q, k, v, mask, q, lse, d_output, scale=0.0),
        "window must be": lambda: make_mask(1, 8, causal=True, window=0),
        "documents has shape": lambda: make_mask(1, 8, causal=True, documents=DOCUMENTS),
        "128 or 192 queries": lambda: Tiles(queries=100),
        "two stages": lambda: Tiles(stages=1),
    }.items():
        with pytest.raises(ValueError, match=reason):
            call()


@pytest.mark.h100
@pytest.mark.parametrize(
    ("shape", "dtype"), [((16, 1000, 9, 3, 64), "float16"), ((1, 32768, 32, 8, 128), "bfloat16")]
)
def test_compiles_for_h100_without_spills_or_copies(compile_for_h100, tmp_path, shape, dtype):
    batch, length, heads, kv_heads, head_dim = shape
    q, k = (((batch, length, count, head_dim), dtype) for count in (heads, kv_heads))
    attention = functools.partial(flash_attention, tiles=TILES["square"])

    def step(*arrays):
        return value_and_gradients(attention, make_mask(batch, length, causal=True), *arrays)

    program, kernels = compile_for_h100(step, q, k, k, q, ((batch, heads, length), "float32"))

    assert set(kernels) == {"flash_attention_forward", "flash_attention_backward"}
    assert_well_compiled(kernels, tmp_path)
    assert not re.search(r"f16\[\S* (copy|transpose|pad)\(", program.as_text())
    dq_in_fp32 = 4 * np.prod(q[0])
    assert program.memory_analysis().temp_size_in_bytes < 1.1 * dq_in_fp32


@pytest.mark.h100
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("name", [name for name in TILES if name != "square"])
def test_other_candidates_compile_for_h100(compile_for_h100, tmp_path, name, head_dim):
    def attend(q, k):
        return forward(q, k, k, make_mask(4, 4096, causal=True), scale=SCALE, tiles=TILES[name])

    shapes = [((4, 4096, heads, head_dim), "bfloat16") for heads in (32, 8)]
    _, kernels = compile_for_h100(attend, *shapes)

    assert set(kernels) == {"flash_attention_forward"}
    assert_well_compiled(kernels, tmp_path)
