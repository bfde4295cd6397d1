"""Attention in plain JAX, for any device and type. Long rows are computed a slice at a time."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int, Key

from cai_jax.jax_private import Heads
from pallas_kernels.flash_attention import Spans

_QUERIES_AT_ONCE = 512


def xla_attention(
    q: Heads,
    k: Heads,
    v: Heads,
    spans: Spans,
    places: Int[Array, "#batch keys"],
    dropout_key: Key[Array, ""] | None,
    *,
    scale: float,
    dropout_rate: float,
) -> tuple[Heads, Float32[Array, "batch heads length"]]:
    """Each query sees the keys whose `places` lie in its span.

    Returns:
        The output and the log-sum-exp, which are 0 and -inf for a query that sees nothing.
    """
    batch, length, heads, head_dim = q.shape
    grouped = q.reshape(batch, length, k.shape[2], -1, head_dim)

    def attend(queries: Array, start: Array, stop: Array, number: Array | int) -> tuple[Array, ...]:
        visible = (start[..., None] <= places[:, None]) & (places[:, None] < stop[..., None])
        scores = jnp.einsum("bqhgd,bkhd->bhgqk", queries, k, preferred_element_type=jnp.float32)
        scores = jnp.where(visible[:, None, None], scores * scale, jnp.finfo(jnp.float32).min)
        weights = jax.nn.softmax(scores)
        if dropout_key is not None:
            key = jax.random.fold_in(dropout_key, number)
            weights *= jax.random.bernoulli(key, 1 - dropout_rate, weights.shape) / (
                1 - dropout_rate
            )
        output = jnp.einsum("bhgqk,bkhd->bqhgd", weights.astype(v.dtype), v)
        return output, jnp.moveaxis(jax.nn.logsumexp(scores, -1), -1, 1)

    count = -(-length // _QUERIES_AT_ONCE)
    size = -(-length // count)

    def sliced(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, count * size - length)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(len(x), count, size, *x.shape[2:]).swapaxes(0, 1)

    if count == 1:
        output, lse = attend(grouped, *spans, 0)
    else:
        attend_again_later = jax.checkpoint(attend, prevent_cse=False)
        slices = *map(sliced, (grouped, *spans)), jnp.arange(count)
        results = jax.lax.map(lambda each: attend_again_later(*each), slices)
        output, lse = (each.swapaxes(0, 1) for each in results)
    sees_any = (spans.start < spans.stop)[..., None]
    output = output.reshape(batch, -1, heads, head_dim)[:, :length]
    lse = jnp.where(sees_any, lse.reshape(batch, -1, heads)[:, :length], -jnp.inf)
    return jnp.where(sees_any[..., None], output, 0), lse.mT
