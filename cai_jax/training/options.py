"""The commands' options. Each is declared here once, for its flag and its TOML key alike.

This file imports no JAX, since `cai --help` reads it.
"""

# ruff: noqa: RUF009  (`option` returns a dataclasses.field)

import dataclasses
from typing import Any

DEFAULT_LENGTH = 2048
LONGEST_DEFAULT_WARMUP = 2000


def option(
    default: Any, help: str, *flags: str, least: float | None = None, metavar: str | None = None
) -> Any:
    """A field whose flag is `--its_name` and any `flags`, and whose value is at least `least`."""
    metadata = {"help": help, "flags": flags, "least": least, "metavar": metavar}
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeviceOptions:
    devices: int | None = option(
        None, "How many GPUs to use (default: all), or devices to simulate without one.", least=1
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepOptions(DeviceOptions):
    """The model, the batch's shape, the mesh and the strategy."""

    config: str = option("", "The model: a preset, a hub name or a folder.", "-c", metavar="MODEL")
    overrides: dict[str, Any] = option(
        {}, "Change a field of the model's config. Repeatable.", "--set", metavar="KEY=VALUE"
    )
    batch_size: int = option(2, "Rows a step on each data-parallel device.", "-b", least=1)
    max_length: int | None = option(
        None, f"Tokens a row (default: {DEFAULT_LENGTH}, or the model's limit).", "-l", least=2
    )
    seed: int = option(0, "For fresh weights, dropout and the order of the data.", least=0)
    tp: int = option(1, "Tensor-parallel devices. Data parallelism takes the rest.", least=1)
    pp: int = option(1, "Pipeline stages.", least=1)
    sp: int = option(1, "Sequence-parallel devices.", least=1)
    ep: int = option(1, "Expert-parallel devices, which are data-parallel ones too.", least=1)
    flash_attention: bool = option(
        False, "Insist on flash attention, which a GPU otherwise uses where it can.", "-a"
    )
    tuned: bool = option(True, "Use what `cai tune` saved for this model and shape (default).")
    strategy: dict[str, Any] = dataclasses.field(default_factory=dict)

    # Shorthands. Reading them fills in the fields above, and leaves these at their defaults.
    plugin: str | None = option(
        None, "ddp, zero1, zero2, fsdp, zero2_cpu, gemini, gemini_auto or hybrid_parallel.", "-p"
    )
    zero: int | None = option(None, "The ZeRO stage, 0 to 3 (default: 1).")
    microbatches: int | None = option(None, "Accumulate over slices of each batch.", least=1)
    pipeline_schedule: str | None = option(
        None, "1f1b (default), gpipe, interleaved or zero_bubble."
    )
    pipeline_chunks: int | None = option(None, "Parts of the model on each stage.", least=1)
    tensor_mode: str | None = option(None, "1d (default), 2d, 2.5d or 3d.")
    tensor_depth: int | None = option(None, "The depth of a 2.5d grid.", least=1)
    sequence_mode: str | None = option(None, "ring (default) or all_to_all.")
    remat: str | None = option(
        None, "What to recompute: auto (default), none, selective, full or offload."
    )
    offload: str | None = option(None, "What rests on the host: none, optimizer, all or auto.")
    offload_dir: str | None = option(None, "A folder for offloaded optimizer state.", metavar="DIR")
    gradient_checkpoint: bool | None = option(None, "The same as --remat full.", "-g")
    mixed_precision: str | None = option(
        None, "bf16, fp8, fp16 or fp32 (default: bf16, but training on CPUs is in fp32).", "-x"
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainOptions(StepOptions):
    dataset: list[str] = option(
        [],
        "A .txt, .md, .jsonl or .parquet file, a folder, or python-docs. Repeatable.",
        "-d",
        metavar="DATA",
    )
    text_column: str = option("text", "The field of JSONL and Parquet records to read.")
    tokenizer: str | None = option(None, "A hub name or a folder (default: the model's own).")
    num_epochs: int | None = option(
        None, "Passes over the data (default: 1, or as --steps needs).", "-e", least=1
    )
    steps: int | None = option(None, "Stop at this step, counted from the run's start.", least=1)
    lr: float = option(3e-4, "The peak learning rate, which decays to a tenth.", least=0)
    warmup_steps: int | None = option(
        None, f"Default: a tenth of the run, and at most {LONGEST_DEFAULT_WARMUP}.", "-s", least=0
    )
    weight_decay: float = option(0.1, "AdamW's weight decay.", "-w", least=0)
    gradient_clipping: float = option(1.0, "The largest gradient norm; 0 for none.", least=0)
    holdout: float = option(0.0, "The share of the rows to set aside and evaluate on.", least=0)
    eval_dataset: list[str] = option([], "Data to evaluate on instead. Repeatable.", metavar="DATA")
    eval_interval: int = option(0, "Steps between evaluations; 0 for only at the end.", least=0)
    save_dir: str | None = option(
        None, "The run's folder (default: a new one under runs/).", "-o", metavar="DIR"
    )
    save_interval: int = option(
        1000, "Steps between checkpoints; 0 for only at the end.", "-i", least=0
    )
    keep: int = option(3, "How many checkpoints to keep; 0 for all.", least=0)
    load: str | None = option(
        None, "Resume a run, or one of its steps, with its own options.", "-f", metavar="RUN"
    )
    tensorboard_dir: str | None = option(
        None, "Default: tensorboard/ in the run's folder.", "-t", metavar="DIR"
    )
    export: str | None = option(
        None, "At the end, write a folder that transformers loads.", metavar="DIR"
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class BenchmarkOptions(StepOptions):
    steps: int = option(10, "How many steps to time, after two to warm up.", least=1)
    virtual: int | None = option(None, "Only compile, for this many H100s. Needs no GPU.", least=1)
    packed: bool = option(False, "Give the batch labels and segment ids, as `cai train` does.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProfileOptions(BenchmarkOptions):
    steps: int = option(3, "How many steps to trace, after two to warm up.", least=1)
    trace_dir: str | None = option(
        None, "Where to leave the trace (default: a new folder under runs/).", "-o", metavar="DIR"
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TuneOptions(BenchmarkOptions):
    steps: int = option(10, "How many steps to time for each candidate.", least=4)
    packed: bool = option(True, "Tune on batches like those of `cai train` (default).")
    tuned: bool = option(True, "Save the winner for later runs (default).")
    budget: float = option(
        600.0, "Start no candidate that would end after this many.", least=0, metavar="SECONDS"
    )
