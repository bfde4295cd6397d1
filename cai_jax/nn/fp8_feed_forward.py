"""The feed-forward layer in FP8. One kernel each way activates, quantizes and transposes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from cai_jax.nn import fp8
from cai_jax.nn.fp8_copies import GRADIENTS, VALUES, Quantized, quantize, quantize_results
from cai_jax.sharding.activations import token_spec
from pallas_kernels import activations
from pallas_kernels.activations import Kind
from pallas_kernels.quantize import Function

type Rows = Float[Array, "*batch width"]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def fused(kind: Kind, x: Rows, weights: list[Array], scales: list[Array]) -> Rows:
    """`weights` and `scales` are those of the gate, if there is one, of `up` and of `down`."""
    return _forward(kind, x, weights, scales)[0]


def _forward(kind: Kind, x: Rows, weights: list[Array], scales: list[Array]) -> Any:
    x8 = quantize(x, scales[0][0], VALUES, x.ndim - 1)
    inputs = [fp8.product(x8, *layer) for layer in zip(weights[:-1], scales[:-1], strict=True)]
    [hidden] = _quantized(
        lambda *inputs: [activations.value(kind, *inputs)], inputs, [scales[-1][0]], VALUES
    )
    return fp8.product(hidden, weights[-1], scales[-1]), (x8, inputs, hidden, weights, scales)


def _backward(kind: Kind, residuals: Any, dy: Rows) -> tuple[Any, ...]:
    x8, inputs, hidden, weights, scales = residuals
    dy8 = quantize(dy, scales[-1][2], GRADIENTS, dy.ndim - 1)
    d_hidden, d_down, report = fp8.gradients(hidden, weights[-1], scales[-1], dy8)
    d_inputs = _quantized(
        lambda *arrays: activations.value_and_gradients(kind, *arrays)[1:],
        [d_hidden, *inputs],
        [each[2] for each in scales[:-1]],
        GRADIENTS,
    )
    by_layer = map(functools.partial(fp8.gradients, x8), weights, scales, d_inputs)
    dxs, d_weights, reports = zip(*by_layer, strict=True)
    return functools.reduce(jnp.add, dxs), [*d_weights, d_down], [*reports, report]


fused.defvjp(_forward, _backward)


def _quantized(
    function: Function, inputs: list[Array], scales: list[Array], dtype: Any
) -> list[Quantized]:
    like = inputs[0]
    return quantize_results(function, inputs, scales, dtype, like.ndim - 1, token_spec(like))
