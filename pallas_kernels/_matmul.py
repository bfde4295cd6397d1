"""A matmul that hands its tiles to an epilogue while they are still in registers.

Blocks are persistent. Their two computing warpgroups take whole tiles in turn, so one's epilogue
runs while the other keeps the tensor cores busy. The two blocks of a cluster take tiles one above
the other, and load the weights once for both.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Float32

from pallas_kernels import _pipeline
from pallas_kernels._pipeline import (
    CLUSTER,
    MATRIX,
    PER_COLUMN,
    SHARED_BYTES,
    SWIZZLE_ROWS,
    Queue,
    span,
    swizzled,
)
from pallas_kernels._streaming import MULTIPROCESSORS, Ref, block_index

PIECE = 64  # the side of the squares that an epilogue works on, and the depth of a step
COLUMNS = 128  # of a tile
_TALLEST_TILE = 128
_WARPGROUPS = 2
_ITEM_BYTES = 2
_CLUSTER_BLOCKS = 2
_PANEL_BYTES = 2**23


class Piece(NamedTuple):
    """A square of a tile. `store` takes one value for each of the matmul's outputs."""

    first_column: Array
    products: list[Float32[Array, "rows columns"]]  # one for each weight
    streamed: list[Float32[Array, "rows columns"]]
    store: Callable[..., None]


class Strip(NamedTuple):
    """A row of a tile's pieces, which the epilogue must take in order."""

    rows: Any
    tile_column: Array
    pieces: Iterator[Piece]


def unsupported(rows: int, depth: int, columns: int, dtype: DTypeLike) -> str | None:
    """Why the kernel cannot multiply `[rows, depth]` by `[depth, columns]`, or None."""
    if jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float16):
        return f"{jnp.dtype(dtype).name} is not bfloat16 or float16"
    sizes = {"rows": (rows, SWIZZLE_ROWS), "inputs": (depth, PIECE), "outputs": (columns, COLUMNS)}
    for name, (size, multiple) in sizes.items():
        if not size or size % multiple:
            return f"its {size} {name} are not a multiple of {multiple}"
    return None


def covered_rows(rows: int) -> int:
    """How long a per-row array must be for any strip to index it."""
    return rows + -rows % (_TALLEST_TILE * _CLUSTER_BLOCKS)


def matmul(
    name: str,
    epilogue: Callable[..., None],
    x: Float[Array, "rows depth"],
    weights: Sequence[Array],
    *,
    transposed: bool,
    outputs: int,
    biases: Sequence[Array | None] = (None, None),
    streamed: Sequence[Float[Array, "rows columns"]] = (),
    operands: Any = (),
    other_outputs: Sequence[jax.ShapeDtypeStruct] = (),
    redo: tuple[Bool[Array, ""], Sequence[Array]] | None = None,
) -> list[Array]:
    """Calls `epilogue(strip, *operand_refs, *other_output_refs)` on `x @ weight + bias`.

    Args:
        weights: One or two, each `[depth, columns]`, or `[columns, depth]` if `transposed`.
        outputs: How many `[rows, columns]` arrays of the type of `x` the pieces store to.
        streamed: Arrays like those, whose pieces are loaded for the epilogue.
        redo: Whether to run at all, and the results to return if not.

    Returns:
        The outputs, and then the other outputs.
    """
    rows, depth = x.shape
    columns = weights[0].shape[0 if transposed else 1]
    if reason := unsupported(rows, depth, columns, x.dtype):
        raise ValueError(f"The {name} kernel cannot take this input: {reason}.")
    shapes: list[Any] = [(w, (columns, depth) if transposed else (depth, columns)) for w in weights]
    shapes += [(each, (rows, columns)) for each in streamed]
    shapes += [(each, (columns,)) for each in biases if each is not None]
    for array, shape in shapes:  # a kernel would read out of bounds in silence
        if (array.shape, array.dtype) != (shape, x.dtype):
            raise ValueError(f"{name} needs {x.dtype} of shape {shape}, not {jax.typeof(array)}.")

    plan = _Plan.of(rows, depth, columns, len(weights), transposed, len(streamed), outputs)
    out_type = (*[jax.ShapeDtypeStruct((rows, columns), x.dtype)] * outputs, *other_outputs)
    kernel = functools.partial(
        _pipeline.kernel,
        functools.partial(_body, plan, epilogue, outputs),
        blocks=plan.clusters,
        warpgroups=_WARPGROUPS,
        scratch=plan.scratch(x.dtype),
        kernel_name=name,
        cluster=(_CLUSTER_BLOCKS,),
        cluster_names=(CLUSTER,),
    )
    inputs = x, tuple(weights), tuple(biases[: len(weights)]), tuple(streamed), tuple(operands)
    if redo is None:
        return list(kernel(out_type=out_type)(*inputs, None))
    refs = [jax.new_ref(result) for result in redo[1]]
    kernel(out_type=())(*inputs, redo[0].astype(jnp.int32)[None], *refs)
    return [jax.freeze(ref) for ref in refs]


class _Plan(NamedTuple):
    """How the work is cut. A unit is the tiles of one cluster."""

    height: int  # of a tile
    unit_rows: int
    unit_columns: int
    steps: int  # of a tile
    panel: int  # how many rows of units sweep the weights together, while L2 holds their input
    weights: int
    transposed: bool
    streamed: int
    staged: int  # how many outputs of a piece leave at once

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
    ) -> "_Plan":
        height = _TALLEST_TILE // weights
        unit_height = height * _CLUSTER_BLOCKS
        unit_rows = pl.cdiv(rows, unit_height)
        most = max(_PANEL_BYTES // (unit_height * depth * _ITEM_BYTES), 1)
        panel = pl.cdiv(unit_rows, pl.cdiv(unit_rows, most))
        staged = outputs if outputs < 3 else 1  # more would cost the queue a stage
        sizes = height, unit_rows, columns // COLUMNS, depth // PIECE, panel
        return cls(*sizes, weights, transposed, streamed, staged)

    @property
    def units(self) -> int:
        return self.unit_rows * self.unit_columns

    @property
    def clusters(self) -> int:
        return min(MULTIPROCESSORS // _CLUSTER_BLOCKS, self.units)

    def scratch(self, dtype: DTypeLike) -> dict[str, Any]:
        squares = _WARPGROUPS * (self.streamed + self.staged)
        tile = (self.height, PIECE), (COLUMNS, PIECE) if self.transposed else (PIECE, COLUMNS)
        shapes = [tile[0], *[tile[1]] * self.weights]
        stages = (SHARED_BYTES // _ITEM_BYTES - squares * PIECE**2) // sum(map(math.prod, shapes))
        square = swizzled((_WARPGROUPS, PIECE, PIECE), dtype)
        return {
            "queue": Queue(
                tuple(swizzled((stages, *shape), dtype) for shape in shapes),
                # A warpgroup must await every phase of a barrier, so each has its own.
                plgpu.Barrier(num_arrivals=len(shapes), num_barriers=_WARPGROUPS * stages),
                # Neither block can get a phase ahead: each step waits for the other's loads.
                plgpu.ClusterBarrier(collective_axes=(CLUSTER,), num_barriers=stages),
            ),
            "inbox": (square,) * self.streamed,
            "arrived": plgpu.Barrier(num_arrivals=self.streamed or 1, num_barriers=_WARPGROUPS),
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


def _body(
    plan: _Plan,
    epilogue: Callable[..., None],
    outputs: int,
    x_ref: Ref,
    weight_refs: Sequence[Ref],
    bias_refs: Sequence[Ref | None],
    streamed_refs: Sequence[Ref],
    operand_refs: Sequence[Ref],
    enabled_ref: Ref | None,
    *out_refs: Ref,
    queue: Queue,
    inbox: Sequence[Ref],
    arrived: Ref,
    staging: Sequence[Ref],
) -> None:
    turns = lax.div(plan.units - block_index() + plan.clusters - 1, plan.clusters)
    turns = turns if enabled_ref is None else turns * enabled_ref[0]

    def load() -> None:
        @pl.loop(0, turns)
        def load_tile(turn: Array) -> None:
            row, column = plan.locate(turn)

            @pl.loop(0, plan.steps)
            def load_step(step: Array) -> None:
                part = span(step, PIECE), span(column, COLUMNS)
                queue._replace(reader=lax.rem(turn, _WARPGROUPS)).fill(
                    turn * plan.steps + step,
                    x_ref.at[span(row, plan.height), part[0]],
                    *(ref.at[part[::-1] if plan.transposed else part] for ref in weight_refs),
                    shared=plan.weights,
                )

        queue.close()

    def compute(warpgroup: Array) -> None:
        pl.when(warpgroup == 0)(queue.open)
        port = _Port(
            streamed_refs,
            [each.at[warpgroup] for each in inbox],
            arrived.at[warpgroup],
            out_refs[:outputs],
            [each.at[warpgroup] for each in staging],
        )

        def take_tile(turn: Array, *accumulators: Ref) -> None:
            row, column = plan.locate(turn)
            strips, across = plan.height // PIECE, COLUMNS // PIECE
            corners = list(itertools.product(range(strips), range(across)))
            places = [(span(row * strips + i), span(column * across + j)) for i, j in corners]
            port.expect(places)
            for total, ref in zip(accumulators, bias_refs, strict=True):
                if ref is not None:
                    bias = plgpu.load(
                        ref.at[span(column, COLUMNS)], layout=PER_COLUMN, optimized=False
                    )
                    total[...] = _pipeline.along_columns(bias.astype(jnp.float32), total)
            products = _multiply(
                plan, queue._replace(reader=warpgroup), turn * plan.steps, accumulators
            )

            def piece(index: int) -> Piece:
                top, left = (PIECE * each for each in corners[index])
                return Piece(
                    column * COLUMNS + left,
                    [each[top : top + PIECE, left : left + PIECE] for each in products],
                    port.receive(then=places[index + 1 : index + 2]),
                    functools.partial(port.store, places[index]),
                )

            for first in range(0, len(places), across):
                pieces = map(piece, range(first, first + across))
                epilogue(
                    Strip(places[first][0], column, pieces), *operand_refs, *out_refs[outputs:]
                )

        @pl.loop(warpgroup, turns, step=_WARPGROUPS)
        def compute_tile(turn: Array) -> None:
            totals = [plgpu.ACC((plan.height, COLUMNS))] * plan.weights
            pl.run_scoped(functools.partial(take_tile, turn), *totals)

        plgpu.wait_smem_to_gmem(0)

    _pipeline.specialize(_WARPGROUPS, compute, load)


def _multiply(plan: _Plan, queue: Queue, first: Array, totals: Sequence[Ref]) -> list[Array]:
    @pl.loop(0, plan.steps)
    def take_step(step: Array) -> None:
        x, *weights = queue.wait(first + step)
        for total, weight in zip(totals, weights, strict=True):
            plgpu.wgmma(total, x, weight.T if plan.transposed else weight)
        plgpu.wgmma_accumulator_load(totals[0], wait_n=len(totals))  # awaits the step before
        pl.when(step > 0)(lambda: queue.release(first + step - 1))

    products = [_pipeline.product(total, still_running=0) for total in totals]
    queue.release(first + plan.steps - 1)
    return products


class _Port(NamedTuple):
    """The shared memory through which one warpgroup's pieces come and go."""

    sources: Sequence[Ref]
    inbox: Sequence[Ref]
    arrived: Ref
    destinations: Sequence[Ref]
    staging: Sequence[Ref]

    def expect(self, places: Sequence[Any]) -> None:
        """Asks for the first place. The inbox holds no more, so the others wait in L2."""
        for source, buffer in zip(self.sources, self.inbox, strict=True):
            plgpu.copy_gmem_to_smem(source.at[places[0]], buffer, self.arrived)
            for place in places[1:]:
                plgpu.async_prefetch(source.at[place])

    def receive(self, then: Sequence[Any]) -> list[Array]:
        if not self.sources:
            return []
        plgpu.barrier_wait(self.arrived)
        values = [plgpu.load(buffer, layout=MATRIX) for buffer in self.inbox]
        plgpu.commit_smem()  # every thread has read them
        if then:
            self.expect(then)
        return [each.astype(jnp.float32) for each in values]

    def store(self, place: Any, *values: Array) -> None:
        destinations = (ref.at[place] for ref in self.destinations)
        writes = zip(values, itertools.cycle(self.staging), destinations)
        for batch in itertools.batched(writes, len(self.staging)):
            _pipeline.store(*batch)
