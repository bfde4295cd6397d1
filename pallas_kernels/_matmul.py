"""A matmul that hands its tiles to an epilogue while they are still in registers.

Blocks are persistent. Their two computing warpgroups take whole tiles in turn, so one's epilogue
runs while the other keeps the tensor cores busy. The two blocks of a cluster take tiles one above
the other, and load the weights once for both.
"""

import functools
import itertools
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
from pallas_kernels._matmul_plan import BAND, COLUMNS, PIECE, WARPGROUPS, Groups, Plan, Tile
from pallas_kernels._pipeline import CLUSTER, MATRIX, PER_COLUMN, SWIZZLE_ROWS, Queue, span
from pallas_kernels._streaming import Ref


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
    return rows + -rows % BAND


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
    groups: Groups | None = None,
) -> list[Array]:
    """Calls `epilogue(strip, *operand_refs, *other_output_refs)` on `x @ weight + bias`.

    Args:
        weights: One or two, each `[depth, columns]`, or `[columns, depth]` if `transposed`.
        outputs: How many `[rows, columns]` arrays of the type of `x` the pieces store to.
        streamed: Arrays like those, whose pieces are loaded for the epilogue.
        redo: Whether to run at all, and the results to return if not.
        groups: If given, each weight has a leading axis of them, and unused rows stay unwritten.

    Returns:
        The outputs, and then the other outputs.
    """
    rows, depth = x.shape
    columns = weights[0].shape[-2 if transposed else -1]
    if reason := unsupported(rows, depth, columns, x.dtype):
        raise ValueError(f"The {name} kernel cannot take this input: {reason}.")
    leading = () if groups is None else (_count(name, groups, rows),)
    matrix = (columns, depth) if transposed else (depth, columns)
    shapes: list[Any] = [(weight, (*leading, *matrix)) for weight in weights]
    shapes += [(each, (rows, columns)) for each in streamed]
    shapes += [(each, (columns,)) for each in biases if each is not None]
    _check_shapes(name, x.dtype, shapes)

    plan = Plan.of(rows, depth, columns, len(weights), transposed, len(streamed), outputs)
    out_type = (*[jax.ShapeDtypeStruct((rows, columns), x.dtype)] * outputs, *other_outputs)
    kernel = functools.partial(_kernel, name, plan, epilogue, outputs, x.dtype)
    weights = tuple(weight.reshape(-1, matrix[1]) for weight in weights)
    inputs = x, weights, tuple(biases[: len(weights)]), tuple(streamed), tuple(operands), groups
    if redo is None:
        return list(kernel(out_type)(*inputs, None))
    refs = [jax.new_ref(result) for result in redo[1]]
    kernel(())(*inputs, redo[0].astype(jnp.int32)[None], *refs)
    return [jax.freeze(ref) for ref in refs]


def summed_by_group(
    name: str, x: Float[Array, "rows inputs"], y: Float[Array, "rows outputs"], groups: Groups
) -> Float[Array, "groups inputs outputs"]:
    """`x.T @ y` over each group's rows."""
    (rows, inputs), outputs = x.shape, y.shape[1]
    count = _count(name, groups, rows)
    if reason := unsupported(inputs, rows, outputs, x.dtype):
        raise ValueError(f"The {name} kernel cannot take this input: {reason}.")
    _check_shapes(name, x.dtype, [(y, (rows, outputs))])
    plan = Plan.of(inputs, rows // count, outputs, 1, False, 0, 1, layers=count)
    out_type = jax.ShapeDtypeStruct((count, inputs, outputs), x.dtype)
    kernel = _kernel(name, plan, store_products, 1, x.dtype, out_type)
    return kernel(x, (y,), (None,), (), (), groups, None)


def store_products(strip: Strip) -> None:
    for piece in strip.pieces:
        piece.store(*piece.products)


def _count(name: str, groups: Groups, rows: int) -> int:
    if rows != len(groups.of_band) * BAND:
        raise ValueError(f"{name} got {rows} rows for {len(groups.of_band)} bands of {BAND}.")
    return len(groups.starts) - 1


def _check_shapes(name: str, dtype: DTypeLike, shapes: Sequence[tuple[Array, Any]]) -> None:
    for array, shape in shapes:  # a kernel would read out of bounds in silence
        if (array.shape, array.dtype) != (shape, dtype):
            raise ValueError(f"{name} needs {dtype} of shape {shape}, not {jax.typeof(array)}.")


def _kernel(
    name: str, plan: Plan, epilogue: Any, outputs: int, dtype: DTypeLike, out_type: Any
) -> Callable[..., Any]:
    return _pipeline.kernel(
        functools.partial(_body, plan, epilogue, outputs),
        blocks=plan.clusters,
        warpgroups=WARPGROUPS,
        out_type=out_type,
        scratch=plan.scratch(dtype),
        kernel_name=name,
        cluster=(plan.cluster_blocks,),
        cluster_names=(CLUSTER,),
    )


def _body(
    plan: Plan,
    epilogue: Callable[..., None],
    outputs: int,
    x_ref: Ref,
    weight_refs: Sequence[Ref],
    bias_refs: Sequence[Ref | None],
    streamed_refs: Sequence[Ref],
    operand_refs: Sequence[Ref],
    group_refs: Ref | None,
    enabled_ref: Ref | None,
    *out_refs: Ref,
    queue: Queue,
    inbox: Sequence[Ref],
    arrived: Ref,
    staging: Sequence[Ref],
) -> None:
    plan = plan.without_unused_rows(group_refs)
    turns = plan.turns if enabled_ref is None else plan.turns * enabled_ref[0]

    def for_each_tile(take: Callable[[Array, Tile, Array], None], warpgroup: Any = None) -> None:
        """Calls `take(turn, tile, the count of earlier steps)` for all turns or a warpgroup's."""

        def take_any(turn: Array, first: Array) -> Array:
            tile = plan.tile(turn, group_refs)
            is_own = warpgroup is None or lax.rem(turn, WARPGROUPS) == warpgroup
            pl.when(is_own)(lambda: take(turn, tile, first))
            return first + tile.steps

        if plan.layers:  # tiles differ in their steps, so every turn has to be counted
            lax.fori_loop(0, turns, take_any, jnp.int32(0))
            return
        start, stride = (0, 1) if warpgroup is None else (warpgroup, WARPGROUPS)

        @pl.loop(start, turns, step=stride)
        def take_own(turn: Array) -> None:
            take(turn, plan.tile(turn, group_refs), turn * plan.steps)

    def load() -> None:
        @for_each_tile
        def load_tile(turn: Array, tile: Tile, first: Array) -> None:
            @pl.loop(0, tile.steps)
            def load_step(step: Array) -> None:
                queue._replace(reader=lax.rem(turn, WARPGROUPS)).fill(
                    first + step,
                    x_ref.at[tile.of_x(step)],
                    *(ref.at[tile.of_weight(step)] for ref in weight_refs),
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

        def take_tile(tile: Tile, first_step: Array, *accumulators: Ref) -> None:
            row, column = tile.row, tile.column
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
                plan, queue._replace(reader=warpgroup), first_step, tile.steps, accumulators
            )

            def piece(index: int) -> Piece:
                top, left = (PIECE * each for each in corners[index])
                return Piece(
                    column * COLUMNS + left,
                    [each[top : top + PIECE, left : left + PIECE] for each in products],
                    port.receive(then=places[index + 1 : index + 2]),
                    functools.partial(port.store, (*tile.layer, *places[index])),
                )

            for first in range(0, len(places), across):
                pieces = map(piece, range(first, first + across))
                epilogue(
                    Strip(places[first][0], column, pieces), *operand_refs, *out_refs[outputs:]
                )

        def compute_tile(_: Array, tile: Tile, first: Array) -> None:
            totals = [plgpu.ACC((plan.height, COLUMNS))] * plan.weights
            pl.run_scoped(functools.partial(take_tile, tile, first), *totals)

        for_each_tile(compute_tile, warpgroup)
        plgpu.wait_smem_to_gmem(0)

    _pipeline.specialize(WARPGROUPS, compute, load)


def _multiply(
    plan: Plan, queue: Queue, first: Array, steps: Any, totals: Sequence[Ref]
) -> list[Array]:
    @pl.loop(0, steps)
    def take_step(step: Array) -> None:
        x, *weights = queue.wait(first + step)
        for total, weight in zip(totals, weights, strict=True):
            plgpu.wgmma(total, x.T if plan.layers else x, weight.T if plan.transposed else weight)
        plgpu.wgmma_accumulator_load(totals[0], wait_n=len(totals))  # awaits the step before
        pl.when(step > 0)(lambda: queue.release(first + step - 1))

    products = [_pipeline.product(total, still_running=0) for total in totals]
    queue.release(first + steps - 1)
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
