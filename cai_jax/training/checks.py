"""Whether this machine can train: what is installed, and a sharded step against one device."""

import importlib.metadata
import platform
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from cai_jax import hardware, models
from cai_jax.errors import CaiError
from cai_jax.nn import cudnn_attention
from cai_jax.nn.attention_pattern import Pattern
from cai_jax.paths import cache_dir
from cai_jax.sharding.mesh import make_mesh
from cai_jax.state import create_state
from cai_jax.step import make_train_step
from cai_jax.strategy import Strategy
from cai_jax.training.devices import choose_devices, describe_devices
from cai_jax.training.recipe import describe_layout

_PACKAGES = ("cai-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint")
_OPTIONAL_PACKAGES = (
    *("jax-cuda12-plugin", "jax-cuda13-plugin", "huggingface-hub", "safetensors", "tokenizers"),
    *("grain", "pyarrow", "rich", "tensorboardX"),
)
# The largest error in any weight's update, as a share of that leaf's largest update.
_TOLERANCES = {"fp32": 1e-3, "bf16": 0.1}


def check_machine(device_count: int | None) -> Iterator[tuple[str, str]]:
    """Yields each finding as it is made, and raises at the first failure."""
    yield "Python", platform.python_version()
    yield "Packages", ", ".join(filter(None, map(_versioned, _PACKAGES)))
    yield "Optional", ", ".join(filter(None, map(_versioned, _OPTIONAL_PACKAGES))) or "none"
    devices = choose_devices(device_count, simulated=4)
    yield "Devices", describe_devices(devices)
    yield "Attention", _attention_backend(devices[0])
    yield "Cache", str(cache_dir("xla").parent)

    rows = {"input_ids": np.random.default_rng(0).integers(256, size=(len(devices) * 2, 64))}
    expected = _updates(make_mesh(devices=devices[:1]), Strategy(zero=0, precision="fp32"), rows)
    mesh = make_mesh(tensor=2 if len(devices) % 4 == 0 else 1, devices=devices)
    # Only 16-bit steps use a GPU's kernels.
    for precision in ("fp32", "bf16") if devices[0].platform == "gpu" else ("fp32",):
        strategy = Strategy.from_dict({"zero": 3, "precision": precision})
        actual, layout = _updates(mesh, strategy, rows), describe_layout(mesh, strategy)
        error = np.max([np.abs(actual[k] - v).max() / np.abs(v).max() for k, v in expected.items()])
        if not error <= _TOLERANCES[precision]:
            raise CaiError(
                f"A step on {layout} differs from one device by {error:.1e}, where "
                f"{_TOLERANCES[precision]} is allowed; check the drivers and the GPUs' links."
            )
        yield "Step", f"{layout}: matches one device (error {error:.0e})"


def _versioned(package: str) -> str | None:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return None


def _attention_backend(device: jax.Device) -> str:
    queries: Any = jax.ShapeDtypeStruct((1, 128, 1, 64), jnp.bfloat16)
    capability = hardware.compute_capability(device)
    pattern = Pattern(causal=True, window=None, scale=1.0)
    reason = cudnn_attention.obstacle(
        queries, pattern, packed=True, dropout=False, capability=capability
    )
    return f"XLA (not cuDNN: {reason})" if reason else "cuDNN flash attention, in bf16 and fp16"


def _updates(mesh: Mesh, strategy: Strategy, batch: Any) -> dict[str, np.ndarray]:
    """What one step of SGD does to each weight of a tiny model."""
    state = create_state(models.from_config("tiny"), optax.sgd(1.0), mesh, strategy)

    def weights() -> dict[str, np.ndarray]:
        leaves = state.to_leaves()["model"]
        return {path: np.array(leaves[path]) for path in state.layout.paths.params}

    before = weights()
    # A GPU would otherwise round fp32 matmuls to TF32.
    with jax.default_matmul_precision("highest" if strategy.precision == "fp32" else None):
        state, _ = make_train_step(mesh, strategy)(state, batch)
    return {path: after - before[path] for path, after in weights().items()}
