"""FP8 matmuls with delayed scaling.

A tensor's scale comes from its largest magnitudes in recent steps. Since it is known beforehand,
one pass writes the tensor in FP8, transposed too, and measures it for the next steps.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from cai_jax.errors import UsageError
from cai_jax.nn.fp8_copies import GRADIENTS, VALUES, Quantized, quantize
from cai_jax.nn.stack import Stack
from cai_jax.precision import chosen_dtype
from cai_jax.sharding.context import once_per_array

type Maxima = Float[Array, "layers 3"]  # of each layer's input, kernel and output gradient
type LayerScales = tuple[Float[Array, "3"] | None, ...]  # None leaves a layer in bf16
type History = Float[Array, "steps layers 3"]

MIN_CAPABILITY = (8, 9)

_HISTORY_STEPS = 16
_MIN_FEATURES = 16
# The magnitude to which a recent maximum is scaled. It leaves room to grow 2-fold, and 16-fold.
_TARGETS = (224.0, 224.0, 3584.0)
_FIRST_GUESS = (224.0, 1.0, 2.0**-4)
# The reports of a layer's calls add up, as gradients do.
# The root of a sum of powers is close to their maximum.
_POWER = 4


def fp8_layers(model: nnx.Module) -> list[Any]:
    """The layers that run in FP8: those in a Stack if there is one, which spares the head."""
    stacks = [module for _, module in nnx.iter_modules(model) if isinstance(module, Stack)]
    nodes = (node for _, node in nnx.iter_graph(stacks or model))
    if not (layers := [node for node in nodes if _can_run_in_fp8(node)]):
        raise UsageError(
            f'precision="fp8" needs nnx.Linear or nnx.LinearGeneral layers with at least '
            f"{_MIN_FEATURES} inputs and outputs and no dtype of their own, not stacked for "
            'a scan; use "bf16".'
        )
    return layers


def empty_history(model: nnx.Module) -> History:
    return jnp.full((_HISTORY_STEPS, len(fp8_layers(model)), 3), -1, jnp.float32)


def is_measured(history: Any) -> Any:
    return history[0, 0, 0] >= 0


def record(history: History, scale_gradients: LayerScales) -> History:
    """Adds a step's maxima, which the backward pass reports as the gradients of its scales."""
    powers = jnp.stack([jnp.zeros(3) if each is None else each for each in scale_gradients])
    maxima = scales_from(history) * powers ** (1 / _POWER)
    return jnp.concatenate([maxima[None], history[:-1]])


def scales_from(history: History) -> Maxima:
    """Powers of two, so that scaling itself rounds nothing."""
    recent = history.max(0)
    recent = jnp.where(recent > 0, recent, jnp.array(_FIRST_GUESS))
    _, exponent = jnp.frexp(recent / jnp.array(_TARGETS))
    return jnp.ldexp(jnp.float32(1), jnp.clip(exponent, -60, 60))


def measurable(scales: Maxima, gradient: Callable[[LayerScales], LayerScales]) -> LayerScales:
    """Leaves out the layers that no gradient reaches, since nothing would report their maxima."""
    each = tuple(jnp.unstack(scales))
    program = jax.make_jaxpr(gradient)(each).jaxpr
    zeros = {eqn.outvars[0] for eqn in program.eqns if eqn.primitive.name == "broadcast_in_dim"}
    return tuple(
        None if var in zeros else own for var, own in zip(program.outvars, each, strict=True)
    )


def use_fp8(model: nnx.Module, scales: LayerScales) -> None:
    for layer, own in zip(fp8_layers(model), scales, strict=True):
        if own is not None:
            layer.dot_general = nnx.data(_Fp8Dot(own))


def _can_run_in_fp8(layer: Any) -> bool:
    if not isinstance(layer, nnx.Linear | nnx.LinearGeneral) or chosen_dtype(layer) is not None:
        return False
    inputs, outputs = np.atleast_1d(layer.in_features), np.atleast_1d(layer.out_features)
    reads_last_axes = getattr(layer, "axis", (-1,)) == tuple(range(-len(inputs), 0))
    is_single = layer.kernel.shape == (*inputs, *outputs)  # not stacked for a scan or a vmap
    is_stock = layer.dot_general in (None, jax.lax.dot_general)
    is_wide = min(inputs.prod(), outputs.prod()) >= _MIN_FEATURES
    return reads_last_axes and is_single and is_stock and bool(is_wide)


class _Scales(nnx.Variable):
    pass


class _Fp8Dot(nnx.Module):
    def __init__(self, scales: Float[Array, "3"]) -> None:
        self.scales = _Scales(scales)

    def __call__(self, x: Array, kernel: Array, dimensions: Any, **_: Any) -> Array:
        scales = self.scales[...]
        (contracted, _), _ = dimensions
        # Projections of one input, such as q, k and v, share its FP8 copy.
        row_axes = x.ndim - len(contracted)
        quantized = once_per_array("fp8", x, lambda x: quantize(x, scales[0], VALUES, row_axes))
        return _dot(x, kernel, scales, quantized, len(contracted))


def scales_of(layer: Any) -> Float[Array, "3"] | None:
    """None unless the layer runs in FP8, and is not split over the tensor axis."""
    dot = getattr(layer, "dot_general", None)
    return dot.scales[...] if isinstance(dot, _Fp8Dot) else None


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _dot(x: Array, kernel: Array, scales: Array, quantized: Quantized, contracted: int) -> Array:
    return product(quantized, kernel, scales, contracted)


def _dot_forward(
    x: Array, kernel: Array, scales: Array, quantized: Quantized, contracted: int
) -> Any:
    # Not the kernel's FP8 copy, which ZeRO-3 would have to keep whole.
    return product(quantized, kernel, scales, contracted), (quantized, kernel, scales)


def _dot_backward(contracted: int, residuals: Any, dy: Array) -> Any:
    x, kernel, scales = residuals
    dy8 = quantize(dy, scales[2], GRADIENTS, x.by_row.ndim - contracted)
    return *gradients(x, kernel, scales, dy8, contracted), None


_dot.defvjp(_dot_forward, _dot_backward)


def product(x: Quantized, kernel: Array, scales: Array, contracted: int = 1) -> Array:
    weight = quantize(kernel, scales[1], VALUES, contracted, is_weight=True)
    operands = _restore(x.by_row, x.scale), _restore(weight.by_column, weight.scale)
    return jnp.tensordot(*operands, contracted)


def gradients(
    x: Quantized, kernel: Array, scales: Array, dy: Quantized, contracted: int = 1
) -> tuple[Array, Array, Float[Array, "3"]]:
    """Those of `product` for `x` and `kernel`; and for `scales`, the report of the maxima."""
    weight = quantize(kernel, scales[1], VALUES, contracted, is_weight=True)
    rows = list(range(x.by_row.ndim - contracted))
    outputs = list(range(contracted - kernel.ndim, 0))
    # On FP8 operands, HIGHEST turns off cuBLAS's fast accumulation, which long sums cannot afford.
    dot: Any = functools.partial(jnp.tensordot, precision=jax.lax.Precision.HIGHEST)
    dx = dot(*(_restore(each.by_row, each.scale) for each in (dy, weight)), (outputs, outputs))
    d_kernel = dot(*(_restore(each.by_column, each.scale) for each in (x, dy)), (rows, rows))
    return dx, d_kernel, (jnp.stack([x.maximum, weight.maximum, dy.maximum]) / scales) ** _POWER


def _restore(quantized: Array, scale: Array) -> Array:
    """XLA folds this into the product that reads it, as one scaled FP8 matmul."""
    return quantized.astype(jnp.bfloat16) * scale.astype(jnp.bfloat16)
