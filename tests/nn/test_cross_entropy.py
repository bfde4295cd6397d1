import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cai_jax as cai
from pallas_kernels import exponentials
from tests.nn.support import in_step
from tests.pallas_kernels.interpreter import as_if_on_hopper
from tests.parity import assert_close, mesh_of

BOTH = {"label_smoothing": 0.2, "z_loss": 0.01}


def inputs(rows=4, length=8, vocab=257):
    rng = np.random.default_rng(0)
    labels = rng.integers(vocab, size=(rows, length))
    labels[:, 0], labels[0, 1:] = vocab - 1, -100
    return (
        rng.standard_normal((rows, length, 16), np.float32),
        rng.standard_normal((vocab, 16), np.float32),
        labels,
    )


def fused(hidden, table, labels, **options):
    return 3 * cai.nn.linear_cross_entropy(hidden, table, labels, **options).values


def plain(hidden, table, labels, label_smoothing=0.0, z_loss=0.0):
    logits = hidden @ table.T
    targets = optax.smooth_labels(jax.nn.one_hot(labels, len(table)), label_smoothing)
    losses = (
        optax.softmax_cross_entropy(logits, targets) + z_loss * jax.nn.logsumexp(logits, -1) ** 2
    )
    return 3 * losses.mean(where=labels >= 0)


def with_gradients(function, **options):
    return jax.jit(jax.value_and_grad(functools.partial(function, **options), argnums=(0, 1)))


@pytest.mark.parametrize(
    ("axes", "sizes", "options"),
    [
        ({"data": 1}, {"rows": 3, "length": 401}, {}),  # three chunks, the last one filled up
        ({"data": 4, "tensor": 2}, {}, {"label_smoothing": 0.1}),
        ({"data": 2, "tensor": 4}, {"length": 7}, {"z_loss": 0.01}),
        ({"data": 2, "tensor": 4}, {"rows": 3, "vocab": 5}, BOTH),  # the last rank is all padding
    ],
)
def test_matches_optax(axes, sizes, options):
    arrays = inputs(**sizes)
    actual = in_step(with_gradients(fused, **options), mesh_of(**axes))(*arrays)
    assert_close(actual, with_gradients(plain, **options)(*arrays))


def test_any_shift_that_the_kernel_may_choose_gives_the_same_under_a_mesh(monkeypatch):
    def least_shifts(*arguments):
        values, sums, shifts = exponentials.reference(*arguments)
        factors = jnp.exp(shifts - arguments[-1])
        return values * factors[:, None], sums * factors, arguments[-1]

    monkeypatch.setattr(exponentials, "exponentials", least_shifts)
    monkeypatch.setattr(exponentials, "unsupported", lambda *_: None)
    arrays, kernels = inputs(rows=2, length=4), cai.Kernels(cross_entropy="mosaic")
    step = in_step(with_gradients(fused, **BOTH), mesh_of(data=2, tensor=2), kernels=kernels)
    with as_if_on_hopper():
        actual = step(*arrays)
    assert_close(actual, with_gradients(plain, **BOTH)(*arrays))


def test_logits_far_below_zero_beside_a_rank_of_padding():
    hidden, table, labels = inputs(vocab=5)
    hidden[..., 0], table[:, 0] = 16, -8
    actual = in_step(with_gradients(fused), mesh_of(tensor=4))(hidden, table, labels)
    assert_close(actual, with_gradients(plain)(hidden, table, labels))


def test_loss_chunk_sets_the_rows_of_logits_that_are_held():
    arrays = inputs(length=25)

    def step(*arrays):
        assert "f32[20,384]" in str(jax.make_jaxpr(fused)(*arrays))
        return with_gradients(fused)(*arrays)

    actual = in_step(step, mesh_of(data=1), kernels=cai.Kernels(loss_chunk=20))(*arrays)
    assert_close(actual, with_gradients(plain)(*arrays))


@pytest.mark.parametrize("option", BOTH)
def test_a_regularizer_adds_operations_only_when_it_is_not_zero(option):
    def operations(value):
        return str(jax.make_jaxpr(with_gradients(fused, **{option: value}))(*inputs())).count(" = ")

    assert operations(0) < operations(0.1)


@pytest.mark.parametrize(
    "options", [{"label_smoothing": 1.5}, {"z_loss": -1}, {"z_loss": np.nan}, {"z_loss": "0.1"}]
)
def test_bad_regularizers_are_refused(options):
    with pytest.raises(cai.UsageError, match="must be a Python number from 0"):
        fused(*inputs(), **options)


def test_asking_for_a_kernel_where_it_cannot_run_raises():
    with pytest.raises(cai.UsageError, match="need a Hopper GPU"):
        in_step(fused, mesh_of(data=1), kernels=cai.Kernels(cross_entropy="mosaic"))(*inputs())


def test_no_labels_give_zero_and_a_label_outside_the_vocabulary_is_never_silent():
    hidden, table, labels = inputs()
    loss, gradients = with_gradients(fused)(hidden, table, np.full_like(labels, -100))
    assert loss == 0 and not any(gradient.any() for gradient in gradients)
    for label in (257, -1):
        labels[1, 1] = label
        assert np.isnan(fused(hidden, table, labels))
