"""Self-attention: picks a backend, and deals rows, positions and heads out to the mesh."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import P
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int, Key, Shaped

from cai_jax.errors import UsageError
from cai_jax.nn import backends, cudnn_attention, mosaic_attention
from cai_jax.nn.attention_pattern import (
    Pattern,
    number_documents,
    real_tokens_before,
    spans_of,
    with_padding_last,
)
from cai_jax.nn.ring_attention import Ring
from cai_jax.nn.xla_attention import xla_attention
from cai_jax.sharding.activations import axes_in, token_spec
from cai_jax.sharding.context import EXPENSIVE, axis_size, current_step, per_shard, tensor_axis
from cai_jax.sharding.mesh import SEQUENCE, TENSOR
from cai_jax.sharding.reshard import constrain

_FLASH_KERNELS: dict[str, Any] = {
    "mosaic": mosaic_attention.mosaic_attention,
    "cudnn": cudnn_attention.cudnn_attention,
}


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
    (_, length, heads, _), tokens, step = q.shape, token_spec(q)[:2], current_step()
    mode = step.strategy.sequence_mode if step and tokens[1] else None
    backend = _backend(q, k, pattern, documents is not None, dropout_key is not None, mode)
    by_head, by_row = P(*tokens, tensor_axis()), P(tokens[0])

    def on_whole_rows(q: Array, k: Array, v: Array, documents: Any, mask: Any, key: Any) -> Array:
        if backend != "xla":
            kernel = functools.partial(_FLASH_KERNELS[backend], pattern=pattern)
            return with_padding_last(kernel, q, k, v, documents, mask)
        spans = spans_of(len(q), q.shape[1], pattern, documents, mask).keys_of_query
        places = jnp.arange(q.shape[1])[None]
        places = places if mask is None else jnp.where(mask, real_tokens_before(mask)[:, :-1], -1)
        options = {"scale": pattern.scale, "dropout_rate": dropout_rate}
        return checkpoint_name(xla_attention(q, k, v, spans, places, key, **options)[0], EXPENSIVE)

    def on_shard(q: Array, k: Array, v: Array, documents: Any, mask: Any, key: Any) -> Array:
        if key is not None and (axes := axes_in(*by_head)):
            key = jax.random.fold_in(key, jax.lax.axis_index(axes))
        if mode == "ring":
            options: Any = mosaic_attention.Options.of(pattern) if backend == "mosaic" else backend
            return Ring(documents, mask, key, pattern, dropout_rate, options)(q, k, v)
        if mode is None:
            return on_whole_rows(q, k, v, documents, mask, key)
        trade = functools.partial(jax.lax.all_to_all, axis_name=SEQUENCE, tiled=True)
        traded = (trade(x, split_axis=2, concat_axis=1) for x in _even_heads(q, k, v, SEQUENCE))
        output = on_whole_rows(*traded, documents, mask, key)  # type: ignore[call-arg]
        return trade(output, split_axis=1, concat_axis=2)[:, :, : q.shape[2]]

    attend = per_shard(on_shard, (by_head, by_head, by_head, by_row, by_row, P()), by_head)
    with jax.named_scope("attention"):
        qkv = _even_heads(q, k.astype(q.dtype), v.astype(q.dtype), TENSOR, whole=P(*tokens))
        if mode and (extra := -length % (axis_size(SEQUENCE) * (2 if mode == "ring" else 1))):
            qkv = tuple(_extended(constrain(x, [by_head]), 1, length + extra) for x in qkv)
            if documents is not None:
                documents = jnp.pad(documents, ((0, 0), (0, extra)), mode="edge")
            if mask is None and not causal:
                mask = jnp.ones((len(q), length), bool)
            mask = None if mask is None else _extended(mask, 1, length + extra)
        output = attend(*qkv, documents, mask, dropout_key)[:, :length, :heads]
        return constrain(output, [by_head] if mode or tensor_axis() else [])


def _backend(
    q: Array, k: Array, pattern: Pattern, packed: bool, dropout: bool, sequence_mode: str | None
) -> str:
    def cudnn_obstacle(capability: tuple[int, ...]) -> str | None:
        if sequence_mode == "ring" and pattern.window:
            return 'cuDNN has no window in a ring, but has with sequence_mode="all_to_all"'
        return cudnn_attention.obstacle(q, pattern, packed, dropout, capability)

    obstacle = functools.partial(mosaic_attention.obstacle, q, k, pattern, dropout)
    if backends.use_kernel("attention", obstacle):
        return "mosaic"
    return "cudnn" if backends.use_kernel("attention", cudnn_obstacle, "cudnn") else "xla"


def _even_heads(
    q: Array, k: Array, v: Array, axis: str, whole: P | None = None
) -> tuple[Array, ...]:
    """Repeats key heads and appends empty heads until each rank of `axis` has whole groups.

    Args:
        whole: How to gather the key heads before they are repeated, unless they are local.
    """
    ranks, group = axis_size(axis), q.shape[2] // k.shape[2]
    per_rank = -(-q.shape[2] // ranks)
    local_group = math.gcd(group, per_rank)
    if local_group < group:
        k, v = (constrain(x, [] if whole is None else [whole]) for x in (k, v))
        k, v = (jnp.repeat(x, group // local_group, axis=2) for x in (k, v))
    heads = per_rank * ranks
    return _extended(q, 2, heads), *(_extended(x, 2, heads // local_group) for x in (k, v))


def _extended(x: Array, axis: int, size: int) -> Array:
    padding = [(0, size - length if dim == axis else 0) for dim, length in enumerate(x.shape)]
    return jnp.pad(x, padding) if size > x.shape[axis] else x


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
