"""SiLU and GELU, times `up` where a layer is gated, in arithmetic that a kernel can run.

Each is `x` times a cumulative distribution of `x`.
"""

import functools
import math
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32

type Kind = Literal["silu", "gelu_tanh", "gelu_exact"]
type Values = Float[Array, "*shape"]
type Wide = Float32[Array, "*shape"]

# GELU's (1 + tanh(u)) / 2 is the logistic function of 2u, which stays exact where tanh nears -1.
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR

_REFERENCES: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu_tanh": lambda x: x * jax.nn.sigmoid(x * (_LINEAR + _CUBIC * (x * x))),
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
}


def reference(kind: Kind, x: Values, up: Values | None = None) -> Values:
    """`activation(x) * up`, computed in fp32 and rounded once to `x.dtype`."""
    y = _REFERENCES[kind](x.astype(jnp.float32))
    return (y if up is None else y * up).astype(x.dtype)


def value(kind: Kind, x: Wide, up: Wide | None = None) -> Wide:
    y = x * _cdf_and_density(kind, x)[0]
    return y if up is None else y * up


def value_and_gradients(kind: Kind, dy: Wide, x: Wide, up: Wide | None = None) -> list[Wide]:
    """`value`, and its gradients for `x` and, if there is one, for `up`."""
    cdf, density = _cdf_and_density(kind, x)
    y, dx = x * cdf, dy * (cdf + x * density)
    return [y, dx] if up is None else [y * up, dx * up, dy * y]


def _cdf_and_density(kind: Kind, x: Array) -> tuple[Array, Array]:
    if kind == "gelu_exact":
        return _normal(x)
    if kind == "silu":
        return _logistic(x)
    quadratic = _CUBIC * (x * x)
    cdf, density = _logistic(x * (_LINEAR + quadratic))
    return cdf, density * (_LINEAR + 3 * quadratic)


def _logistic(x: Array) -> tuple[Array, Array]:
    cdf = _reciprocal(1 + jnp.exp(-x))
    return cdf, cdf * (1 - cdf)


def _normal(x: Array) -> tuple[Array, Array]:
    """Mosaic cannot lower `erf`. This is Abramowitz and Stegun's 26.2.17, good to 7.5e-8."""
    density = jnp.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
    t = _reciprocal(1 + 0.2316419 * jnp.abs(x))
    series = 1.781477937 + t * (-1.821255978 + t * 1.330274429)
    tail = density * t * (0.319381530 + t * (-0.356563782 + t * series))
    return jnp.where(x < 0, tail, 1 - tail), density


def _reciprocal(positive: Array) -> Array:
    root = lax.rsqrt(positive)  # one instruction, where a division is a subroutine
    return root * root
