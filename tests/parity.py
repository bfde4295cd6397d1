"""The parity harness: a mesh and a strategy against plain Flax and Optax on one device."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import cai_jax as cai

# SGD, because Adam would hide a wrong gradient scale.
SGD = optax.sgd(0.1, momentum=0.9)


def mesh_of(devices=None, **axes):
    """A mesh on just as many devices as its axes need."""
    return cai.make_mesh(**axes, devices=(devices or jax.devices())[: math.prod(axes.values())])


def leaves_of(tree):
    def to_numpy(leaf):
        is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf)

    return {jax.tree_util.keystr(k): to_numpy(v) for k, v in jax.tree.leaves_with_path(tree)}


def reference_run(model_fn, loss_fn, batches, optimizer=SGD, trainable=nnx.Param, microbatches=1):
    """The model, optimizer state and metrics after `batches`, using nothing of the step."""
    model = model_fn()
    model.train()

    def mean_loss(model, batch):
        sums = {}
        for index in range(microbatches):  # in turn, for batch statistics and dropout
            piece = jax.tree.map(lambda x, i=index: jnp.split(x, microbatches)[i], batch)
            result = loss_fn(model, piece) if loss_fn else model.loss(piece)
            for name, term in (result if isinstance(result, dict) else {"": result}).items():
                term = term if isinstance(term, cai.Loss) else cai.Loss(term)
                weights = jnp.ones_like(term.values) if term.weights is None else term.weights
                total, weight = sums.get(name, (0, 0))
                sums[name] = (
                    total + term.scale * (term.values * weights).sum(),
                    weight + weights.sum(),
                )
        return sum(total / jnp.where(weight > 0, weight, 1) for total, weight in sums.values())

    @nnx.jit
    def step(model, opt_state, batch):
        loss, grads = nnx.value_and_grad(mean_loss, argnums=nnx.DiffState(0, trainable))(
            model, batch
        )
        params = nnx.state(model, trainable)
        updates, opt_state = optax.with_extra_args_support(optimizer).update(
            grads, opt_state, params, value=loss
        )
        nnx.update(model, optax.apply_updates(params, updates))
        return opt_state, {"loss": loss, "grad_norm": optax.tree.norm(grads)}

    opt_state, history = optimizer.init(nnx.state(nnx.clone(model), trainable)), []
    for batch in batches:
        opt_state, metrics = step(model, opt_state, batch)
        history.append(metrics)
    return model, opt_state, history


def assert_close(actual, expected, tolerance=2e-5):
    """Every leaf, relative to the largest entry of that leaf or to 0.01, whichever is larger."""
    actual, expected = leaves_of(actual), leaves_of(expected)
    assert actual.keys() == expected.keys()
    for path, want in expected.items():
        assert actual[path].shape == want.shape, path
        if jnp.issubdtype(want.dtype, jnp.floating):
            bound = tolerance * max(np.abs(want).max(initial=0), 0.01)
            np.testing.assert_allclose(
                actual[path], want, rtol=0, atol=bound, equal_nan=False, err_msg=path
            )
        else:
            np.testing.assert_array_equal(actual[path], want, err_msg=path)


def assert_parity(model_fn, loss_fn, batches, mesh, optimizer=SGD, trainable=nnx.Param, **strategy):
    """Checks every variable, the optimizer state, the loss and the norm; returns the state."""
    strategy = cai.Strategy(precision="fp32", **strategy)
    state = cai.create_state(model_fn, optimizer, mesh, strategy, trainable)
    train_step, history = cai.make_train_step(mesh, strategy, loss_fn), []
    for batch in batches:
        state, metrics = train_step(state, batch)
        history.append({name: metrics[name] for name in ("loss", "grad_norm")})
    microbatches = train_step.resolved_strategy(state, batches[0]).microbatches or 1
    model, opt_state, expected_history = reference_run(
        model_fn, loss_fn, batches, optimizer, trainable, microbatches
    )
    assert_close(history, expected_history)
    assert_close(nnx.state(state.model), nnx.state(model))
    assert_close(state.opt_state, opt_state)
    assert int(state.step) == len(batches)
    return state
