"""Where a model's parameters lie among the tensors of a Hugging Face checkpoint."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import nnx

from cai_jax.errors import UsageError

_STORED_AS = {"kernel": "weight", "embedding": "weight", "scale": "weight", "bias": "bias"}
_STRIP_ROWS = 16


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """One tensor of a checkpoint: a vector or matrix that holds `variables` side by side.

    Attributes:
        input_dims: How many leading dimensions of a variable are the matrix's inputs.
        transposed: Whether the file has it as [outputs, inputs].
        index: Which part of its variable it holds: one expert's, or by default all of it.
    """

    variables: list[nnx.Variable]
    input_dims: int
    transposed: bool
    index: tuple[int, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        own = self.variables[0].shape[len(self.index) :]
        inputs = (math.prod(own[: self.input_dims]),) if self.input_dims else ()
        shape = (*inputs, len(self.variables) * math.prod(own[self.input_dims :]))
        return shape[::-1] if self.transposed else shape

    def views(self, stored: np.ndarray) -> list[tuple[nnx.Variable, np.ndarray]]:
        """Each variable with its part of `stored`. Nothing is copied, so parts can be written."""
        parts = np.split(stored.T if self.transposed else stored, len(self.variables), axis=-1)
        pairs = zip(self.variables, parts, strict=True)
        return [(v, part.reshape(v.shape[len(self.index) :])) for v, part in pairs]


@dataclasses.dataclass(frozen=True)
class NameMap:
    """A family's module paths and transformers' names for them.

    Attributes:
        prefix: What the names of the model's body begin with. Some checkpoints leave it out.
        modules: Paths to names; `{}` is a block's number. Modules that share a name are fused.
        transposed_kernels: Whether linear layers are stored as [outputs, inputs].
        buffers: A pattern for tensors that some checkpoints hold although they are not weights.
        kernels: Paths of bare kernels to names. A further `{}` counts along a leading axis.
    """

    prefix: str
    modules: Mapping[str, str]
    transposed_kernels: bool
    buffers: str
    kernels: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def tensors(self, model: nnx.Module) -> dict[str, StoredTensor]:
        """Every parameter of `model`, by the name of the tensor that holds it."""
        order = {pattern: index for index, pattern in enumerate(self.modules)}
        found = []
        for path, module in nnx.iter_modules(model):
            pattern = ".".join("{}" if isinstance(key, int) else str(key) for key in path)
            numbers = [key for key in path if isinstance(key, int)]
            for attribute, variable in vars(module).items():
                if not isinstance(variable, nnx.Param):
                    continue
                if stem := self.kernels.get(f"{pattern}.{attribute}"):
                    for index in np.ndindex(variable.shape[:-2]):
                        tensor = StoredTensor([], 1, self.transposed_kernels, index)
                        name = f"{stem.format(*numbers, *index)}.weight"
                        found.append(((numbers, len(order)), name, tensor, variable))
                    continue
                if pattern not in order or attribute not in _STORED_AS:
                    raise UsageError(
                        f"{'.'.join(map(str, (*path, attribute)))} has no place in a Hugging Face "
                        "checkpoint of this family; merge or remove it first."
                    )
                name = f"{self.modules[pattern].format(*numbers)}.{_STORED_AS[attribute]}"
                tensor = self._empty_tensor(module, attribute)
                found.append(((numbers, order[pattern]), name, tensor, variable))
        tensors: dict[str, StoredTensor] = {}
        for _, name, tensor, variable in sorted(found, key=lambda entry: entry[0]):
            tensors.setdefault(name, tensor).variables.append(variable)
        return tensors

    def is_buffer(self, name: str) -> bool:
        return re.search(self.buffers, name) is not None

    def _empty_tensor(self, module: Any, attribute: str) -> StoredTensor:
        if attribute == "kernel":
            return StoredTensor([], np.size(module.in_features), self.transposed_kernels)
        return StoredTensor([], int(attribute == "embedding"), transposed=False)


def copy_into(target: np.ndarray, source: np.ndarray) -> np.ndarray:
    """Transposes in strips that fit the cache, which is several times faster on a large matrix."""
    fastest, slowest = np.argmin(source.strides), np.argmax(source.strides)
    if source.size == 0 or fastest in (slowest, np.argmin(target.strides)):
        target[...] = source
        return target
    rows_per_index = source.size // (source.shape[fastest] * source.shape[slowest])
    step = max(_STRIP_ROWS // rows_per_index, 1)
    for start in range(0, source.shape[slowest], step):
        strip = (*[slice(None)] * slowest, slice(start, start + step))
        target[strip] = source[strip]
    return target
