"""Writes a model as a folder that transformers loads."""

import json
import math
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.typing import DTypeLike

from cai_jax.errors import UsageError
from cai_jax.models import export_folder, hub
from cai_jax.models.causal_lm import CausalLM
from cai_jax.models.config import SOURCE, ModelConfig, refuse_unknown
from cai_jax.models.name_map import StoredTensor, copy_into
from cai_jax.state import TrainState
from cai_jax.zero.placement import is_abstract
from cai_jax.zero.resting import Resting

type Shard = dict[str, StoredTensor]

_DTYPES = ("float32", "bfloat16", "float16")


def save_pretrained(
    dir: hub.Location,
    state_or_model: TrainState | CausalLM,
    *,
    dtype: DTypeLike = "float32",
    tokenizer_from: hub.Location | None = None,
    max_shard_bytes: int = 2 * 10**9,
) -> None:
    """Exports a model's config, weights and tokenizer. On several hosts, call it on each.

    Args:
        dir: A folder that holds no model, or an earlier export, which is replaced.
        dtype: `"float32"`, `"bfloat16"` or `"float16"`.
        tokenizer_from: The hub name or folder whose tokenizer and generation files are copied.
            By default, the one that the model came from.
        max_shard_bytes: The size past which weights are split into files. The host holds one.
    """
    model, folder = _language_model(state_or_model), Path(dir).expanduser()
    dtype_name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    refuse_unknown([dtype_name], _DTYPES, "a dtype to export in")
    dtype = jnp.dtype(dtype_name)
    shards = _shards(model.config.name_map.tensors(model), dtype.itemsize, max_shard_bytes)
    copied = _tokenizer_files(tokenizer_from, model.config)
    export_folder.check_destination(folder, [hub.CONFIG, *(path.name for path in copied)])
    if jax.process_index() == 0:
        _write(folder, model.config, shards, dtype, copied)
    else:  # every host takes part in gathering each tensor
        for shard in shards.values():
            for name, tensor in shard.items():
                _assemble(name, tensor, dtype)
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("save_pretrained")


def _language_model(state_or_model: Any) -> CausalLM:
    is_state = isinstance(state_or_model, TrainState)
    model = state_or_model.resting_model() if is_state else state_or_model
    if not isinstance(model, CausalLM):
        raise UsageError(
            "save_pretrained takes a model built by from_pretrained or from_config, or its state, "
            f"not a {type(model).__name__}. If yours wraps such a model, pass that attribute."
        )
    table = model.embed.embedding.get_raw_value()
    if is_abstract(table.stored if isinstance(table, Resting) else table):
        raise UsageError("An abstract state has no weights to export; restore or create one.")
    return model


def _tokenizer_files(origin: hub.Location | None, config: ModelConfig) -> list[Path]:
    def files_of(location: hub.Location) -> list[Path]:
        folder = hub.resolve(location, weights=False)
        return [folder / name for name in hub.TOKENIZER_FILES if (folder / name).is_file()]

    if origin is not None:
        files = files_of(origin)
        if all(path.name == "generation_config.json" for path in files):
            raise UsageError(f"{origin} has no tokenizer files; change tokenizer_from.")
        return files
    try:
        return files_of(config.source) if config.source else []
    except UsageError as error:  # trained weights matter more than a source that has since moved
        warnings.warn(f"Exporting without a tokenizer: {error}", stacklevel=3)
        return []


def _shards(tensors: Shard, itemsize: int, max_bytes: int) -> dict[str, Shard]:
    """The tensors by the name of their file. One that is larger than the limit lies alone."""
    shards: list[Shard] = []
    room = 0
    for name, tensor in tensors.items():
        size = math.prod(tensor.shape) * itemsize
        if size > room:
            shards.append({})
            room = max_bytes
        shards[-1][name] = tensor
        room -= size
    if len(shards) == 1:
        return {hub.WEIGHTS: shards[0]}
    return {f"model-{i:05}-of-{len(shards):05}.safetensors": s for i, s in enumerate(shards, 1)}


def _write(
    folder: Path,
    config: ModelConfig,
    shards: Mapping[str, Shard],
    dtype: np.dtype,
    copied: list[Path],
) -> None:
    save_file = hub.import_extra("safetensors.numpy").save_file
    write_errors = (OSError, hub.import_extra("safetensors").SafetensorError)
    fields = config.to_hf() | {"dtype": dtype.name, "torch_dtype": dtype.name}
    fields.pop(SOURCE, None)
    try:
        with export_folder.staged(folder) as staging:
            _write_json(staging / hub.CONFIG, fields)
            for path in copied:
                shutil.copyfile(path, staging / path.name)
            for file, shard in shards.items():
                save_file(
                    {name: _assemble(name, tensor, dtype) for name, tensor in shard.items()},
                    staging / file,
                    metadata={"format": "pt"},
                )
                shutil.copymode(staging / hub.CONFIG, staging / file)  # it ignores the umask
            if len(shards) > 1:
                size = sum(math.prod(t.shape) for shard in shards.values() for t in shard.values())
                index = {
                    "metadata": {"total_size": size * dtype.itemsize},
                    "weight_map": {name: file for file in shards for name in shards[file]},
                }
                _write_json(staging / hub.WEIGHTS_INDEX, index)
    except write_errors as error:
        raise UsageError(f"Cannot export to {folder}: {error}.") from error


def _assemble(name: str, tensor: StoredTensor, dtype: np.dtype) -> np.ndarray:
    stored = np.empty(tensor.shape, dtype)
    for variable, view in tensor.views(stored):
        try:
            with np.errstate(over="raise"):
                copy_into(view, _on_host(variable.get_raw_value(), tensor.index))
        except FloatingPointError as error:
            raise UsageError(f"{name} overflows {dtype.name}; export in float32.") from error
    return stored


def _on_host(array: Any, index: tuple[int, ...]) -> np.ndarray:
    array = array.on_devices() if isinstance(array, Resting) else array
    is_remote = isinstance(array, jax.Array) and not array.is_fully_addressable
    if isinstance(array, jax.Array) and (index or is_remote):
        array = jax.device_put(array, array.sharding.with_memory_kind("device"))
    array = array[index] if index else array
    if is_remote:
        return multihost_utils.process_allgather(array, tiled=True)
    # An array keeps its host copy for as long as it lives, so a short-lived twin is converted.
    return np.asarray(jax.device_put(array, may_alias=False))


def _write_json(path: Path, contents: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(contents, indent=2, sort_keys=True) + "\n")
