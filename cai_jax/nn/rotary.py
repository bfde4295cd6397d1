"""Rotary position embedding, in the half-split layout of Hugging Face checkpoints."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from cai_jax.errors import UsageError

type Heads = Float[Array, "batch length heads head_dim"]
type Angles = Float[Array, "#batch length half_head_dim"]


def rotate(x: Heads, cos: Angles, sin: Angles) -> Heads:
    """Turns each pair `(x[..., i], x[..., i + head_dim // 2])` by its angle, in fp32.

    Args:
        x: `[batch, length, heads, head_dim]`. The backward pass keeps it only for learned angles.
        cos, sin: `[batch, length, head_dim // 2]`, or with a batch of 1 that all rows share.
    """
    _check_shapes(x, cos, sin)
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    cos, sin = (each.astype(jnp.float32)[:, :, None] for each in (cos, sin))
    halves = first * cos - second * sin, second * cos + first * sin
    return jnp.concatenate(halves, axis=-1).astype(x.dtype)


def _check_shapes(x: Heads, cos: Angles, sin: Angles) -> None:
    if x.ndim != 4 or x.shape[-1] % 2:
        raise UsageError(
            f"rotate takes [batch, length, heads, head_dim] with an even head_dim, not {x.shape}."
        )
    batch, length, _, head_dim = x.shape
    fitting = [(rows, length, head_dim // 2) for rows in (batch, 1)]
    if cos.shape != sin.shape or cos.shape not in fitting:
        raise UsageError(
            f"cos and sin must be {fitting[0]} or {fitting[1]}, not {cos.shape} and {sin.shape}."
        )
