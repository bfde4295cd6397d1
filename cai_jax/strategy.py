"""How a step uses its devices. The mesh says how many there are."""

import dataclasses
import math
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self, get_args, get_origin

from cai_jax.errors import UsageError

type ShardingRules = tuple[tuple[str, tuple[str | None, ...]], ...]

SCHEDULE_NAMES = ("1f1b", "gpipe", "interleaved", "zero_bubble")


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossScale:
    """The dynamic loss scale of `precision="fp16"`, with Colossal-AI's defaults.

    The scale grows after `growth_interval` finite steps in a row. It backs off at the
    `hysteresis`-th overflow since it last grew, and at every later one.
    """

    initial: float = 2.0**16
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 1000
    hysteresis: int = 2
    minimum: float = 1.0
    maximum: float = 2.0**32

    def __post_init__(self) -> None:
        _check_fields(self)
        if not self.minimum <= self.initial <= self.maximum:
            raise UsageError(f"A loss scale needs minimum <= initial <= maximum, but got {self}.")
        if not self.backoff_factor < 1 <= self.growth_factor:
            raise UsageError(f"A loss scale needs backoff_factor < 1 <= growth_factor: {self}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kernels:
    """The backend of each operation in `cai.nn`. A named backend raises where it cannot run.

    Attributes:
        attention: "flash" is "auto" without the last resort, XLA.
        prefer_mosaic: Whether "auto" takes our Mosaic kernels where they can run. They become the
            default once they have proved right and faster on a GPU.
        attention_tiles: For `attention="mosaic"`, a name in `pallas_kernels.flash_attention.TILES`.
        loss_chunk: How many tokens' logits the fused loss holds at once.
        tensor_overlap: Whether 1D tensor parallelism multiplies in pieces, to hide its exchanges.
    """

    attention: Literal["auto", "flash", "cudnn", "mosaic", "xla"] = "auto"
    cross_entropy: Literal["auto", "mosaic", "xla"] = "auto"
    norm: Literal["auto", "mosaic", "xla"] = "auto"
    feed_forward: Literal["auto", "mosaic", "xla"] = "auto"
    quantize: Literal["auto", "mosaic", "xla"] = "auto"
    experts: Literal["auto", "mosaic", "xla"] = "auto"
    prefer_mosaic: Literal[False, True] = False
    attention_tiles: str | None = None
    loss_chunk: int | None = None
    tensor_overlap: Literal[True, False] = True

    def __post_init__(self) -> None:
        _check_fields(self)
        if self.attention_tiles is None:
            return
        from pallas_kernels.flash_attention import TILES  # this file is read before JAX is

        if self.attention != "mosaic" or self.attention_tiles not in tuple(TILES):
            raise UsageError(
                f'attention_tiles needs attention="mosaic", and is one of {", ".join(TILES)}.'
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Strategy:
    """Settings that change a step's speed and memory, never its result beyond rounding.

    Example:
        >>> strategy = Strategy(zero=3, sharding_rules={r"up\\.kernel": (None, "tensor")})
        >>> Strategy.from_toml(strategy.to_toml()) == strategy
        True

    Attributes:
        zero: What is split over the data, expert and sequence axes: 1, master weights and optimizer
            state; 2, also accumulated gradients; 3, also the weights that the model computes with.
        precision: The type of matmuls and activations. "fp8" is bf16 with the blocks' linear
            layers in FP8. Master weights stay fp32.
        microbatches: How many consecutive slices of the batch to accumulate gradients over.
            By default one, or one for each pipeline stage.
        pipeline_schedule: "1f1b", "gpipe", "interleaved", "zero_bubble", or a `Schedule`'s rows.
        pipeline_chunks: How many parts of the model each stage holds: by default 2 if interleaved.
        tensor_mode: How the tensor axis is laid out: as a line, or as a grid of q x q ("2d"),
            q x q x `tensor_depth` ("2.5d") or q x q x q ("3d").
        sequence_mode: How attention spans the sequence axis: keys and values go round a "ring", or
            positions are traded for heads ("all_to_all").
        remat: What each block of a `Stack` keeps for the backward pass: everything ("none"), matmul
            and attention outputs ("selective"), its input ("full"), or the most that fits ("auto").
            "offload" keeps only its input too, and on the host.
        remat_share: The share of a Stack's blocks, from the first, that "selective" or "full"
            applies to. The others take the next lighter setting.
        offload: What rests in the host's memory: master weights and optimizer state ("optimizer");
            also the compute copies and gradients ("all"); or whatever does not fit ("auto").
        offload_dir: A folder for offloaded optimizer state, which then rests on its disk.
        disk_share: How much of that does. By default all, but under "auto" what the host has no
            room for.
        memory_budget_gib: How much of each GPU the two "auto" settings fill. A state, or an
            offloaded step, that needs more is refused.
        xla_options: Compiler options for the step, over our defaults. `XLA_FLAGS` wins over both.
        sharding_rules: Regular expressions, searched in dotted parameter paths, to partition specs
            over "tensor". The first match wins, over annotated and inferred specs alike.
        max_skipped_steps: How many non-finite steps in a row raise `NonFiniteError`. Under fp16
            only those at the minimum loss scale count.
    """

    zero: Literal[0, 1, 2, 3] = 1
    precision: Literal["bf16", "fp32", "fp16", "fp8"] = "bf16"
    microbatches: int | None = None
    remat: Literal["auto", "none", "selective", "full", "offload"] = "auto"
    sharding_rules: Mapping[str, Any] | ShardingRules = ()
    remat_share: float = 1.0
    xla_options: Mapping[str, Any] | tuple[tuple[str, Any], ...] = ()
    kernels: Kernels = dataclasses.field(default_factory=Kernels)
    loss_scale: LossScale = dataclasses.field(default_factory=LossScale)
    max_skipped_steps: int = 10
    pipeline_schedule: str | Sequence[str] = "1f1b"
    pipeline_chunks: int | None = None
    tensor_mode: Literal["1d", "2d", "2.5d", "3d"] = "1d"
    tensor_depth: int = 1
    sequence_mode: Literal["ring", "all_to_all"] = "ring"
    offload: Literal["none", "optimizer", "all", "auto"] = "none"
    offload_dir: str | None = None
    disk_share: float | None = None
    memory_budget_gib: float | None = None

    def __post_init__(self) -> None:
        _check_fields(self)
        if self.tensor_depth > 1 and self.tensor_mode != "2.5d":
            raise UsageError('tensor_depth has an effect only with tensor_mode="2.5d"; set both.')
        if self.precision != "fp16" and self.loss_scale != LossScale():
            raise UsageError('loss_scale has an effect only with precision="fp16"; set both.')
        if self.remat_share > 1 or (
            self.remat_share < 1 and self.remat in ("auto", "none", "offload")
        ):
            raise UsageError('remat_share is at most 1, and needs remat="selective" or "full".')
        self._check_offload()
        object.__setattr__(self, "pipeline_schedule", _frozen_schedule(self.pipeline_schedule))
        object.__setattr__(self, "xla_options", _frozen_options(self.xla_options))
        object.__setattr__(self, "sharding_rules", _frozen_rules(self.sharding_rules))

    @property
    def streams_blocks(self) -> bool:
        """Whether the passes move weights or activations between the host and the devices."""
        return self.offload == "all" or self.remat == "offload"

    @property
    def stage(self) -> int:
        """`zero`, but 2 for 1 if nothing is accumulated: they then differ only in their pacing."""
        return 2 if self.zero == 1 and (self.microbatches or 1) == 1 else self.zero

    @property
    def keeps_weights(self) -> bool:
        """Whether a block's backward pass finds its weights as the forward pass used them."""
        return self.zero < 3 and self.tensor_mode == "1d"

    @property
    def keeps_products(self) -> bool:
        """Whether some block keeps its matmuls' results, but recomputes their operands."""
        lightest = self.remat == "none" and not self.keeps_weights
        return lightest or self.remat == "selective" or self.remat_share < 1

    @property
    def delays_weight_gradients(self) -> bool:
        """Whether the schedule gives them a pass of their own."""
        return self.pipeline_schedule == "zero_bubble" or "W" in "".join(self.pipeline_schedule)

    def _check_offload(self) -> None:
        if self.offload_dir is not None:
            if not isinstance(self.offload_dir, str | os.PathLike) or not str(self.offload_dir):
                raise UsageError(f"offload_dir={self.offload_dir!r} must be the path of a folder.")
            if self.offload == "none":
                raise UsageError('offload_dir needs offload="optimizer", "all" or "auto"; set one.')
            folder = Path(self.offload_dir).expanduser().absolute()
            object.__setattr__(self, "offload_dir", str(folder))
        if self.disk_share is not None and (self.disk_share > 1 or self.offload_dir is None):
            raise UsageError("disk_share is at most 1, and needs an offload_dir.")

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def to_dict(self) -> dict[str, Any]:
        """The fields as TOML or JSON can hold them; "" stands for None in a partition spec."""
        fields = dataclasses.asdict(
            self, dict_factory=lambda items: {k: v for k, v in items if v is not None}
        ) | {"xla_options": dict(self.xla_options)}
        rules = dict(self.sharding_rules).items()
        return fields | {"sharding_rules": {k: [axis or "" for axis in v] for k, v in rules}}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        return _from_dict(cls, fields)

    def to_toml(self) -> str:
        import tomli_w  # so that training needs nothing beyond the JAX stack

        return tomli_w.dumps(self.to_dict())

    @classmethod
    def from_toml(cls, text: str) -> Self:
        try:
            return cls.from_dict(tomllib.loads(text))
        except tomllib.TOMLDecodeError as error:
            raise UsageError(f"The strategy is not valid TOML: {error}.") from None


def _from_dict(cls: Any, values: Mapping[str, Any]) -> Any:
    types = {field.name: field.type for field in dataclasses.fields(cls)}
    if unknown := sorted(values.keys() - types.keys()):
        raise UsageError(f"{cls.__name__} has no {unknown[0]!r}; it has {', '.join(types)}.")
    tables = {
        name: _from_dict(types[name], value)
        for name, value in values.items()
        if dataclasses.is_dataclass(types[name]) and isinstance(value, Mapping)
    }
    return cls(**{**values, **tables})


def _check_fields(settings: Any) -> None:
    """Holds each field to its annotation. Every number here has to be positive."""
    for field in dataclasses.fields(settings):
        value, kind = getattr(settings, field.name), field.type
        if get_origin(kind) is Literal:
            valid = any(value == v and type(value) is type(v) for v in get_args(kind))
            wanted = "one of " + ", ".join(map(repr, get_args(kind)))
        elif kind is int or (kind == int | None and value is not None):
            valid, wanted = type(value) is int and value > 0, "a whole number of at least 1"
        elif kind is float or (kind == float | None and value is not None):
            valid = type(value) in (int, float) and 0 < value < math.inf
            wanted = "a positive number"
        elif isinstance(kind, type) and dataclasses.is_dataclass(kind):
            valid, wanted = type(value) is kind, f"a cai.{kind.__name__}"
        else:
            continue
        if not valid:
            raise UsageError(f"{field.name}={value!r} is not supported; use {wanted}.")


def _frozen_schedule(schedule: Any) -> str | tuple[str, ...]:
    rows = getattr(schedule, "rows", schedule)
    if isinstance(rows, list | tuple) and rows and all(isinstance(row, str) for row in rows):
        return tuple(rows)
    if not isinstance(schedule, str) or schedule not in SCHEDULE_NAMES:
        raise UsageError(
            f"pipeline_schedule={schedule!r} is not supported; use one of "
            f"{', '.join(map(repr, SCHEDULE_NAMES))}, a cai.pipeline.Schedule, or its rows."
        )
    return schedule


def _frozen_options(options: Any) -> tuple[tuple[str, Any], ...]:
    items = tuple(dict(options).items()) if isinstance(options, Mapping | tuple) else None
    if items is None or not all(isinstance(value, bool | int | float | str) for _, value in items):
        raise UsageError(
            f"xla_options must map names to numbers, booleans or strings: {options!r}."
        )
    return tuple(sorted(items))


def _frozen_rules(rules: Any) -> ShardingRules:
    try:
        patterns = {
            re.compile(pattern).pattern: spec for pattern, spec in dict(rules or ()).items()
        }
        frozen = tuple((k, tuple(axis or None for axis in spec)) for k, spec in patterns.items())
    except (TypeError, ValueError, re.error) as error:
        raise UsageError(
            "sharding_rules must map regular expressions to partition specs, as in "
            f"{{r'up\\.kernel': (None, 'tensor')}}: {error}."
        ) from None
    for pattern, spec in frozen:
        if [axis for axis in spec if axis] not in ([], ["tensor"]):
            raise UsageError(
                f"The sharding rule {pattern!r} is {patterns[pattern]!r}, but a rule holds None "
                "for each dimension and 'tensor' for at most one; `zero` splits over 'data'."
            )
    return frozen
