"""Colossal-AI in pure JAX: write a model for one device, train it on any number of GPUs."""

import importlib
from typing import TYPE_CHECKING, Any

from cai_jax import host_memory

if TYPE_CHECKING:
    from cai_jax import data as data
    from cai_jax import nn as nn
    from cai_jax import pipeline as pipeline
    from cai_jax.checkpoint import restore as restore
    from cai_jax.checkpoint import save as save
    from cai_jax.errors import CaiError as CaiError
    from cai_jax.errors import NonFiniteError as NonFiniteError
    from cai_jax.errors import UsageError as UsageError
    from cai_jax.loss import Loss as Loss
    from cai_jax.models import from_config as from_config
    from cai_jax.models import from_pretrained as from_pretrained
    from cai_jax.models import save_pretrained as save_pretrained
    from cai_jax.nn import Stack as Stack
    from cai_jax.sharding.batch import shard_batch as shard_batch
    from cai_jax.sharding.mesh import make_mesh as make_mesh
    from cai_jax.state import TrainState as TrainState
    from cai_jax.state import abstract_state as abstract_state
    from cai_jax.state import create_state as create_state
    from cai_jax.step import make_eval_step as make_eval_step
    from cai_jax.step import make_train_step as make_train_step
    from cai_jax.strategy import Kernels as Kernels
    from cai_jax.strategy import LossScale as LossScale
    from cai_jax.strategy import Strategy as Strategy
    from cai_jax.training import fit as fit

# Names load on first use, so that `cai --help` does not wait for JAX to import.
_NAMES_BY_MODULE = {
    "checkpoint": ("restore", "save"),
    "errors": ("CaiError", "NonFiniteError", "UsageError"),
    "loss": ("Loss",),
    "models": ("from_config", "from_pretrained", "save_pretrained"),
    "nn": ("Stack",),
    "sharding.batch": ("shard_batch",),
    "sharding.mesh": ("make_mesh",),
    "state": ("TrainState", "abstract_state", "create_state"),
    "step": ("make_eval_step", "make_train_step"),
    "strategy": ("Kernels", "LossScale", "Strategy"),
    "training": ("fit",),
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
_SUBPACKAGES = ("checkpoint", "data", "hardware", "models", "nn", "pipeline", "training")
__all__ = sorted(_MODULE_OF)

host_memory.fit_cap_to_host()


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _MODULE_OF:
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBPACKAGES]
