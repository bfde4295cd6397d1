"""What the tensor-core kernels share: a warpgroup that loads, and queues to those that compute."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float32, Int32

from pallas_kernels._streaming import Ref

type Index = int | Int32[Array, ""]

WARPGROUP_ROWS = 64  # the height of a wgmma
SHARED_BYTES = 225 * 1024  # of Hopper's 227, leaving room for barriers
CLUSTER = "cluster"  # the name of the axis along which blocks share their loads
LOG2_E = math.log2(math.e)
MATRIX = plgpu.Layout.WGMMA
PER_ROW = MATRIX.reduce(1)
PER_COLUMN = MATRIX.reduce(0)

SWIZZLE_ROWS = 8  # TMA copes with a ragged last tile, but only in units of these

_WIDEST_SWIZZLE_BYTES = 128
# Registers a thread (computing, loading), by the number of warpgroups that compute.
_REGISTERS = {2: (240, 24), 3: (160, 32)}


def kernel(
    body: Callable[..., None],
    blocks: int,
    warpgroups: int,
    out_type: Any,
    scratch: dict[str, Any],
    **options: Any,
) -> Callable[..., Any]:
    return plgpu.kernel(
        body,
        out_type=out_type,
        scratch_types=scratch,
        grid=(blocks,),
        grid_names=("block",),
        num_threads=warpgroups + 1,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(
            approx_math=True, unsafe_no_auto_barriers=True, reduction_scratch_bytes=0
        ),
        **options,
    )


def specialize(warpgroups: int, compute: Callable[[Array], None], load: Callable[[], None]) -> None:
    """Runs `compute(warpgroup)` on the first warpgroups, with the registers of the last."""
    warpgroup = lax.axis_index("warpgroup")
    many, few = _REGISTERS[warpgroups]

    def computing() -> None:
        plgpu.set_max_registers(many, action="increase")
        compute(warpgroup)

    def loading() -> None:
        plgpu.set_max_registers(few, action="decrease")
        load()

    lax.cond(warpgroup < warpgroups, computing, loading)


def swizzled(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Shared memory for matrices, laid out as wgmma reads them."""
    item = jnp.dtype(dtype).itemsize
    width = min(_WIDEST_SWIZZLE_BYTES, shape[-1] * item)
    tiling = plgpu.TilingTransform((SWIZZLE_ROWS, width // item))  # type: ignore[abstract]
    swizzle = plgpu.SwizzleTransform(width)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, swizzle))


def span(index: Index, size: int = WARPGROUP_ROWS) -> Any:
    return pl.ds(index * size, size)


class Queue(NamedTuple):
    """Slots of shared memory that the loader fills and every computing warpgroup reads, in order.

    Readers `open` it, then `wait` for and `release` each step. The loader `fill`s each step, then
    `close`s it. So every arrival is awaited once, however few steps there are.
    """

    buffers: tuple[Ref, ...]
    filled: Ref
    released: Ref
    reader: Array | None = None  # if readers take steps in turn, each has its own `filled` barriers

    @classmethod
    def of(cls, *buffers: Any, readers: int) -> "Queue":
        slots = buffers[0].shape[0]
        return cls(
            buffers,
            plgpu.Barrier(num_arrivals=len(buffers), num_barriers=slots),
            plgpu.Barrier(num_arrivals=readers, num_barriers=slots),
        )

    def open(self) -> None:
        for slot in range(self._slots):
            plgpu.barrier_arrive(self.released.at[slot])

    def fill(self, step: Index, *sources: Ref, shared: int = 0) -> None:
        """The last `shared` sources are alike for a cluster's blocks, which load them once."""
        slot = self._slot(step)
        plgpu.barrier_wait(self.released.at[slot])
        for index, (source, buffer) in enumerate(zip(sources, self.buffers, strict=True)):
            axes = CLUSTER if index >= len(sources) - shared else None
            plgpu.copy_gmem_to_smem(
                source, buffer.at[slot], self._filled(slot), collective_axes=axes
            )

    def wait(self, step: Index) -> list[Ref]:
        slot = self._slot(step)
        plgpu.barrier_wait(self._filled(slot))
        return [buffer.at[slot] for buffer in self.buffers]

    def release(self, step: Index) -> None:
        plgpu.barrier_arrive(self.released.at[self._slot(step)])

    def close(self) -> None:
        for slot in range(self._slots):
            plgpu.barrier_wait(self.released.at[slot])

    @property
    def _slots(self) -> int:
        return self.released.shape[0]

    def _filled(self, slot: Index) -> Ref:
        return self.filled.at[slot if self.reader is None else self.reader * self._slots + slot]

    def _slot(self, step: Index) -> Index:
        return lax.rem(step, self._slots) if self._slots > 1 else 0


def store(*writes: tuple[Array, Ref, Ref], add: bool = False, when: Array | None = None) -> None:
    """Starts each `(value, staging, destination)`, once earlier writes have left shared memory."""
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    for value, staging, _ in writes:
        staging[...] = value.astype(staging.dtype)
    plgpu.commit_smem()

    @pl.when(True if when is None else when)
    def send() -> None:
        for _, staging, destination in writes:
            plgpu.copy_smem_to_gmem(staging, destination, reduction_op="add" if add else None)


def product(accumulator: Ref, *, still_running: int) -> Float32[Array, "rows columns"]:
    """Reads an accumulator once at most `still_running` of the latest matmuls are unfinished."""
    # The barrier keeps LLVM from moving uses of the result above the wait.
    return lax.optimization_barrier(plgpu.wgmma_accumulator_load(accumulator, wait_n=still_running))


def along_rows(per_row: Array, like: Array) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(per_row, like.shape, (0,)), MATRIX)


def along_columns(per_column: Array, like: Array) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(per_column, like.shape, (1,)), MATRIX)
