"""Self-attention: picks a backend, and deals rows and heads out to the mesh."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import P
from jaxtyping import Array, Float, Int, Key, Shaped

from cai_jax.errors import UsageError
from cai_jax.nn import backends, cudnn_attention, mosaic_attention
from cai_jax.nn.attention_pattern import Kernel, Pattern, number_documents, with_padding_last
from cai_jax.nn.xla_attention import xla_attention
from cai_jax.sharding.context import axis_size, batch_axis, per_shard, tensor_axis
from cai_jax.sharding.mesh import TENSOR
from cai_jax.sharding.reshard import constrain


def attention(
    q: Float[Array, "batch length heads head_dim"],
    k: Float[Array, "batch length kv_heads head_dim"],
    v: Float[Array, "batch length kv_heads head_dim"],
    *,
    causal: bool = False,
    window: int | None = None,
    segment_ids: Int[Array, "batch length"] | None = None,
    mask: Shaped[Array, "batch length"] | None = None,
    scale: float | None = None,
    dropout_rate: float = 0.0,
    dropout_key: Key[Array, ""] | None = None,
) -> Float[Array, "batch length heads head_dim"]:
    """Softmax attention whose memory is linear in the length. On a GPU, flash attention.

    Args:
        q, k, v: Consecutive query heads share a key and value head.
        causal: Whether a position sees only itself and earlier ones.
        window: A position sees only those fewer than this many real tokens away.
        segment_ids: Each run of equal ids is a document, which sees only itself.
        mask: False or 0 at padding, anywhere in the row. Nothing sees it, and its output is zero.
        scale: The factor on the scores; `head_dim ** -0.5` by default.
        dropout_rate: The share of attention weights to drop, if there is a `dropout_key`.
    """
    _check_shapes(q, k, v, segment_ids=segment_ids, mask=mask)
    if window is not None and (type(window) is not int or window < 1):
        raise UsageError(f"window={window!r} must be a whole number of at least 1, or None.")
    window = window if window and window < q.shape[1] else None
    pattern = Pattern(causal, window, q.shape[-1] ** -0.5 if scale is None else scale)
    documents = None if segment_ids is None else number_documents(segment_ids)
    mask = None if mask is None else mask.astype(bool)
    dropout_key = dropout_key if dropout_rate else None
    kernel = _flash_kernel(q, k, pattern, documents is not None, dropout_key is not None)
    data, tensor = batch_axis(len(q)), tensor_axis()

    def on_shard(q: Array, k: Array, v: Array, documents: Any, mask: Any, key: Any) -> Array:
        if kernel:
            return with_padding_last(kernel, q, k, v, documents, mask)
        if key is not None and (axes := tuple(filter(None, (data, tensor)))):
            key = jax.random.fold_in(key, jax.lax.axis_index(axes))
        return xla_attention(
            q, k, v, documents, mask, key, pattern=pattern, dropout_rate=dropout_rate
        )

    by_head = P(data, None, tensor)
    attend = per_shard(on_shard, (by_head, by_head, by_head, P(data), P(data), P()), by_head)
    with jax.named_scope("attention"):
        heads = _even_heads(q, k.astype(q.dtype), v.astype(q.dtype))
        output = attend(*heads, documents, mask, dropout_key)[:, :, : q.shape[2]]
        return constrain(output, [by_head] if tensor else [])


def _flash_kernel(
    q: Array, k: Array, pattern: Pattern, packed: bool, dropout: bool
) -> Kernel | None:
    obstacle = functools.partial(mosaic_attention.obstacle, q, k, pattern, dropout)
    if backends.use_kernel("attention", obstacle):
        return functools.partial(mosaic_attention.mosaic_attention, pattern=pattern)
    obstacle = functools.partial(cudnn_attention.obstacle, q, pattern, packed, dropout)
    if backends.use_kernel("attention", obstacle, "cudnn"):
        return functools.partial(cudnn_attention.cudnn_attention, pattern=pattern)
    return None


def _even_heads(q: Array, k: Array, v: Array) -> tuple[Array, ...]:
    """Repeats key heads and appends empty heads until each tensor rank has whole groups."""
    ranks, group = axis_size(TENSOR), q.shape[2] // k.shape[2]
    per_rank = -(-q.shape[2] // ranks)
    local_group = math.gcd(group, per_rank)
    if local_group < group:
        whole = P(batch_axis(len(q)))
        k, v = (constrain(x, [whole]) for x in (k, v))
        k, v = (jnp.repeat(x, group // local_group, axis=2) for x in (k, v))
    targets = (per_rank * ranks, *[per_rank * ranks // local_group] * 2)
    return tuple(
        jnp.pad(x, [(0, 0), (0, 0), (0, heads - x.shape[2]), (0, 0)]) if heads > x.shape[2] else x
        for x, heads in zip((q, k, v), targets, strict=True)
    )


def _check_shapes(q: Array, k: Array, v: Array, **per_token: Array | None) -> None:
    alike = q.ndim == k.ndim == 4 and all(q.shape[dim] == k.shape[dim] for dim in (0, 1, 3))
    if not alike or k.shape != v.shape or q.shape[2] % k.shape[2]:
        raise UsageError(
            "attention takes q as [batch, length, heads, head_dim], and k and v alike with a "
            f"number of heads that divides q's, but got {q.shape}, {k.shape} and {v.shape}."
        )
    for name, array in per_token.items():
        if array is not None and array.shape != q.shape[:2]:
            raise UsageError(f"{name} must be [batch, length] = {q.shape[:2]}, not {array.shape}.")
