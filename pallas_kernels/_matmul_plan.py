"""How the matmul kernel cuts its work into tiles, and which block takes each."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Int32

from pallas_kernels._pipeline import CLUSTER, SHARED_BYTES, Queue, span, swizzled
from pallas_kernels._streaming import MULTIPROCESSORS, Ref, block_index

PIECE = 64  # the side of the squares that an epilogue works on, and the depth of a step
COLUMNS = 128  # of a tile
BAND = 256  # the rows of the tallest unit, which must all have the same weights
WARPGROUPS = 2
_TALLEST_TILE = 128
_ITEM_BYTES = 2
_CLUSTER_BLOCKS = 2
_PANEL_BYTES, _SHORTEST_PANEL = 2**23, 4


class Groups(NamedTuple):
    """Consecutive runs of rows, each of one or more whole bands. Rows after the last are unused."""

    starts: Int32[Array, " groups_and_one"]  # in bands
    of_band: Int32[Array, " bands"]


class Tile(NamedTuple):
    """What a block computes in one turn.

    Attributes:
        of_x, of_weight: Give a step's part of each operand.
        layer: Indexes the outputs' leading axes, if they have any.
    """

    row: Array
    column: Array
    steps: Any
    of_x: Callable[[Array], tuple[Any, Any]]
    of_weight: Callable[[Array], tuple[Any, Any]]
    layer: tuple[Array, ...] = ()


class Plan(NamedTuple):
    """A unit is the tiles of one cluster.

    Attributes:
        panel: How many rows of units sweep the weights together, while L2 holds their input.
        staged: How many outputs of a piece leave at once.
        layers: If not 0, `x` is transposed, and each of so many groups sums its own rows.
    """

    height: int  # of a tile
    unit_rows: Any
    unit_columns: int
    steps: int  # of a tile
    panel: int
    clusters: int
    weights: int
    transposed: bool
    streamed: int
    staged: int
    layers: int

    @classmethod
    def of(
        cls,
        rows: int,
        depth: int,
        columns: int,
        weights: int,
        transposed: bool,
        streamed: int,
        outputs: int,
        layers: int = 0,
    ) -> "Plan":
        height = _TALLEST_TILE // weights
        unit_height = height * _CLUSTER_BLOCKS
        unit_rows, unit_columns = pl.cdiv(rows, unit_height), columns // COLUMNS
        most = max(_PANEL_BYTES // (unit_height * depth * _ITEM_BYTES), _SHORTEST_PANEL)
        panel = pl.cdiv(unit_rows, pl.cdiv(unit_rows, most))
        unit_rows *= layers or 1
        clusters = min(MULTIPROCESSORS // _CLUSTER_BLOCKS, unit_rows * unit_columns)
        staged = outputs if outputs < 3 else 1  # more would cost the queue a stage
        sizes = height, unit_rows, unit_columns, depth // PIECE, panel, clusters
        return cls(*sizes, weights, transposed, streamed, staged, layers)

    @property
    def cluster_blocks(self) -> int:
        return _CLUSTER_BLOCKS

    @property
    def units(self) -> Any:
        return self.unit_rows * self.unit_columns

    @property
    def turns(self) -> Array:
        """Of this block."""
        return lax.div(self.units - block_index() + self.clusters - 1, self.clusters)

    def without_unused_rows(self, groups: Groups | None) -> "Plan":
        if groups is None or self.layers:
            return self
        bands = groups.starts[groups.starts.shape[0] - 1]
        return self._replace(unit_rows=bands * (BAND // (self.height * _CLUSTER_BLOCKS)))

    def scratch(self, dtype: DTypeLike) -> dict[str, Any]:
        squares = WARPGROUPS * (self.streamed + self.staged)
        x = (PIECE, self.height) if self.layers else (self.height, PIECE)
        shapes = [x, *[(COLUMNS, PIECE) if self.transposed else (PIECE, COLUMNS)] * self.weights]
        stages = (SHARED_BYTES // _ITEM_BYTES - squares * PIECE**2) // sum(map(math.prod, shapes))
        square = swizzled((WARPGROUPS, PIECE, PIECE), dtype)
        return {
            "queue": Queue(
                tuple(swizzled((stages, *shape), dtype) for shape in shapes),
                # A warpgroup must await every phase of a barrier, so each has its own.
                plgpu.Barrier(num_arrivals=len(shapes), num_barriers=WARPGROUPS * stages),
                # Neither block can get a phase ahead: each step waits for the other's loads.
                plgpu.ClusterBarrier(collective_axes=(CLUSTER,), num_barriers=stages),
            ),
            "inbox": (square,) * self.streamed,
            "arrived": plgpu.Barrier(num_arrivals=self.streamed or 1, num_barriers=WARPGROUPS),
            "staging": (square,) * self.staged,
        }

    def locate(self, turn: Array) -> tuple[Array, Array]:
        """The row and column of the tile that this block takes at its `turn`."""
        unit = turn * self.clusters + block_index()
        top = lax.div(unit, self.panel * self.unit_columns) * self.panel
        within, height = (
            unit - top * self.unit_columns,
            jnp.minimum(self.panel, self.unit_rows - top),
        )
        row = (top + lax.rem(within, height)) * _CLUSTER_BLOCKS + lax.axis_index(CLUSTER)
        return row, lax.div(within, height)

    def tile(self, turn: Array, groups: Ref | None) -> Tile:
        """Groups' weights lie one below the other."""
        row, column = self.locate(turn)
        if groups is not None and self.layers:
            rows = self.unit_rows // self.layers * _CLUSTER_BLOCKS
            layer, row = lax.div(row, rows), lax.rem(row, rows)
            first, end = (groups.starts[layer + i] * (BAND // PIECE) for i in (0, 1))
            return Tile(
                row,
                column,
                end - first,
                lambda step: (span(first + step, PIECE), span(row, self.height)),
                lambda step: (span(first + step, PIECE), span(column, COLUMNS)),
                (layer,),
            )
        group = 0 if groups is None else groups.of_band[lax.div(row, BAND // self.height)]

        def of_weight(step: Array) -> tuple[Any, Any]:
            if self.transposed:
                return span(group * self.unit_columns + column, COLUMNS), span(step, PIECE)
            return span(group * self.steps + step, PIECE), span(column, COLUMNS)

        return Tile(
            row, column, self.steps, lambda i: (span(row, self.height), span(i, PIECE)), of_weight
        )
