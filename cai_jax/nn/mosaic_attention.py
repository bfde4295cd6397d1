"""Our own flash attention on one device, with its outputs named for recomputation."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from cai_jax.jax_private import Heads
from cai_jax.nn.attention_pattern import Documents, Lengths, Pattern, spans_of
from cai_jax.nn.backends import hopper_obstacle
from cai_jax.sharding.context import EXPENSIVE, current_step
from pallas_kernels import flash_attention as flash


class Options(NamedTuple):
    scale: float
    tiles: flash.Tiles | None

    @classmethod
    def of(cls, pattern: Pattern) -> "Options":
        tiles = step.strategy.kernels.attention_tiles if (step := current_step()) else None
        return cls(pattern.scale, flash.TILES.get(tiles or ""))


def obstacle(
    q: Heads, k: Heads, pattern: Pattern, dropout: bool, capability: tuple[int, ...]
) -> str | None:
    """Why the kernel cannot compute this attention, or None."""
    if reason := hopper_obstacle(capability):
        return reason
    if dropout:
        return "it has no dropout; set attention dropout to 0"
    if not pattern.scale > 0:
        return "it needs a positive scale"
    return flash.unsupported(q.shape, k.shape, q.dtype)


def mosaic_attention(
    q: Heads,
    k: Heads,
    v: Heads,
    documents: Documents | None,
    lengths: Lengths | None,
    *,
    pattern: Pattern,
) -> Heads:
    batch, length = q.shape[:2]
    is_real = None if lengths is None else jnp.arange(length) < lengths[:, None]
    mask = spans_of(batch, length, pattern, documents, is_real)
    return _attend(q, k, v, mask, *Options.of(pattern))


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _attend(q: Heads, k: Heads, v: Heads, mask: flash.Mask, scale: float, tiles: Any) -> Heads:
    return _forward(q, k, v, mask, scale, tiles)[0]


def _forward(q: Heads, k: Heads, v: Heads, mask: flash.Mask, scale: float, tiles: Any) -> Any:
    results = flash.forward(q, k, v, mask, scale=scale, tiles=tiles)
    output, lse = (checkpoint_name(result, EXPENSIVE) for result in results)
    return output, (q, k, v, mask, output, lse)


def _backward(scale: float, tiles: Any, residuals: Any, d_output: Heads) -> tuple[Any, ...]:
    q, k, v, mask, output, lse = residuals
    return *flash.backward(q, k, v, mask, output, lse, d_output, scale=scale, tiles=tiles), None


_attend.defvjp(_forward, _backward)
