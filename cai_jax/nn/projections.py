"""Several projections of one input as one matmul, whose parameters stay separate."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from cai_jax.sharding.context import current_step


def project_together(x: Float[Array, "*batch width"], *layers: Any) -> list[Array]:
    """`[layer(x) for layer in layers]`, for kernels that differ only in their second dimension.

    XLA merges the forward products by itself, but not those of the input's gradient.
    """
    if current_step() is None or not all(is_plain(layer, x) for layer in layers):
        return [layer(x) for layer in layers]
    kernels = [layer.kernel[...] for layer in layers]
    outputs = jnp.tensordot(x, jnp.concatenate(kernels, axis=1), axes=1)
    ends = np.cumsum([kernel.shape[1] for kernel in kernels])
    parts = jnp.split(outputs, ends[:-1], axis=x.ndim - 1)
    biases = (layer.bias for layer in layers)
    return [y if bias is None else y + bias[...] for y, bias in zip(parts, biases, strict=True)]


def is_plain(layer: Any, x: Array) -> bool:
    """Not wrapped by an adapter, and not split over the tensor axis or switched to FP8."""
    is_stock = type(layer) in (nnx.Linear, nnx.LinearGeneral) and layer.dot_general in (
        None,
        jax.lax.dot_general,
    )
    return is_stock and layer.dtype == layer.kernel.dtype == x.dtype and layer.precision is None
