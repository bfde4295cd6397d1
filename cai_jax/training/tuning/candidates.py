"""The changes that the tuner tries, the most promising first."""

from collections.abc import Iterator, Mapping
from typing import Any

from jax.sharding import Mesh

from cai_jax import hardware
from cai_jax.compilation import compiler_options
from cai_jax.nn import backends
from cai_jax.sharding.mesh import TENSOR
from cai_jax.strategy import Strategy
from cai_jax.training.settings import merge_tables
from pallas_kernels.flash_attention import TILES

type Change = dict[str, Any]  # some of a strategy's fields, as `Strategy.to_dict` spells them

# What each Mosaic kernel competes with.
_RIVALS = {"feed_forward": "xla", "cross_entropy": "xla", "norm": "xla", "attention": "cudnn"}
_LOSS_CHUNKS = (8192, 2048)
_COMBINED_BYTES = 256 * 2**20  # about one block of a large model

GPU_OPTIONS: tuple[dict[str, Any], ...] = (
    {"xla_gpu_dot_merger_threshold_mb": 0},  # merged products pay for a concatenation
    {"xla_gpu_enable_while_loop_double_buffering": True},
    {"xla_gpu_experimental_enable_fusion_block_level_rewriter": True},
    {"xla_gpu_enable_triton_gemm": True},  # last, since it takes longest to compile
)
COLLECTIVE_OPTIONS: tuple[dict[str, Any], ...] = tuple(
    {f"xla_gpu_{collective}_combine_threshold_bytes": _COMBINED_BYTES}
    for collective in ("all_gather", "reduce_scatter", "all_reduce")
)


def candidates(given: Strategy, mesh: Mesh) -> Iterator[Change]:
    """Only for what `given` and `XLA_FLAGS` leave open."""
    device, kernels = mesh.devices.flat[0], given.kernels
    if not backends.hopper_obstacle(hardware.compute_capability(device)):
        if not kernels.prefer_mosaic:
            yield {"kernels": {"prefer_mosaic": True}}
        if kernels.attention in ("auto", "flash", "mosaic") and kernels.attention_tiles is None:
            for name in TILES:
                yield {"kernels": {"attention": "mosaic", "attention_tiles": name}}
        for operation, backend in _RIVALS.items():
            if getattr(kernels, operation) == "auto":
                yield {"kernels": {operation: backend}}
    if kernels.loss_chunk is None:
        yield from ({"kernels": {"loss_chunk": tokens}} for tokens in _LOSS_CHUNKS)
    if mesh.shape[TENSOR] > 1 and given.tensor_mode == "1d" and kernels.tensor_overlap:
        yield {"kernels": {"tensor_overlap": False}}
    if given.remat == "auto":  # it recomputes the least, but moving less memory can beat that
        yield from ({"remat": remat} for remat in ("selective", "full"))
    if device.platform == "gpu":
        for options in (*(COLLECTIVE_OPTIONS if mesh.size > 1 else ()), *GPU_OPTIONS):
            if is_open(options, given, mesh):
                yield {"xla_options": options}


def is_open(options: Mapping[str, Any], given: Strategy, mesh: Mesh) -> bool:
    passed_on = compiler_options(mesh, given.replace(xla_options=options))  # less `XLA_FLAGS`
    return all(name in passed_on and name not in dict(given.xla_options) for name in options)


def applied(strategy: Strategy, change: Change) -> Strategy:
    return Strategy.from_dict(merge_tables(strategy.to_dict(), change))


def describe(change: Change) -> str:
    return ", ".join(
        describe(value) if isinstance(value, dict) else f"{name}={value}"
        for name, value in change.items()
        if value != {}
    )
