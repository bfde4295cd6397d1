"""Attention over positions that the sequence axis splits. Keys and values go round the ring.

Under a causal mask, later positions have more to do. So each device trades its two halves for an
early and a late one, which still lie in order: every position's span stays one range.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float32, Int, Key

from cai_jax.jax_private import Heads
from cai_jax.nn import cudnn_blocks, mosaic_attention
from cai_jax.nn.attention_pattern import (
    Documents,
    Pattern,
    padding_last,
    permute,
    real_tokens_before,
    spans_of,
)
from cai_jax.nn.cudnn_blocks import PerQuery
from cai_jax.nn.xla_attention import xla_attention
from cai_jax.sharding.context import EXPENSIVE
from cai_jax.sharding.mesh import SEQUENCE
from pallas_kernels import flash_attention as flash

type Index = Int[Array, ""] | int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ring:
    """What every device knows of the whole rows, whose length is a multiple of twice the ring's.

    Attributes:
        kernel: The Mosaic kernel's options, or the name of another backend.
    """

    documents: Documents | None
    mask: Bool[Array, "batch length"] | None
    dropout_key: Key[Array, ""] | None
    pattern: Pattern = dataclasses.field(metadata={"static": True})
    dropout_rate: float = dataclasses.field(metadata={"static": True})
    kernel: mosaic_attention.Options | Literal["cudnn", "xla"] = dataclasses.field(
        metadata={"static": True}
    )

    def __call__(self, q: Heads, k: Heads, v: Heads) -> Heads:
        """On one device's consecutive positions."""
        if self.pattern.causal:
            q, k, v = map(_balanced, (q, k, v))
        if self.mask is None:
            output = _attend(self, q, k, v)
        else:
            order = padding_last(self._share(self.mask, _rank()))
            output = _attend(self, *(permute(x, *order) for x in (q, k, v)))
            output = permute(output, *order[::-1])
        return _consecutive(output) if self.pattern.causal else output

    def masks(self, q: Heads) -> Callable[[Index], flash.Mask]:
        """For a turn, between this device's queries and the keys that have come so far."""
        batch, half = len(q), q.shape[1] // 2
        length = 2 * half * _size()
        whole = spans_of(batch, length, self.pattern, self.documents, self.mask)
        before = (
            jnp.arange(length + 1)[None] if self.mask is None else real_tokens_before(self.mask)
        )
        edges = before[:, ::half, None]

        def local(spans: flash.Spans, owner: Index, other: Index) -> flash.Spans:
            def index(places: Array) -> Array:
                places = self._share(places, owner)
                if self.mask is not None:
                    source, _ = padding_last(self._share(self.mask, owner))
                    places = jnp.take_along_axis(places, source, 1)
                early, late = (
                    jnp.clip(places - edges[:, i], 0, edges[:, i + 1] - edges[:, i])
                    for i in self._halves(other)
                )
                return early + late

            return flash.Spans(*map(index, spans))

        def at(turn: Index) -> flash.Mask:
            here, origin = _rank(), (_rank() - turn) % _size()
            by_query, by_key = whole
            return flash.Mask(local(by_query, here, origin), local(by_key, origin, here))

        return at

    def forward(self, turn: Index, mask: flash.Mask, *qkv: Heads) -> tuple[Heads, PerQuery]:
        q, k, v = qkv
        if isinstance(self.kernel, mosaic_attention.Options):
            return flash.forward(q, k, v, mask, **self.kernel._asdict())
        if self.kernel == "cudnn":
            return self._cudnn_block(turn, mask).forward(q, k, v)
        key = None if self.dropout_key is None else jax.random.fold_in(self.dropout_key, turn)
        options = {"scale": self.pattern.scale, "dropout_rate": self.dropout_rate}
        places = jnp.arange(k.shape[1])[None]
        return xla_attention(q, k, v, mask.keys_of_query, places, key, **options)

    def backward(
        self, turn: Index, mask: flash.Mask, qkv: Any, output: Heads, lse: PerQuery, d_output: Heads
    ) -> tuple[Heads, ...]:
        """These keys' share of the gradients, given the results over all keys."""
        if self.kernel == "cudnn":
            return tuple(self._cudnn_block(turn, mask).backward(qkv, output, lse, d_output))
        if isinstance(self.kernel, mosaic_attention.Options):
            q, k, v = qkv
            return flash.backward(q, k, v, mask, output, lse, d_output, **self.kernel._asdict())
        (part, own), pull_back = jax.vjp(functools.partial(self.forward, turn, mask), *qkv)
        d_part = d_output * _share_of(own, lse)
        d_own = (d_part * (part.astype(jnp.float32) - output)).sum(-1).mT
        return pull_back((d_part.astype(part.dtype), d_own))

    def _cudnn_block(self, turn: Index, mask: flash.Mask) -> cudnn_blocks.Block:
        if not isinstance(turn, int) or turn:
            return cudnn_blocks.Block.between(mask, self.pattern)
        if self.documents is None:
            return cudnn_blocks.Block.within(mask, self.pattern, None)
        # Where the late half begins, or without a causal mask where the share ends.
        every = jnp.ones_like(self.documents, bool) if self.mask is None else self.mask
        is_real = self._share(every, _rank())
        second = jnp.split(is_real, 2, 1)[0].sum(1) if self.pattern.causal else is_real.sum(1) - 1
        return cudnn_blocks.Block.within(mask, self.pattern, second)

    def _halves(self, rank: Index) -> tuple[Index, Index]:
        return (rank, 2 * _size() - 1 - rank) if self.pattern.causal else (2 * rank, 2 * rank + 1)

    def _share(self, rows: Array, rank: Index) -> Array:
        halves = rows.reshape(len(rows), 2 * _size(), -1)
        return jnp.concatenate([halves[:, index] for index in self._halves(rank)], axis=1)


@jax.custom_vjp
def _attend(ring: Ring, q: Heads, k: Heads, v: Heads) -> Heads:
    return _forward(ring, q, k, v)[0]


def _forward(ring: Ring, q: Heads, k: Heads, v: Heads) -> tuple[Heads, Any]:
    mask_at = ring.masks(q)

    def visit(turn: Index, so_far: Any, k: Heads, v: Heads) -> Any:
        part, own = ring.forward(turn, mask_at(turn), q, k, v)
        if so_far is None:
            return (part.astype(jnp.float32), own), []
        output, earlier = so_far
        lse = jnp.logaddexp(earlier, own)
        return (output * _share_of(earlier, lse) + part * _share_of(own, lse), lse), []

    (output, lse), _ = _go_round(visit, k, v)
    output, lse = (checkpoint_name(x, EXPENSIVE) for x in (output.astype(q.dtype), lse))
    return output, (ring, q, k, v, output, lse)


def _backward(residuals: Any, d_output: Heads) -> tuple[Heads | None, ...]:
    ring, q, k, v, output, lse = residuals
    mask_at = ring.masks(q)

    def visit(turn: Index, so_far: Any, k: Heads, v: Heads) -> Any:
        dq, *dkv = ring.backward(turn, mask_at(turn), (q, k, v), output, lse, d_output)
        return dq.astype(jnp.float32) if so_far is None else so_far + dq, dkv

    dq, dkv = _go_round(visit, k, v)
    return None, dq.astype(q.dtype), *_passed_on([each.astype(q.dtype) for each in dkv])


_attend.defvjp(_forward, _backward)


def _go_round(visit: Callable[..., Any], k: Heads, v: Heads) -> tuple[Any, list[Array]]:
    """Calls `visit(turn, result, k, v) -> result, addends` with each device's keys and values.

    Returns:
        The last result, and the sums of the addends of the next device's keys. Those sums follow
        their keys a turn behind, and so they too travel while a kernel runs.
    """

    def take_turn(turn: Index, carry: Any, is_last: bool = False) -> Any:
        result, sums, visitors = carry
        arrived = _passed_on(sums if is_last else sums + visitors)
        result, addends = visit(turn, result, *visitors)
        earlier = arrived[: len(sums)] or [jnp.zeros((), jnp.float32)] * len(addends)
        return result, list(map(jnp.add, earlier, addends)), arrived[len(sums) :]

    # A loop, since the scheduler could fetch all keys at once if the turns were written out.
    carry, last = take_turn(0, (None, [], [k, v])), _size() - 1
    carry = jax.lax.fori_loop(1, last, take_turn, carry) if last > 1 else carry
    return take_turn(last, carry, is_last=True)[:2]


def _share_of(part: PerQuery, whole: PerQuery) -> Float32[Array, "batch length heads 1"]:
    """Of a query's attention, from log-sum-exps."""
    return jnp.exp(part - jnp.where(whole > -jnp.inf, whole, 0)).mT[..., None]


def _passed_on(arrays: list[Array]) -> list[Array]:
    """As one message: XLA has one permute under way at a time, and the rest would be waited for."""
    if not arrays:
        return []
    is_mixed = len({x.dtype for x in arrays}) > 1
    parts = [x.view(jnp.uint16) if is_mixed else x for x in arrays]
    pairs = [(i, (i + 1) % _size()) for i in range(_size())]
    message = jax.lax.ppermute(jnp.concatenate(parts, axis=-1), SEQUENCE, pairs)
    ends = np.cumsum([part.shape[-1] for part in parts])[:-1]
    arrived = zip(jnp.split(message, ends, axis=-1), arrays, strict=True)
    return [part.view(x.dtype) if is_mixed else part for part, x in arrived]


def _balanced(x: Heads) -> Heads:
    moves = zip(jnp.split(x, 2, axis=1), _balancing_moves(), strict=True)
    even, odd = (jax.lax.ppermute(half, SEQUENCE, pairs) for half, pairs in moves)
    return jnp.concatenate(_swapped_on_odd_ranks(even, odd), axis=1)


def _consecutive(x: Heads) -> Heads:
    moves = zip(_swapped_on_odd_ranks(*jnp.split(x, 2, axis=1)), _balancing_moves(), strict=True)
    halves = [jax.lax.ppermute(half, SEQUENCE, [p[::-1] for p in pairs]) for half, pairs in moves]
    return jnp.concatenate(halves, axis=1)


def _balancing_moves() -> list[list[tuple[int, int]]]:
    """Half `i` of the row, and the `i`-th from its end, go to rank `i`: the even, then the odd."""
    last = 2 * _size() - 1
    return [[(i // 2, min(i, last - i)) for i in range(first, last + 1, 2)] for first in (0, 1)]


def _swapped_on_odd_ranks(first: Heads, second: Heads) -> tuple[Heads, Heads]:
    is_odd = _rank() % 2 == 1
    return jnp.where(is_odd, second, first), jnp.where(is_odd, first, second)


def _rank() -> Int[Array, ""]:
    return jax.lax.axis_index(SEQUENCE)


def _size() -> int:
    return jax.lax.axis_size(SEQUENCE)
