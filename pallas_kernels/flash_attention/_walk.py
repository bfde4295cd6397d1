"""Which tile a block takes, and which tiles of the other side it visits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels._pipeline import MATRIX, PER_ROW, SWIZZLE_ROWS, along_rows
from pallas_kernels._streaming import MULTIPROCESSORS, Ref, block_index
from pallas_kernels.flash_attention.masks import Spans, pad_to_multiple

_LANE_BITS = 0b110  # of a column index, those that say which thread holds it


def whole_swizzles(x: Array) -> Array:
    return pad_to_multiple(x, SWIZZLE_ROWS, axis=1)


def locate_block(batch: int, heads: int, tiles: int) -> tuple[Array, Array, Array]:
    """This block's batch row, head and tile, such that low tiles start first.

    That order holds within sections of a few waves. Those are long enough for light tiles to fill
    the gaps that heavy ones leave, and span so few heads that blocks share their reads in L2.
    """
    all_heads = batch * heads
    width = min(all_heads, pl.cdiv(3 * MULTIPROCESSORS, tiles))
    last = all_heads // width - 1
    section = jnp.minimum(lax.div(block_index(), width * tiles), last)
    within = block_index() - section * width * tiles
    own_width = jnp.where(section == last, all_heads - last * width, width)
    head = section * width + lax.rem(within, own_width)
    return lax.div(head, heads), lax.rem(head, heads), lax.div(within, own_width)


class Walk(NamedTuple):
    """The other side's tiles that a block visits: a row of `Spans.tile_ranges`."""

    first: Array
    end: Array
    first_full: Array
    end_full: Array

    @classmethod
    def load(cls, ranges_ref: Ref, row: Array, tile: Array) -> "Walk":
        return cls(*(ranges_ref[row, tile, field] for field in range(len(cls._fields))))

    def with_mask[T](
        self, softmax: Callable[[Array], T], scores: Array, tile: Array, spans: Callable[[], Spans]
    ) -> T:
        """`softmax(scores)`, with -inf outside each row's span unless the tile lies inside all.

        Softmax goes inside the branches since ptxas, within a basic block, lifts the wait for a
        running matmul above the arithmetic that was meant to overlap it.
        """
        is_full = (self.first_full <= tile) & (tile < self.end_full)
        return lax.cond(
            is_full, lambda: softmax(scores), lambda: softmax(_hide(scores, tile, spans()))
        )


def _hide(scores: Array, tile: Array, spans: Spans) -> Array:
    start = along_rows(spans.start - tile * scores.shape[1], scores)
    width = along_rows(jnp.maximum(spans.stop - spans.start, 0), scores)
    column = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=MATRIX)
    # Split like this, columns fold into immediates instead of taking a register each.
    into_span = lax.optimization_barrier((column & _LANE_BITS) - start) + (column & ~_LANE_BITS)
    return jnp.where(into_span.astype(jnp.uint32) < width.astype(jnp.uint32), scores, -jnp.inf)


def load_spans(refs: tuple[Ref, Ref], row: Array, positions: Any) -> Spans:
    return Spans(
        *(plgpu.load(ref.at[row, positions], layout=PER_ROW, optimized=False) for ref in refs)
    )
