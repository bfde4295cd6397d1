"""What `cai benchmark`, `profile` and `tune` run: a language model on random weights and tokens."""

import dataclasses
import logging
from typing import Self

import jax
import numpy as np

from cai_jax import hardware, models
from cai_jax.errors import UsageError
from cai_jax.strategy import Strategy
from cai_jax.training import recipe
from cai_jax.training.devices import choose_devices, leave_gpus_alone
from cai_jax.training.job import Job
from cai_jax.training.options import BenchmarkOptions, TrainOptions
from cai_jax.training.tuning import saved

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Workload:
    job: Job
    config: models.ModelConfig
    strategy: Strategy  # as the user gave it
    use_tuning: bool

    @classmethod
    def of(cls, options: BenchmarkOptions) -> Self:
        if not options.config:
            raise UsageError(f"Name a model with -c, such as one of {', '.join(models.PRESETS)}.")
        mesh = recipe.mesh_for(options, devices_for(options))
        strategy = recipe.strategy_for(options, mesh, default_precision="bf16")
        if notice := recipe.attention_notice(options, mesh):
            logger.warning(notice)
        model_fn = models.from_config(options.config, seed=options.seed, **options.overrides)
        config = model_fn.config
        rows, length = recipe.rows_per_step(options, mesh), recipe.length_for(options, config)
        batch = random_batch(config, rows, length, packed=options.packed, seed=options.seed)
        # A long run's rate, so that the program does not depend on how many steps are timed.
        optimizer = recipe.optimizer_for(TrainOptions(warmup_steps=2000), steps=100_000)
        return cls(Job(model_fn, optimizer, batch, mesh), config, strategy, options.tuned)

    def strategy_to_run(self) -> tuple[Strategy, str | None]:
        """With a line about the saved tuning, if there is one."""
        if not self.use_tuning:
            return self.strategy, None
        return saved.with_tuning(self.job, self.config, self.strategy)


def random_batch(
    config: models.ModelConfig, rows: int, length: int, *, packed: bool, seed: int = 0
) -> dict[str, np.ndarray]:
    """A packed row holds one document, so it is the same work in the program of `cai train`."""
    ids = np.random.default_rng(seed).integers(config.vocab_size, size=(rows, length))
    ids = ids.astype(np.int32)
    extras = {"labels": ids, "segment_ids": np.zeros_like(ids)} if packed else {}
    return {"input_ids": ids, **extras}


def devices_for(options: BenchmarkOptions) -> list[jax.Device]:
    if not options.virtual:
        return choose_devices(options.devices)
    if options.devices:
        raise UsageError("--virtual contradicts --devices; give only one.")
    leave_gpus_alone()
    try:
        return hardware.virtual_h100s(options.virtual)
    except RuntimeError as error:
        raise UsageError(
            f"--virtual needs JAX's CUDA plugin: pip install 'cai-jax[cuda13]' ({error})"
        ) from error
