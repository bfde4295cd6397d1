"""What a step's options mean: the mesh, the strategy, the row length and the optimizer."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from cai_jax.errors import UsageError
from cai_jax.models import ModelConfig
from cai_jax.pipeline.named import schedule_of
from cai_jax.sharding.mesh import DATA, DATA_AXES, PIPELINE, extent, make_mesh, step_mesh
from cai_jax.strategy import Strategy
from cai_jax.training.devices import describe_devices
from cai_jax.training.options import DEFAULT_LENGTH, StepOptions, TrainOptions

_FINAL_SHARE_OF_RATE = 0.1


def mesh_for(options: StepOptions, devices: list[jax.Device]) -> Mesh:
    sizes = {"--tp": options.tp, "--pp": options.pp, "--sp": options.sp, "--ep": options.ep}
    if len(devices) % math.prod(sizes.values()):
        asked = " x ".join(f"{flag} {size}" for flag, size in sizes.items() if size > 1)
        raise UsageError(
            f"{asked} does not divide the {describe_devices(devices)}; change it, or "
            "set --devices to a multiple of it."
        )
    return make_mesh(
        tensor=options.tp,
        pipeline=options.pp,
        sequence=options.sp,
        expert=options.ep,
        devices=devices,
    )


def strategy_for(options: StepOptions, mesh: Mesh, default_precision: str) -> Strategy:
    strategy = Strategy.from_dict({"precision": default_precision} | options.strategy)
    if strategy.tensor_mode != "1d" and options.tp == 1:
        raise UsageError(f"--tensor_mode {strategy.tensor_mode} needs --tp; set that, or use 1d.")
    step_mesh(mesh, strategy)  # refuses a size that makes no grid, before anything is downloaded
    if options.batch_size % (strategy.microbatches or 1):
        raise UsageError(
            f"--batch_size {options.batch_size} cannot be cut into {strategy.microbatches} "
            "microbatches; it counts a device's rows in the whole step, so use a multiple."
        )
    if options.flash_attention and strategy.kernels.attention == "xla":
        raise UsageError('--flash_attention contradicts attention = "xla"; give only one.')
    if options.flash_attention and has_gpus(mesh) and strategy.kernels.attention == "auto":
        return strategy.replace(kernels=dataclasses.replace(strategy.kernels, attention="flash"))
    return strategy


def has_gpus(mesh: Mesh) -> bool:
    return mesh.devices.flat[0].platform == "gpu"


def attention_notice(options: StepOptions, mesh: Mesh) -> str | None:
    if options.flash_attention and not has_gpus(mesh):
        return "Flash attention needs a GPU, so XLA attention is used."
    return None


def length_for(options: StepOptions, config: ModelConfig) -> int:
    length = options.max_length or min(DEFAULT_LENGTH, config.max_length or DEFAULT_LENGTH)
    if config.max_length and length > config.max_length:
        raise UsageError(
            f"--max_length {length} is more than this model's {config.max_length} positions."
        )
    return length


def rows_per_step(options: StepOptions, mesh: Mesh) -> int:
    return options.batch_size * extent(mesh, DATA_AXES)


def describe_layout(mesh: Mesh, strategy: Strategy) -> str:
    modes = {"sequence": strategy.sequence_mode, "tensor": strategy.tensor_mode}
    notes = {axis: f" ({mode})" for axis, mode in modes.items() if mode != "1d"}
    used = {axis: size for axis, size in mesh.shape.items() if size > 1 or axis == DATA}
    axes = " x ".join(f"{axis} {size}{notes.get(axis, '')}" for axis, size in used.items())
    microbatches = f", {strategy.microbatches} microbatches" if strategy.microbatches else ""
    offload = f", offload {strategy.offload}" * (strategy.offload != "none")
    if (stages := mesh.shape[PIPELINE]) > 1 and strategy.microbatches:
        idle = schedule_of(strategy, stages, strategy.microbatches).idle_share()
        microbatches += f", stages idle {idle:.0%} of the time"
    return (
        f"{describe_devices(list(mesh.devices.flat))}, {axes}, ZeRO-{strategy.zero}, "
        f"{strategy.precision}, remat {describe_remat(strategy)}{offload}{microbatches}"
    )


def describe_remat(strategy: Strategy) -> str:
    share = f" in {strategy.remat_share:.0%} of the blocks" if strategy.remat_share < 1 else ""
    return strategy.remat + share


def learning_rate(peak: float, warmup_steps: int, steps: int) -> optax.Schedule:
    """Colossal-AI's: rises linearly from `peak / warmup_steps`, then falls along a cosine."""
    decay = optax.cosine_decay_schedule(peak, max(steps - warmup_steps, 1), _FINAL_SHARE_OF_RATE)
    return lambda step: jnp.where(
        step < warmup_steps, peak * (step + 1) / max(warmup_steps, 1), decay(step - warmup_steps)
    )


def optimizer_for(options: TrainOptions, steps: int) -> optax.GradientTransformation:
    limit = options.gradient_clipping
    rate = learning_rate(options.lr, options.warmup_steps or 0, steps)
    return optax.chain(
        optax.clip_by_global_norm(limit) if limit else optax.identity(),
        optax.adamw(rate, b1=0.9, b2=0.95, weight_decay=options.weight_decay),
    )
