"""From flags and TOML files to checked options. Imports no JAX."""

import dataclasses
import difflib
import math
import tomllib
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cai_jax.errors import UsageError

type Settings = dict[str, Any]  # only the options that one source gives

_DATA_ONLY = {"tp": 1, "pp": 1}
_PLUGINS: dict[str, Settings] = {
    "ddp": {"zero": 0, **_DATA_ONLY},
    "zero1": {"zero": 1, **_DATA_ONLY},
    "zero2": {"zero": 2, **_DATA_ONLY},
    "fsdp": {"zero": 3, **_DATA_ONLY},
    "zero2_cpu": {"zero": 2, "offload": "optimizer", **_DATA_ONLY},
    "gemini": {"zero": 3, "offload": "optimizer", "pp": 1},
    "gemini_auto": {"zero": 3, "offload": "auto", "pp": 1},
    "hybrid_parallel": {},
}
_STRATEGY_FIELDS = {
    "zero": "zero",
    "microbatches": "microbatches",
    "pipeline_schedule": "pipeline_schedule",
    "pipeline_chunks": "pipeline_chunks",
    "tensor_mode": "tensor_mode",
    "tensor_depth": "tensor_depth",
    "sequence_mode": "sequence_mode",
    "remat": "remat",
    "offload": "offload",
    "offload_dir": "offload_dir",
    "mixed_precision": "precision",
}
_RUN_LENGTH = {"steps", "num_epochs"}
_KIND_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "a string",
    list: "a string or a list of them",
    dict: "a table",
}


def gather(options: type, file: Path | None, flags: Mapping[str, Any]) -> Settings:
    """What a TOML file and the flags say about the dataclass `options`. Flags win."""
    from_file = read_settings(options, file) if file else {}
    return merge(from_file, _normalized(options, flags))


def read_settings(options: type, file: Path) -> Settings:
    try:
        return _normalized(options, tomllib.loads(file.read_text(encoding="utf-8-sig")))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{file} is not valid TOML: {error}.") from None
    except UsageError as error:
        raise UsageError(f"{file}: {error}") from None


def merge(weaker: Settings, stronger: Settings) -> Settings:
    if stronger.keys() & _RUN_LENGTH:  # a new length is not capped by the old one
        weaker = {name: value for name, value in weaker.items() if name not in _RUN_LENGTH}
    return merge_tables(weaker, stronger)


def kind_of(field: dataclasses.Field) -> Any:
    """A field's type, less `| None` and what it contains."""
    kind = field.type
    if isinstance(kind, types.UnionType):
        kind = typing.get_args(kind)[0]
    return typing.get_origin(kind) or kind


def merge_tables(weaker: Settings, stronger: Settings) -> Settings:
    tables = {
        name: merge_tables(weaker[name], value)
        for name, value in stronger.items()
        if isinstance(value, dict) and isinstance(weaker.get(name), dict)
    }
    return weaker | stronger | tables


def _normalized(options: type, given: Mapping[str, Any]) -> Settings:
    fields = {field.name: field for field in dataclasses.fields(options)}
    for name in given:
        if name not in fields:
            close = difflib.get_close_matches(name, fields, n=1)
            hint = f"did you mean {close[0]!r}?" if close else "the keys are the flags' long names."
            raise UsageError(f"There is no option {name!r}; {hint}")
    return _without_shorthands({name: _checked(fields[name], given[name]) for name in given})


def _checked(field: dataclasses.Field, value: Any) -> Any:
    kind, least = kind_of(field), field.metadata.get("least")
    if kind is list and isinstance(value, str):
        value = [value]
    if kind is float and type(value) is int:
        value = float(value)
    if type(value) is not kind or (kind is list and any(type(x) is not str for x in value)):
        raise UsageError(f"{field.name} must be {_KIND_NAMES[kind]}, not {value!r}.")
    if least is not None and not least <= value < math.inf:
        raise UsageError(f"{field.name} must be {_KIND_NAMES[kind]} from {least} up, not {value}.")
    if kind is int and value >= 2**31:  # counts and seeds become int32 on the devices
        raise UsageError(f"{field.name} must be below {2**31}, not {value}.")
    if value == "":
        raise UsageError(f"{field.name} is empty; give it a value or leave it out.")
    return value


def _without_shorthands(settings: Settings) -> Settings:
    """Leaves one spelling of each setting, so that a stronger source can replace it."""
    strategy = dict(settings.pop("strategy", {}))
    origins = {name: f"strategy.{name} = {value!r}" for name, value in strategy.items()}
    origins |= {axis: f"--{axis} {settings.get(axis)}" for axis in _DATA_ONLY}

    def imply(name: str, value: Any, origin: str) -> None:
        if (settings if name in _DATA_ONLY else strategy).setdefault(name, value) != value:
            fix = "use -p hybrid_parallel" if origin.startswith("--plugin") else "give only one"
            raise UsageError(f"{origin} contradicts {origins[name]}; {fix}.")
        origins[name] = origin

    for shorthand, name in _STRATEGY_FIELDS.items():
        if (value := settings.pop(shorthand, None)) is not None:
            imply(name, value, f"--{shorthand} {value}")
    if (recompute := settings.pop("gradient_checkpoint", None)) is not None:
        imply("remat", "full" if recompute else "none", "--gradient_checkpoint")
    if (plugin := settings.pop("plugin", None)) is not None:
        if plugin not in _PLUGINS:
            raise UsageError(f"The plugin {plugin} is unknown; use {', '.join(_PLUGINS)}.")
        for name, value in _PLUGINS[plugin].items():
            imply(name, value, f"--plugin {plugin}")
    return settings | ({"strategy": strategy} if strategy else {})
