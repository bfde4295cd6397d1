"""The run behind `cai train`: a causal language model on packed text."""

import dataclasses
import importlib
import math
import shlex
from pathlib import Path

from jax.sharding import Mesh

from cai_jax import models
from cai_jax.checkpoint import find_checkpoint, list_checkpoints
from cai_jax.checkpoint.folders import local_folder
from cai_jax.data.sources import find_sources
from cai_jax.errors import UsageError
from cai_jax.sharding.mesh import DATA_AXES, extent
from cai_jax.state import abstract_state, create_state
from cai_jax.training import recipe, run_folder
from cai_jax.training.checkpointing import check_save_dir, read_position, saved_position
from cai_jax.training.devices import choose_devices
from cai_jax.training.export import check_export_dir
from cai_jax.training.hooks import Hook, Position, Run
from cai_jax.training.job import Job
from cai_jax.training.loop import fit
from cai_jax.training.options import LONGEST_DEFAULT_WARMUP, TrainOptions
from cai_jax.training.settings import Settings, merge
from cai_jax.training.sources import ModelSource, load_rows
from cai_jax.training.tuning import saved
from cai_jax.training.workload import random_batch

_FIXED_FOR_A_RUN = ("config", "overrides", "tokenizer")


def train(given: Settings) -> None:
    """Checks all that is cheap to check, and only then downloads weights and compiles."""
    checkpoint = find_checkpoint(given["load"]) if "load" in given else None
    options = _complete(_with_absolute_paths(given), checkpoint)
    _check(options, checkpoint)
    mesh = recipe.mesh_for(options, choose_devices(options.devices))
    if checkpoint and "batch_size" not in given:
        options = _with_same_rows_per_step(options, checkpoint, mesh)
    strategy = recipe.strategy_for(options, mesh, "bf16" if recipe.has_gpus(mesh) else "fp32")

    source = ModelSource.find(options, checkpoint)
    config = source.fresh.config
    length, batch_rows = recipe.length_for(options, config), recipe.rows_per_step(options, mesh)
    _say(f"Model: {options.config}, {config.parameter_count:,} parameters, {source.description}")
    _say(f"Devices: {recipe.describe_layout(mesh, strategy)}")
    if notice := recipe.attention_notice(options, mesh):
        _say(notice)

    rows, held_out = load_rows(options, source, length)
    position = saved_position(checkpoint, rows.fingerprint) if checkpoint else Position()
    steps = _last_step(options, position, len(rows), batch_rows)
    _say(f"Data: {rows.corpus.tokens:,} tokens; {steps:,} steps of {batch_rows} x {length} tokens")
    if position.step >= steps:
        _say(f"The run is at step {position.step} already; raise --steps or -e to train on.")

    # What had a default that depends on the run is fixed now, so that a resume keeps it.
    usual_warmup = min(steps // 10, LONGEST_DEFAULT_WARMUP)
    scratch = {"offload_dir": strategy.offload_dir} if strategy.offload_dir else {}  # absolute
    options = dataclasses.replace(
        options,
        max_length=length,
        strategy=options.strategy | {"precision": strategy.precision} | scratch,
        warmup_steps=usual_warmup if options.warmup_steps is None else options.warmup_steps,
    )
    optimizer = recipe.optimizer_for(options, steps)
    if options.tuned:
        example = random_batch(config, batch_rows, length, packed=True)
        job = Job(source.fresh, optimizer, example, mesh)
        strategy, notice = saved.with_tuning(job, config, strategy)
        if notice:
            _say(notice)
    build = abstract_state if checkpoint else create_state
    state = build(source.model_fn(options), optimizer, mesh, strategy)
    folder = Path(options.save_dir or run_folder.new_run_folder())
    _say(f"Run: {folder}")
    try:
        state = fit(
            state,
            lambda start: rows.batches(batch_rows, epochs=None, start=start),
            steps=steps,
            eval_batches=held_out.batches(batch_rows, shuffle=False) if held_out else None,
            eval_every=options.eval_interval or None,
            save_dir=folder,
            save_every=options.save_interval or None,
            keep=options.keep or None,
            resume=checkpoint,
            data_id=rows.fingerprint,
            tensorboard_dir=options.tensorboard_dir or folder / "tensorboard",
            flops_per_token=config.flops_per_token(length),
            hooks=[
                run_folder.RecordSetup(folder, options, config, source.tokenizer_dir),
                _ShowRecomputation(),
            ],
        )
    finally:
        if kept := list_checkpoints(folder):
            _say(f"Checkpoint: step {max(kept)}. Resume: cai train -f {shlex.quote(str(folder))}")
    if options.export:
        models.save_pretrained(options.export, state, tokenizer_from=source.tokenizer_dir)
        _say(f"Exported to {options.export}")


class _ShowRecomputation(Hook):
    def __init__(self) -> None:
        self._is_shown = False

    def after_step(self, run: Run) -> None:
        if not self._is_shown and run.state.strategy.remat == "auto":
            _say(f"Recomputation: {recipe.describe_remat(run.strategy)} (chosen by auto)")
        self._is_shown = True


def _with_absolute_paths(given: Settings) -> Settings:
    """So that the run resumes from any working directory. Presets and hub names stay."""

    def absolute_if_found(name: str) -> str:
        is_path = name and name not in models.PRESETS and Path(name).expanduser().exists()
        return str(Path(name).expanduser().absolute()) if is_path else name

    paths: Settings = {}
    for name, value in given.items():
        if name in ("export", "tensorboard_dir", "save_dir"):
            paths[name] = str(local_folder(value))
        elif name in ("config", "tokenizer"):
            paths[name] = absolute_if_found(value)
        elif name in ("dataset", "eval_dataset"):
            paths[name] = list(map(absolute_if_found, value))
    return given | paths


def _complete(given: Settings, checkpoint: Path | None) -> TrainOptions:
    """Under what is given lie a resumed run's own options, and under those the defaults."""
    if checkpoint is None:
        return TrainOptions(**given)
    recorded = run_folder.recorded_settings(checkpoint)
    recorded["save_dir"] = str(checkpoint.parent)
    if given.get("save_dir", recorded["save_dir"]) != recorded["save_dir"]:
        for output in ("export", "tensorboard_dir"):  # a fork leaves the first run's alone
            recorded.pop(output, None)
    if given.get("strategy", {}).get("offload") == "none":  # no flag could unset these
        for name in ("offload_dir", "disk_share"):
            recorded.get("strategy", {}).pop(name, None)
    settings = merge(recorded, given)
    for name in _FIXED_FOR_A_RUN:
        if settings.get(name) != recorded.get(name):
            raise UsageError(
                f"A resumed run keeps its {name} ({recorded.get(name)!r}), so leave that out; or "
                "`cai export` it and start a new run with -c."
            )
    return TrainOptions(**settings)


def _check(options: TrainOptions, checkpoint: Path | None) -> None:
    if not options.config:
        raise UsageError("Name a model with -c: a preset, a hub name or a folder.")
    if not options.dataset:
        raise UsageError("Name the data with -d: a file, a folder or python-docs.")
    if options.holdout and options.eval_dataset:
        raise UsageError("--holdout contradicts --eval_dataset; give only one.")
    if options.eval_interval and not (options.holdout or options.eval_dataset):
        raise UsageError("--eval_interval needs --holdout or --eval_dataset.")
    importlib.import_module("tensorboardX")  # otherwise first missed at the first step
    find_sources(options.dataset + options.eval_dataset)
    run_folder.check_writable(options.save_dir or run_folder.RUNS)
    if options.save_dir:
        check_save_dir(options.save_dir, checkpoint)
    if options.tensorboard_dir:
        run_folder.check_writable(options.tensorboard_dir)
    if options.export:
        check_export_dir(options.export)


def _with_same_rows_per_step(options: TrainOptions, checkpoint: Path, mesh: Mesh) -> TrainOptions:
    """On another number of devices, a resumed run still takes the steps that it would have."""
    rows, shards = read_position(checkpoint).last_batch_rows, extent(mesh, DATA_AXES)
    if rows % shards:
        raise UsageError(
            f"The run's {rows} rows a step do not divide over {shards} data-parallel "
            "devices; choose other devices, or a new batch size with -b."
        )
    return dataclasses.replace(options, batch_size=rows // shards)


def _last_step(options: TrainOptions, position: Position, epoch_rows: int, batch_rows: int) -> int:
    if options.steps and not options.num_epochs:
        return options.steps
    rows_left = max((options.num_epochs or 1) * epoch_rows - position.rows, 0)
    last = position.step + math.ceil(rows_left / batch_rows)
    return min(last, options.steps or last)


def _say(line: str) -> None:
    print(line, flush=True)
