"""A transformer's feed-forward layer as one operation, so that its activation needs no pass."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, get_args

import jax
from flax import nnx
from jax import P
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from cai_jax.errors import UsageError
from cai_jax.nn import backends, fp8, fp8_feed_forward
from cai_jax.nn.activations import activate
from cai_jax.nn.projections import is_plain
from cai_jax.sharding.activations import shard_shape, token_spec, uneven_obstacle
from cai_jax.sharding.context import EXPENSIVE, current_step, per_shard, tensor_axis
from cai_jax.sharding.reshard import with_gradients_together
from pallas_kernels import feed_forward as kernels
from pallas_kernels import quantize
from pallas_kernels.activations import Kind

type Rows = Float[Array, "*batch width"]
type Layer = Callable[[Array], Array]


def feed_forward(
    x: Rows, up: Layer, down: Layer, *, gate: Layer | None = None, activation: Kind
) -> Rows:
    """`down(activation(up(x)))`, or with a gate `down(activation(gate(x)) * up(x))`.

    Args:
        up, down, gate: Any layers. The kernels take those that are a stock `nnx.Linear`.
        activation: "silu", "gelu_tanh" or "gelu_exact", computed in fp32.
    """
    if activation not in (kinds := get_args(Kind.__value__)):
        raise UsageError(f"activation={activation!r} is not one of {', '.join(kinds)}.")
    layers: list[Any] = [up, down] if gate is None else [gate, up, down]
    if not backends.use_kernel("feed_forward", functools.partial(_obstacle, x, layers)):
        return down(activate(activation, *(layer(x) for layer in layers[:-1])))
    weights = [layer.kernel[...] for layer in layers]
    *biases, bias = (None if layer.bias is None else layer.bias[...] for layer in layers)
    # XLA would put all weights' gradients off to the end, and hold their wide operands.
    if (step := current_step()) and step.mesh.size == 1:  # on a mesh it would force their reduction
        x, weights = with_gradients_together((x, weights))
    if fp8.scales_of(down) is None:
        y = _fused(activation, x, weights, biases)
    else:
        y = fp8_feed_forward.fused(activation, x, weights, list(map(fp8.scales_of, layers)))
    return y if bias is None else y + bias


def _obstacle(x: Rows, layers: Sequence[Any], capability: tuple[int, ...]) -> str | None:
    if reason := backends.hopper_obstacle(capability) or uneven_obstacle(x):
        return reason
    if tensor_axis():
        return "it does not run under tensor parallelism"
    if x.ndim < 2 or any(type(layer) is not nnx.Linear for layer in layers):
        return "it needs rows of inputs, and layers that are a stock nnx.Linear"
    width, inner = layers[0].kernel.shape[-2:]
    shapes = [(x.shape[-1], inner)] * (len(layers) - 1) + [(inner, width)]
    if [layer.kernel.shape for layer in layers] != shapes:
        return "its layers must go from the input's width to one other, and back"
    rows = math.prod(shard_shape(x, token_spec(x))[:-1])
    if all(fp8.scales_of(layer) is not None for layer in layers):
        has_bias = any(layer.bias is not None for layer in layers[:-1])
        return (
            "in FP8 it takes no biases" if has_bias else quantize.unsupported(rows, inner, x.dtype)
        )
    if not all(is_plain(layer, x) for layer in layers):
        return "its layers must all compute in the input's type, with the stock product"
    return kernels.unsupported(rows, width, inner, x.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused(kind: Kind, x: Rows, weights: list[Array], biases: list[Array | None]) -> Rows:
    return _forward(kind, x, weights, biases)[0]


def _forward(kind: Kind, x: Rows, weights: list[Array], biases: list[Array | None]) -> Any:
    def on_shard(x: Rows, weights: list[Array], biases: list[Array | None]) -> list[Array]:
        return _like(x, kernels.forward(kind, _flat(x), weights, biases))

    rows = token_spec(x)
    hidden, *inputs = per_shard(on_shard, (rows, P(), P()), rows)(x, weights[:-1], biases)
    inputs = [checkpoint_name(each, EXPENSIVE) for each in inputs]
    return hidden @ weights[-1], (x, weights, biases, inputs)


def _backward(kind: Kind, residuals: Any, dy: Rows) -> tuple[Any, ...]:
    x, (*weights, down), biases, inputs = residuals

    def on_shard(dy: Rows, down: Array, inputs: list[Array]) -> list[Array]:
        return _like(dy, kernels.backward(kind, _flat(dy), down, list(map(_flat, inputs))))

    rows = token_spec(x)
    hidden, *d_inputs = per_shard(on_shard, (rows, P(), rows), rows)(dy, down, inputs)
    dx, d_weights, d_biases = jax.vjp(kernels.projections, x, weights, biases)[1](d_inputs)
    [d_down] = jax.linear_transpose(lambda down: hidden @ down, down)(dy)
    return dx, [*d_weights, d_down], d_biases


_fused.defvjp(_forward, _backward)


def _flat(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def _like(x: Array, results: Sequence[Array]) -> list[Array]:
    return [each.reshape(*x.shape[:-1], -1) for each in results]
