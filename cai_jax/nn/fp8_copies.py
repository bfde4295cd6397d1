"""An array's FP8 copies, and its largest magnitude."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import P
from jaxtyping import Array, Float

from cai_jax.nn import backends
from cai_jax.sharding.activations import axes_in, shard_shape, token_spec, uneven_obstacle
from cai_jax.sharding.context import per_shard, tensor_axis
from pallas_kernels import quantize as kernel

VALUES, GRADIENTS = jnp.float8_e4m3fn, jnp.float8_e5m2

_GROWTH_WHEN_CLIPPED = 4
_MOST_GROWTH = 2.0**10


class Quantized(NamedTuple):
    """Two equal copies of a matrix. A product reads the one that lies along the axis it sums."""

    by_row: Array
    by_column: Array
    scale: Float[Array, ""]
    maximum: Float[Array, ""]


def quantize(
    x: Array, scale: Array, dtype: Any, row_axes: int, *, is_weight: bool = False
) -> Quantized:
    """`x` as a matrix whose rows are its first `row_axes` axes."""
    x, scale = jax.lax.stop_gradient((x, scale))
    spec = P() if is_weight else P(*token_spec(x)[:row_axes])
    if backends.use_kernel("quantize", functools.partial(obstacle, x, row_axes, spec)):
        return quantize_results(_itself, [x], [scale], dtype, row_axes, spec)[0]
    values = kernel.scaled(x, scale, dtype).astype(dtype)
    if is_weight:
        return Quantized(values, values, scale, jnp.abs(x).max().astype(jnp.float32))
    # Read from the FP8 copy, since XLA would run the producer again to reduce the original.
    largest = jnp.abs(jax.lax.optimization_barrier(values).astype(jnp.float32)).max()
    largest *= jnp.where(largest == float(jnp.finfo(dtype).max), _GROWTH_WHEN_CLIPPED, 1)
    return Quantized(values, values, scale, _maximum(largest, scale, dtype))


def obstacle(x: Any, row_axes: int, spec: P, capability: tuple[int, ...]) -> str | None:
    """Why `quantize_results` cannot take inputs like `x`, or None."""
    if tensor_axis():
        return "it does not run under tensor parallelism"
    rows = math.prod(shard_shape(x, spec)[:row_axes])
    reason = kernel.unsupported(rows, math.prod(x.shape[row_axes:]), x.dtype)
    return backends.hopper_obstacle(capability) or (uneven_obstacle(x) if spec else None) or reason


def quantize_results(
    function: kernel.Function,
    inputs: Sequence[Array],
    scales: Sequence[Array],
    dtype: Any,
    row_axes: int,
    spec: P,
) -> list[Quantized]:
    """The results of an elementwise `function`, which are never written in 16 bits."""

    def on_shard(inputs: Sequence[Array], scales: Array) -> list[tuple[Array, ...]]:
        shape = inputs[0].shape
        flat = [each.reshape(math.prod(shape[:row_axes]), -1) for each in inputs]
        return [
            (values.reshape(shape), turned.T.reshape(shape), largest[None])
            for values, turned, largest in kernel.quantize(function, flat, scales, dtype)
        ]

    out_specs = [(spec, spec, P(axes_in(*spec) or None))] * len(scales)
    results = per_shard(on_shard, (spec, P()), out_specs)(inputs, jnp.stack(scales))
    return [
        Quantized(by_row, by_column, scale, _maximum(largest.max(), scale, dtype))
        for (by_row, by_column, largest), scale in zip(results, scales, strict=True)
    ]


def _itself(x: Array) -> list[Array]:
    return [x]


def _maximum(largest_scaled: Float[Array, ""], scale: Array, dtype: Any) -> Float[Array, ""]:
    """Never zero or vast, so that a scale that is far off moves the way it has to go."""
    limits = jnp.finfo(dtype)
    least, most = float(limits.smallest_subnormal), float(limits.max) * _MOST_GROWTH
    return jnp.clip(largest_scaled, least, most) * scale
