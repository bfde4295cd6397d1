"""What the memory-bound kernels share: one warpgroup a block, loading straight into registers.

Nothing is read twice, so shared memory would add only a hop. Many resident blocks hide the latency.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float32, Int32

type Ref = Any

MULTIPROCESSORS = 132  # an H100's or H200's; another count costs only speed
WARPS = 4
LANES = 32
THREADS = WARPS * LANES
_WIDEST_LOAD_BYTES = 16


def unsupported(shape: tuple[int, ...], dtype: DTypeLike) -> str | None:
    """Why no kernel can take such an array, or None."""
    if jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float16, jnp.float32):
        return f"{jnp.dtype(dtype).name} is not bfloat16, float16 or float32"
    if not shape or 0 in shape:
        return f"shape {shape} has no rows to work on"
    return None


def check_alike(x: Array, **others: Array | None) -> None:
    """A kernel would read an array of another shape out of bounds, in silence."""
    for name, other in others.items():
        if other is not None and (other.shape, other.dtype) != (x.shape, x.dtype):
            raise ValueError(
                f"{name} is {other.dtype} of shape {other.shape}, "
                f"but x is {x.dtype} of shape {x.shape}."
            )


def kernel(
    name: str, body: Callable[..., None], blocks: int, out_type: Any, scratch_types: Any = ()
) -> Callable[..., Any]:
    """Runs `body(*input_refs, *output_refs, *scratch_refs)` once per block.

    There are no barriers: a thread must not read what another one writes.
    """
    return plgpu.kernel(
        body,
        kernel_name=name,
        out_type=out_type,
        scratch_types=scratch_types,
        grid=(blocks,),  # CUDA's other grid axes stop at 65535
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(approx_math=True, unsafe_no_auto_barriers=True),
    )


def block_index() -> Int32[Array, ""]:
    return lax.axis_index("block")


def vector_length(values_per_thread: int, dtype: DTypeLike) -> int:
    """How many neighbouring values a thread moves with one instruction."""
    return math.gcd(values_per_thread, _WIDEST_LOAD_BYTES // jnp.dtype(dtype).itemsize)


def load(ref: Ref, layout: Any) -> Float32[Array, "..."]:
    # `optimized` asks for a proof about shared-memory banks, which global memory does not have.
    return plgpu.load(ref, layout=layout, optimized=False).astype(jnp.float32)
