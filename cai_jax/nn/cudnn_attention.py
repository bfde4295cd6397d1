"""cuDNN's flash attention on one device, with padding and packing given as extents, not masks."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool

from cai_jax import jax_private
from cai_jax.jax_private import Extents, Heads
from cai_jax.nn.attention_pattern import Documents, Lengths, Pattern
from cai_jax.nn.backends import AMPERE, HOPPER
from cai_jax.sharding.context import EXPENSIVE

# cuDNN takes a fixed number of documents a row, and its backward pass needs scratch memory for each
# as if it filled the row. A row with more documents takes further rounds.
_MAX_DOCUMENTS_A_ROUND = 16
_TYPICAL_DOCUMENT_LENGTH = 256
_SCRATCH_BYTES, _SCRATCH_BYTES_PER_ELEMENT = 2**32, 8


def obstacle(
    q: Heads, pattern: Pattern, packed: bool, dropout: bool, capability: tuple[int, ...]
) -> str | None:
    """Why cuDNN cannot compute this attention, or None."""
    size, widest = q.shape[-1], 256 if capability >= HOPPER else 128
    reasons = {
        "it needs an NVIDIA GPU, Ampere or newer": capability < AMPERE,
        f"it needs bf16 or fp16, not {q.dtype}": q.dtype not in (jnp.bfloat16, jnp.float16),
        f"head size {size} is not a multiple of 8 up to {widest}": size % 8 or size > widest,
        "packed documents need a Hopper GPU or newer": packed and capability < HOPPER,
        "its sliding window is causal": pattern.window and not pattern.causal,
        "its dropout could not be repeated on resume; set attention dropout to 0": dropout,
        "it needs more than one position": q.shape[1] == 1,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


@functools.partial(jax.custom_vjp, nondiff_argnums=(5,))
def cudnn_attention(
    q: Heads,
    k: Heads,
    v: Heads,
    documents: Documents | None,
    lengths: Lengths | None,
    pattern: Pattern,
) -> Heads:
    return _forward(q, k, v, documents, lengths, pattern)[0]


def _forward(
    q: Heads, k: Heads, v: Heads, documents: Any, lengths: Any, pattern: Pattern
) -> tuple[Heads, Any]:
    forward: Any = functools.partial(jax_private.cudnn_attention_forward, q, k, v, **vars(pattern))
    rounds = _Rounds(q, documents, lengths)
    output, statistics = forward(rounds.extents(0))
    output = rounds.merge(output, lambda extents: forward(extents)[0])
    output, statistics = checkpoint_name(output, EXPENSIVE), checkpoint_name(statistics, EXPENSIVE)
    return output, (q, k, v, documents, lengths, output, statistics)


def _backward(pattern: Pattern, residuals: Any, d_output: Heads) -> tuple[Any, ...]:
    q, k, v, documents, lengths, output, statistics = residuals
    backward: Any = functools.partial(
        jax_private.cudnn_attention_backward, q, k, v, **vars(pattern)
    )

    def later_round(extents: Extents) -> tuple[Heads, ...]:
        _, statistics = jax_private.cudnn_attention_forward(q, k, v, extents, **vars(pattern))
        return backward(extents, output, statistics, d_output)

    rounds = _Rounds(q, documents, lengths)
    first = backward(rounds.extents(0), output, statistics, d_output)
    return *rounds.merge(first, later_round), None, None


cudnn_attention.defvjp(_forward, _backward)


class _Rounds:
    """Deals each row's documents out to as many calls of cuDNN as they need; usually one."""

    def __init__(self, q: Heads, documents: Documents | None, lengths: Lengths | None) -> None:
        length = q.shape[1]
        self.lengths = lengths
        self.is_real = None if lengths is None else jnp.arange(length) < lengths[:, None]
        if documents is not None and self.is_real is not None:
            documents = jnp.where(self.is_real, documents, -1)
        self.documents = documents
        affordable = _SCRATCH_BYTES // (q.size * _SCRATCH_BYTES_PER_ELEMENT)
        self.size = max(
            2, min(length // _TYPICAL_DOCUMENT_LENGTH, affordable, _MAX_DOCUMENTS_A_ROUND)
        )

    def extents(self, index: Any) -> Extents:
        if self.documents is None:
            return self.lengths, None
        is_member = self.documents[:, None] == (index * self.size + jnp.arange(self.size))[:, None]
        lengths = is_member.sum(2, dtype=jnp.int32)
        starts = jnp.where(lengths > 0, is_member.argmax(2).astype(jnp.int32), -1)
        return jnp.where(lengths > 0, lengths, -1), jnp.pad(
            starts, ((0, 0), (0, 1)), constant_values=-1
        )

    def merge(self, first: Any, compute: Callable[[Extents], Any]) -> Any:
        """Takes each position from the round that holds its document, and zero for padding."""
        if self.is_real is not None:
            first = _select(self.is_real, first, jax.tree.map(jnp.zeros_like, first))
        if self.documents is None:
            return first
        round_of = self.documents // self.size

        def one_round(index: Array, merged: Any) -> Any:
            return _select(round_of == index, compute(self.extents(index)), merged)

        return jax.lax.fori_loop(1, round_of.max() + 1, one_round, first)


def _select(positions: Bool[Array, "batch length"], new: Any, old: Any) -> Any:
    return jax.tree.map(functools.partial(jnp.where, positions[:, :, None, None]), new, old)
