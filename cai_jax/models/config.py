"""A model's config.json as a frozen, checked value. Each family adds its own fields."""

import abc
import dataclasses
import difflib
import functools
import json
import math
import typing
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

import jax
from flax import nnx

from cai_jax.errors import UsageError
from cai_jax.models.name_map import NameMap

SOURCE = "_name_or_path"

_PASSED_ON = ("bos_token_id", "eos_token_id", "pad_token_id", "use_cache")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig(abc.ABC):
    """Fields have the names and defaults that transformers gives them.

    Attributes:
        uninterpreted: The rest of config.json, as JSON so that it can be hashed.
    """

    model_type: ClassVar[str]
    architecture: ClassVar[str]
    name_map: ClassVar[NameMap]
    # Fields that change the mathematics, with the only values that are implemented.
    implemented: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "auto_map": (None,),
        "is_causal": (True,),
        "pruned_heads": ({}, None),
        "quantization_config": (None,),
    }

    vocab_size: int
    tie_word_embeddings: bool
    initializer_range: float = 0.02
    uninterpreted: str = dataclasses.field(default="{}", repr=False)

    def __post_init__(self) -> None:
        check_fields(self)

    @abc.abstractmethod
    def build(self, rngs: nnx.Rngs) -> Any:
        """The model, with fresh weights."""

    @property
    @abc.abstractmethod
    def depth(self) -> int: ...

    @property
    @abc.abstractmethod
    def width(self) -> int: ...

    @property
    def max_length(self) -> int | None:
        """The longest row that the model can take, or None if it has no hard limit."""
        return None

    @property
    def source(self) -> str | None:
        """The hub name or folder that this config was read from."""
        return json.loads(self.uninterpreted).get(SOURCE) or None

    @property
    def parameter_count(self) -> int:
        _, params, _ = _abstract_parts(self)
        return sum(leaf.size for leaf in jax.tree.leaves(params))

    def flops_per_token(self, length: int) -> int:
        """Of a forward and backward pass, with causal attention and without recomputation."""
        return 6 * self.parameter_count + 6 * self.depth * length * self.width

    def abstract_model(self) -> Any:
        """The model with shapes in place of arrays."""
        return nnx.merge(*_abstract_parts(self), copy=True)

    def to_hf(self) -> dict[str, Any]:
        """The contents of config.json."""
        fields = dataclasses.asdict(
            self, dict_factory=lambda items: {k: v for k, v in items if v is not None}
        )
        identity = {"model_type": self.model_type, "architectures": [self.architecture]}
        return json.loads(fields.pop("uninterpreted")) | fields | identity

    @classmethod
    def from_hf(cls, fields: Mapping[str, Any], /, **overrides: Any) -> Self:
        names = [field.name for field in dataclasses.fields(cls) if field.name != "uninterpreted"]
        fields, overrides = cls._respelt(dict(fields)), cls._respelt(overrides)
        known = {*names, *cls.implemented, *_PASSED_ON, *fields} - {"model_type"}
        refuse_unknown(overrides, known, f"a field of a {cls.model_type} config")
        fields |= overrides
        for name, values in cls.implemented.items():
            if fields.get(name, values[0]) not in values:
                raise UsageError(
                    f"{name}={fields[name]!r} is not implemented for {cls.model_type} models; "
                    f"only {' or '.join(map(repr, values))} is."
                )
        skipped = {*names, "model_type", "architectures"}
        rest = {name: value for name, value in fields.items() if name not in skipped}
        return cls(
            **{name: fields[name] for name in names if name in fields},
            uninterpreted=json.dumps(rest, sort_keys=True, default=str),
        )

    @classmethod
    def _respelt(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """`fields` with transformers' other spellings turned into this class's."""
        return fields


def refuse_unknown(names: Iterable[Any], known: Iterable[str], what: str) -> None:
    known = sorted(known)
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}."
            raise UsageError(f"{name!r} is not {what}; {hint}")


def check_fields(config: Any) -> None:
    """Checks a dataclass's values against their annotations, since they come from a file."""
    for name, annotation in _annotations(type(config)).items():  # type: ignore[arg-type]
        value, types = getattr(config, name), typing.get_args(annotation) or (annotation,)
        if value is None and type(None) in types:
            continue
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if name.endswith(("dropout", "pdrop", "noise", "coef")):
            wanted, valid = "at least 0 and below 1", is_number and 0 <= value < 1
        elif float in types:
            wanted, valid = "a positive number", is_number and 0 < value < math.inf
        elif int in types and not name.endswith("_id"):
            wanted, valid = "a positive integer", type(value) is int and value > 0
        else:
            wanted, valid = f"of type {types[0].__name__}", isinstance(value, types)
        if not valid:
            raise UsageError(f"The config's {name} must be {wanted}, not {value!r}.")


def check_divides(part: str, whole: str, config: ModelConfig) -> None:
    divisor, total = getattr(config, part), getattr(config, whole)
    if divisor and total % divisor:
        raise UsageError(f"The config's {part}={divisor} must divide its {whole}={total}.")


@functools.cache
def _annotations(cls: type) -> dict[str, Any]:
    hints = typing.get_type_hints(cls)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


@functools.lru_cache(maxsize=16)
def _abstract_parts(config: ModelConfig) -> tuple[Any, nnx.State, nnx.State]:
    return jax.eval_shape(lambda: nnx.split(config.build(nnx.Rngs(0)), nnx.Param, ...))
