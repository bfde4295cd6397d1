"""A ring's blocks in cuDNN, which takes lengths where the other backends take spans.

Without a window, two devices share at most one document, so the block between them is a rectangle.
Within a device, only two documents can have keys elsewhere, and so need a log-sum-exp.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int

from cai_jax import jax_private
from cai_jax.jax_private import Heads
from cai_jax.nn.attention_pattern import Pattern, number_documents, with_padding_last
from cai_jax.nn.cudnn_attention import cudnn_attention
from pallas_kernels.flash_attention import Mask

type PerQuery = Float32[Array, "batch heads length"]


class _Range(NamedTuple):
    """Of each row's positions. cuDNN needs it at the front, and at least one position long."""

    start: Int[Array, " batch"]
    stop: Int[Array, " batch"]

    @property
    def lengths(self) -> Int[Array, " batch"]:
        return jnp.maximum(self.stop - self.start, 1)

    def holds(self, length: int) -> Bool[Array, "batch length"]:
        return (self.start[:, None] <= jnp.arange(length)) & (
            jnp.arange(length) < self.stop[:, None]
        )

    def to_front(self, x: Array) -> Array:
        return jax.vmap(functools.partial(jnp.roll, axis=0))(x, -self.start)

    def put_back(self, x: Array, elsewhere: Any) -> Array:
        x = jax.vmap(functools.partial(jnp.roll, axis=0))(x, self.start)
        return jnp.where(jnp.expand_dims(self.holds(x.shape[1]), range(2, x.ndim)), x, elsewhere)


@dataclasses.dataclass(frozen=True)
class Block:
    """Its rectangles have no query or key in common.

    Attributes:
        rest: Attends within the documents that no rectangle holds, if there can be any.
    """

    rectangles: Sequence[tuple[_Range, _Range]]
    pattern: Pattern
    rest: Any = None

    @classmethod
    def between(cls, mask: Mask, pattern: Pattern) -> "Block":
        """Of one device's queries and another's keys."""
        keys, queries = (
            _Range(
                jnp.where(start < stop, start, start.shape[1]).min(1),
                (stop * (start < stop)).max(1),
            )
            for start, stop in mask
        )
        return cls([(queries, keys)], dataclasses.replace(pattern, causal=False))

    @classmethod
    def within(cls, mask: Mask, pattern: Pattern, second: Int[Array, " batch"] | None) -> "Block":
        """`second` is a position of the document, after the first, that may go on elsewhere."""
        (starts, ends), stops = mask.keys_of_query, mask.queries_of_key.stop
        is_real, rows = starts < ends, jnp.arange(len(starts))
        first = _Range(starts[:, 0], stops[:, 0] * is_real[:, 0])
        if second is None:
            return cls([(first, first)], pattern)
        stop = stops[rows, second] * is_real[rows, second]
        other = _Range(jnp.maximum(starts[rows, second], first.stop), stop)
        is_rest = is_real & ~first.holds(starts.shape[1]) & ~other.holds(starts.shape[1])
        kernel = functools.partial(cudnn_attention, pattern=pattern)
        masks = {"documents": number_documents(starts), "mask": is_rest}
        rest = functools.partial(with_padding_last, kernel, **masks)
        return cls([(first, first), (other, other)], pattern, rest)

    def forward(self, q: Heads, k: Heads, v: Heads) -> tuple[Heads, PerQuery]:
        output, lse = jnp.zeros_like(q), jnp.full(q.shape[:3], -jnp.inf)
        if self.rest:  # nothing is merged with these, so any finite log-sum-exp will do
            output, lse = self.rest(q, k, v), jnp.zeros_like(lse)
        for queries, keys in self.rectangles:
            arguments, options = self._arguments(queries, keys, q, k, v)
            part, statistics = jax_private.cudnn_attention_forward(*arguments, **options)
            output, lse = queries.put_back(part, output), queries.put_back(statistics.mT, lse)
        return output, lse.mT

    def backward(self, qkv: Any, output: Heads, lse: PerQuery, d_output: Heads) -> list[Heads]:
        sums = jax.vjp(self.rest, *qkv)[1](d_output) if self.rest else map(jnp.zeros_like, qkv)
        for queries, keys in self.rectangles:
            arguments, options = self._arguments(queries, keys, *qkv)
            arguments += queries.to_front(output), queries.to_front(lse.mT).mT
            arguments += (queries.to_front(d_output),)
            parts = jax_private.cudnn_attention_backward(*arguments, **options)
            sums = list(map(_Range.put_back, (queries, keys, keys), parts, sums))
        return list(sums)

    def _arguments(self, queries: _Range, keys: _Range, q: Heads, k: Heads, v: Heads) -> Any:
        arrays = queries.to_front(q), keys.to_front(k), keys.to_front(v), (queries.lengths, None)
        return arrays, vars(self.pattern) | {"key_lengths": keys.lengths}
