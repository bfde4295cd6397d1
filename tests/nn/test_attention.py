"""Each backend against `jax.nn.dot_product_attention` with a dense mask."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.custom_batching import sequential_vmap

import cai_jax as cai
from cai_jax import jax_private
from cai_jax.nn import cudnn_attention, mosaic_attention
from cai_jax.nn.attention_pattern import Pattern, number_documents
from cai_jax.nn.ring_attention import Ring
from pallas_kernels import flash_attention
from tests.nn.support import in_step
from tests.parity import assert_close, mesh_of


def inputs(length=12, heads=4, kv_heads=2, packed=False, padded=False, dtype=np.float32, size=8):
    rng = np.random.default_rng(0)
    q, k, v, cotangent = (
        rng.standard_normal((4, length, n, size)).astype(dtype)
        for n in (heads, kv_heads, kv_heads, heads)
    )
    # Ids that recur, from one document a row to one a token.
    segment_ids = (rng.random((4, length)) < np.array([[0], [0.2], [0.5], [1]])).cumsum(1) % 3
    mask = np.ones((4, length), int)
    mask[0, -3:] = mask[1, :3] = mask[2, 2:9:3] = mask[3] = 0  # right, left, holes, everything
    return q, k, v, cotangent, segment_ids if packed else None, mask if padded else None


def ours(q, k, v, segment_ids, mask, causal, window):
    return cai.nn.attention(
        q, k, v, causal=causal, window=window, segment_ids=segment_ids, mask=mask
    )


def dense(q, k, v, segment_ids, mask, causal, window):
    rows, length = q.shape[:2]
    mask = np.ones((rows, length), bool) if mask is None else mask.astype(bool)
    visible = np.broadcast_to(mask[:, None], (rows, length, length))
    if window is not None:
        visible = visible & (abs(mask.cumsum(1)[:, :, None] - mask.cumsum(1)[:, None]) < window)
    if segment_ids is not None:
        runs = (np.diff(segment_ids, prepend=-1) != 0).cumsum(1)
        visible = visible & (runs[:, :, None] == runs[:, None])
    output = jax.nn.dot_product_attention(q, k, v, mask=visible[:, None], is_causal=causal)
    return output * mask[:, :, None, None]


def with_gradients(attend, pattern, q, k, v, cotangent, *masks):
    output, pull = jax.vjp(lambda *qkv: attend(*qkv, *masks, *pattern), q, k, v)
    return output, pull(cotangent)


def check(arrays, mesh, causal=True, window=None, tolerance=2e-5, run=None, **options):
    run = run or functools.partial(with_gradients, ours, (causal, window))
    actual = in_step(run, mesh, **options)(*arrays)
    wide = [x.astype(np.float32) for x in arrays[:4]]
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(lambda *x: with_gradients(dense, (causal, window), *x, *arrays[4:]))(
            *wide
        )
    assert_close(jax.tree.map(np.float32, actual), expected, tolerance)


MASKS = pytest.mark.parametrize(
    ("causal", "window", "packed", "padded"),
    [
        (True, None, False, False),
        (True, None, True, False),
        (True, 3, False, True),
        (True, 4, True, True),
        (False, None, True, True),
        (False, None, False, True),
    ],
)


@MASKS
def test_xla(causal, window, packed, padded):
    check(inputs(packed=packed, padded=padded), mesh_of(data=2), causal, window)


def test_xla_with_a_window_on_both_sides():
    check(inputs(padded=True), mesh_of(data=1), causal=False, window=3)


def test_xla_in_slices_of_queries():
    check(inputs(length=1027, heads=2, kv_heads=1, packed=True, padded=True), mesh_of(data=1))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "tensor"), [(8, 2, 4), (9, 3, 2), (9, 3, 4), (5, 5, 2), (2, 1, 4)]
)
def test_head_counts_that_do_not_divide(heads, kv_heads, tensor):
    check(inputs(heads=heads, kv_heads=kv_heads, packed=True), mesh_of(data=2, tensor=tensor))


@MASKS
def test_a_ring(causal, window, packed, padded):
    check(inputs(24, packed=packed, padded=padded), mesh_of(sequence=4), causal, window)


@pytest.mark.parametrize("mode", ["ring", "all_to_all"])
@pytest.mark.parametrize(
    ("length", "heads", "kv_heads", "axes", "causal"),
    [
        (16, 8, 2, {"data": 2, "sequence": 4}, True),
        (13, 9, 3, {"sequence": 3, "tensor": 2}, True),
        (11, 2, 1, {"sequence": 2}, False),
    ],
    ids=str,
)
def test_a_sequence_axis_that_divides_neither_heads_nor_length(
    mode, length, heads, kv_heads, axes, causal
):
    arrays = inputs(length, heads, kv_heads, packed=True, padded=length == 16)
    check(arrays, mesh_of(**axes), causal, sequence_mode=mode)


@pytest.fixture
def simulated_cudnn(monkeypatch):
    """Follows JAX's account of lengths and offsets, with NaN wherever cuDNN need not write."""

    def attend(q, k, v, extents, causal, window, scale, key_lengths=None):
        (lengths, starts), positions = extents, jnp.arange(q.shape[1])
        lengths = jnp.full(len(q), q.shape[1]) if lengths is None else lengths
        if starts is None:
            lengths, starts = lengths[:, None], jnp.zeros((len(q), 2), int)
        starts = starts[:, :-1, None]
        queries, keys = (
            (positions >= starts) & (positions < starts + each[..., None])
            for each in (lengths, lengths if key_lengths is None else key_lengths[:, None])
        )
        visible = (queries[..., None] & keys[:, :, None]).any(1)
        visible &= positions[:, None] - positions < (window or len(positions))
        options = {"mask": visible[:, None], "is_causal": causal, "scale": scale}
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k.repeat(q.shape[2] // k.shape[2], 2)) * scale
        visible = jnp.tril(visible) if causal else visible
        lse = jax.nn.logsumexp(jnp.where(visible[:, None], scores, -1e30), -1).mT[..., None]
        covered = [each.any(1)[:, :, None, None] for each in (queries, keys, keys)]
        return jax.nn.dot_product_attention(q, k, v, **options), lse, covered

    def forward(q, k, v, extents, **options):
        *results, covered = attend(q, k, v, extents, **options)
        output, lse = (jnp.where(covered[0], each, jnp.nan) for each in results)
        return output, lse[..., 0].mT

    def backward(q, k, v, extents, output, statistics, d_output, **options):
        """Like any flash attention, it takes the output and the statistics on trust."""
        covered = attend(q, k, v, extents, **options)[2]
        output, whole = (jnp.where(covered[0], x, 0) for x in (output, statistics.mT[..., None]))

        def share(*qkv):
            part, lse, _ = attend(*qkv, extents, **options)
            return jnp.exp(lse - whole) * (part - output)

        gradients = jax.vjp(share, q, k, v)[1](jnp.where(covered[0], d_output, 0))
        return tuple(jnp.where(c, d, jnp.nan) for c, d in zip(covered, gradients, strict=True))

    monkeypatch.setattr(jax_private, "cudnn_attention_forward", forward)
    monkeypatch.setattr(jax_private, "cudnn_attention_backward", backward)
    monkeypatch.setattr(cudnn_attention, "obstacle", lambda *_: None)


@MASKS
def test_the_extents_given_to_cudnn(simulated_cudnn, causal, window, packed, padded):
    check(inputs(packed=packed, padded=padded), mesh_of(data=2, tensor=2), causal, window)


@pytest.mark.parametrize(
    ("causal", "packed", "padded"),
    [(True, False, False), (True, True, False), (True, True, True), (False, True, True)],
)
def test_a_ring_of_cudnn_blocks(simulated_cudnn, causal, packed, padded):
    arrays = inputs(36, packed=packed, padded=padded)
    check(arrays, mesh_of(sequence=3), causal, kernels=cai.Kernels(attention="cudnn"))


@pytest.mark.parametrize("axes", [{"data": 2, "tensor": 2}, {"sequence": 3}], ids=str)
@pytest.mark.parametrize("causal", [True, False])
def test_the_mask_given_to_the_mosaic_kernel(monkeypatch, axes, causal):
    """The kernel's reference stands in for it; tests/pallas_kernels compares the two."""

    def forward(q, k, v, mask, *, scale, tiles):
        by_query, by_key = (side.dense(q.shape[1]) for side in mask)
        output, lse = flash_attention.reference(q, k, v, mask, scale=scale)
        return jnp.where((by_query == by_key.mT).all(), output, jnp.nan), lse

    def backward(q, k, v, mask, output, lse, d_output, **options):
        def share(*qkv):
            part, own = forward(*qkv, mask, **options)
            weight = jnp.exp(own - jnp.where(lse > -jnp.inf, lse, 0)).mT[..., None]
            return weight * (part - output)

        return jax.vjp(share, q, k, v)[1](d_output)

    monkeypatch.setattr(flash_attention, "forward", forward)
    monkeypatch.setattr(flash_attention, "backward", backward)
    monkeypatch.setattr(mosaic_attention, "obstacle", lambda *_: None)
    arrays, kernels = inputs(packed=True, padded=True), cai.Kernels(attention="mosaic")
    check(arrays, mesh_of(**axes), causal, window=4, kernels=kernels)


@pytest.mark.parametrize(
    "backend", ["xla", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("mosaic", "cudnn"))]
)
@pytest.mark.parametrize("masked", [False, True])
def test_a_ring_whose_devices_take_turns_on_one(monkeypatch, backend, masked):
    def in_turn(kernel, *arrays, key_lengths=None, **options):
        extra = {} if key_lengths is None else {"key_lengths": key_lengths}
        return sequential_vmap(lambda a, extra: kernel(*a, **options, **extra))(arrays, extra)

    for module, prefix in ((flash_attention, ""), (jax_private, "cudnn_attention_")):
        for name in (f"{prefix}forward", f"{prefix}backward"):
            monkeypatch.setattr(module, name, functools.partial(in_turn, getattr(module, name)))
    window = 300 if masked and backend == "mosaic" else None

    def on_a_device(q, k, v, segment_ids, mask):
        pattern = Pattern(True, window, q.shape[-1] ** -0.5)
        kernel = mosaic_attention.Options.of(pattern) if backend == "mosaic" else backend
        masks = (number_documents(segment_ids), mask > 0) if masked else (None, None)
        return Ring(*masks, None, pattern, 0, kernel)(q, k, v)

    def in_a_ring(*arrays):
        shards = (x.reshape(4, 4, -1, *x.shape[2:]) for x in arrays[:4])
        run = lambda *shard: with_gradients(on_a_device, (), *shard, *arrays[4:])  # noqa: E731
        results = jax.vmap(run, 1, 1, axis_name="sequence")(*shards)
        return jax.tree.map(lambda x: x.reshape(4, -1, *x.shape[3:]), results)

    length = 16 if backend == "xla" else 1600
    arrays = inputs(length, packed=masked, padded=masked, dtype=jnp.bfloat16, size=64)
    check(arrays, mesh_of(data=1), True, window, 2e-2, run=in_a_ring)


@pytest.mark.gpu
@MASKS
@pytest.mark.parametrize("backend", ["cudnn", "mosaic"])
def test_on_a_card(causal, window, packed, padded, backend):
    arrays = inputs(1000, packed=packed, padded=padded, dtype=jnp.bfloat16, size=64)
    check(arrays, mesh_of(data=1), causal, window, 2e-2, kernels=cai.Kernels(attention=backend))


def test_dropout_round_a_ring_has_the_gradient_of_what_it_computed():
    q, k, v, cotangent, *_ = inputs(8)

    def slopes(q, k, v):
        def total(step):
            options = {"causal": True, "dropout_rate": 0.5, "dropout_key": jax.random.key(0)}
            return (
                cai.nn.attention(q + step, k * (1 + step), v - step, **options) * cotangent
            ).sum()

        ends = jax.lax.map(total, jnp.array([-0.01, 0.01]))
        return jax.grad(total)(0.0), (ends[1] - ends[0]) / 0.02

    exact, estimated = in_step(slopes, mesh_of(sequence=2))(q, k, v)
    assert float(exact) == pytest.approx(float(estimated), rel=1e-2)


def test_dropout_keeps_the_mean_and_differs_between_shards():
    zeros = np.zeros((2, 64, 2, 8), np.float32)

    def attend(key):
        return cai.nn.attention(zeros, zeros, zeros + 1, dropout_rate=0.5, dropout_key=key)[..., 0]

    output = np.asarray(in_step(attend, mesh_of(data=2, tensor=2))(jax.random.key(0)))
    assert len(np.unique(output.swapaxes(1, 2).reshape(4, 64), axis=0)) == 4
    assert output.mean() == pytest.approx(1, abs=0.03)


def test_bad_requests_are_explained():
    q, k, v, *_ = inputs()
    with pytest.raises(cai.UsageError, match="needs an NVIDIA GPU"):
        in_step(cai.nn.attention, mesh_of(data=1), kernels=cai.Kernels(attention="cudnn"))(q, k, v)
    with pytest.raises(cai.UsageError, match="heads that divides"):
        cai.nn.attention(q[:, :, :3], k, v)
    with pytest.raises(cai.UsageError, match=r"mask must be \[batch, length\]"):
        cai.nn.attention(q, k, v, mask=np.ones((4, 1, 12, 12)))
