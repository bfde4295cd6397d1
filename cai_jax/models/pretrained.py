"""Matches a checkpoint's tensors with a model's parameters, and fills the model with them."""

import collections
import functools
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from cai_jax.errors import UsageError
from cai_jax.lazy_array import LazyArray
from cai_jax.models.config import ModelConfig
from cai_jax.models.weight_files import WeightFiles
from cai_jax.nn.moe import Routing

type Part = tuple[str, np.ndarray]  # a tensor's name, and its view of a parameter or of one expert


class Pretrained:
    """Weights that have been checked against a config, and not yet read."""

    def __init__(self, config: ModelConfig, folder: Path) -> None:
        self._config, self._files = config, WeightFiles(folder)
        self._names_in_files = self._match()

    def build(self, dropout_key: jax.Array) -> Any:
        model = self._config.abstract_model()
        parts: dict[int, list[Part]] = collections.defaultdict(list)
        for name, tensor in self._config.name_map.tensors(model).items():
            name = self._names_in_files[name]
            for variable, view in tensor.views(self._files.array(name)):
                parts[id(variable)].append((name, view))
        for _, variable in nnx.iter_graph(model):
            if isinstance(variable, nnx.Param):
                read = functools.partial(self._read, parts[id(variable)])
                lazy = LazyArray(variable.shape, np.dtype(np.float32), read)
                variable.set_raw_value(lazy.load_unless_deferred())
            elif isinstance(variable, Routing):
                variable.set_raw_value(jnp.zeros(variable.shape))
        streams = [node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.RngStream)]
        for index, stream in enumerate(streams):
            stream.key.set_raw_value(jax.random.fold_in(dropout_key, index))
            stream.count.set_raw_value(jnp.zeros_like(stream.count.get_raw_value()))
        return model

    def _read(self, parts: Sequence[Part], box: tuple[slice, ...]) -> np.ndarray:
        if len(box) == parts[0][1].ndim:
            return self._files.read(*parts[0], box)
        return np.stack([self._files.read(*part, box[1:]) for part in parts[box[0]]])

    def _match(self) -> dict[str, str]:
        name_map, files = self._config.name_map, self._files
        tensors = name_map.tensors(self._config.abstract_model())
        found = {
            name_map.prefix + name if name_map.prefix + name in tensors else name: name
            for name in files.names
            if not name_map.is_buffer(name)
        }
        if self._config.tie_word_embeddings:
            self._tie(found)
        self._refuse("lacks", tensors.keys() - found.keys())
        self._refuse("has the unexpected", found.keys() - tensors.keys())
        for name, tensor in tensors.items():
            if (shape := files.array(found[name]).shape) != tensor.shape:
                raise UsageError(
                    f"{self._config.source} has {name} in shape {shape}, but its config calls "
                    f"for {tensor.shape}; check config.json and the overrides."
                )
        return found

    def _tie(self, found: dict[str, str]) -> None:
        """A tied table may be stored under either of its names, or under both."""
        embed, head = (f"{self._config.name_map.modules[m]}.weight" for m in ("embed", "head"))
        if head not in found:
            return
        names = found.setdefault(embed, found[head]), found.pop(head)
        first, second = map(self._files.array, names)
        if first.shape != second.shape or not all(map(np.array_equal, first, second)):
            raise UsageError(
                f"{self._config.source} has a {head} that differs from {embed}, although they are "
                "tied; pass tie_word_embeddings=False."
            )

    def _refuse(self, verb: str, names: Collection[str]) -> None:
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise UsageError(
                f"{self._config.source} {verb} tensor {min(names)}{more} for a "
                f"{self._config.architecture}; check config.json and the overrides."
            )
