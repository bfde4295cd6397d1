"""Chooses between an operation's kernel and its XLA version."""

from collections.abc import Callable

from cai_jax import hardware
from cai_jax.errors import UsageError
from cai_jax.sharding.context import current_step

AMPERE, HOPPER = (8, 0), (9, 0)


def use_kernel(
    operation: str, obstacle: Callable[[tuple[int, ...]], str | None], backend: str = "mosaic"
) -> bool:
    """Whether the step's strategy, and the mesh's devices, call for this kernel of `operation`.

    Args:
        operation: A field of `Kernels`.
        obstacle: Given the devices' compute capability, why the kernel cannot run, or None.
    """
    if (step := current_step()) is None:
        return False
    asked = getattr(step.strategy.kernels, operation)
    is_default = backend != "mosaic" or step.strategy.kernels.prefer_mosaic
    if asked != backend and not (is_default and asked in ("auto", "flash")):
        return False
    reason = obstacle(hardware.compute_capability(step.mesh.devices.flat[0]))
    if reason and (asked == backend or (asked, backend) == ("flash", "cudnn")):  # its last resort
        raise UsageError(f'{operation}="{asked}" cannot run: {reason}. Use "auto" or "xla".')
    return reason is None


def hopper_obstacle(capability: tuple[int, ...]) -> str | None:
    """Later GPUs have other matmul instructions, and no kernel has been timed on them."""
    return None if capability == HOPPER else "Mosaic kernels need a Hopper GPU"
