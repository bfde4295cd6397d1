"""From a preset, a hub name or a folder to the function that builds the model."""

import dataclasses
import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from flax import nnx

from cai_jax.errors import UsageError
from cai_jax.models import hub
from cai_jax.models.config import SOURCE, ModelConfig, refuse_unknown
from cai_jax.models.gpt2 import GPT2Config
from cai_jax.models.llama import LlamaConfig
from cai_jax.models.mixtral import MixtralConfig
from cai_jax.models.presets import PRESETS
from cai_jax.models.pretrained import Pretrained

FAMILIES: dict[str, type[ModelConfig]] = {
    family.model_type: family for family in (GPT2Config, LlamaConfig, MixtralConfig)
}


@dataclasses.dataclass(frozen=True)
class ModelFn:
    """Builds a model when called: on one device, or shard by shard within `create_state`."""

    config: ModelConfig
    seed: int = 0
    pretrained: Pretrained | None = dataclasses.field(default=None, repr=False)

    def __call__(self) -> Any:
        params_key, dropout_key = jax.random.split(jax.random.key(self.seed))
        if self.pretrained is not None:
            return self.pretrained.build(dropout_key)
        return self.config.build(nnx.Rngs(params=params_key, dropout=dropout_key))


def from_pretrained(name_or_dir: hub.Location, **config_overrides: Any) -> ModelFn:
    """A `model_fn` with the weights of a Hugging Face model.

    Args:
        name_or_dir: A hub name, or a folder with config.json and safetensors.
        config_overrides: Fields of config.json, such as `attn_pdrop=0.0`.
    """
    # The config comes first, so that a model that cannot be used is not downloaded.
    config = _parse(_stored_config(name_or_dir), config_overrides)
    return ModelFn(config, pretrained=Pretrained(config, hub.resolve(name_or_dir, weights=True)))


def from_config(
    name_or_dir: hub.Location | Mapping[str, Any], *, seed: int = 0, **config_overrides: Any
) -> ModelFn:
    """A `model_fn` with fresh weights, drawn from the distributions that transformers uses.

    Args:
        name_or_dir: One of `PRESETS`, a hub name, a folder, a config.json or its contents.
        config_overrides: Fields of config.json, such as `num_hidden_layers=2`.
    """
    return ModelFn(_parse(_any_config(name_or_dir), config_overrides), seed)


def _any_config(name: hub.Location | Mapping[str, Any]) -> Mapping[str, Any]:
    if isinstance(name, Mapping):
        return name
    if isinstance(name, str) and name in PRESETS:
        return PRESETS[name]
    if (path := Path(name).expanduser()).is_file() or path.suffix == ".json":
        return hub.read_json(path)
    try:
        return _stored_config(name)
    except UsageError as error:
        if path.exists() or len(path.parts) > 1:
            raise
        presets = difflib.get_close_matches(str(name).lower(), PRESETS) or PRESETS
        raise UsageError(f"{error} Or use a preset: {', '.join(presets)}.") from error


def _stored_config(name_or_dir: hub.Location) -> dict[str, Any]:
    folder = hub.fetch(name_or_dir, [hub.CONFIG])
    is_local = folder == Path(name_or_dir).expanduser()
    source = str(folder.resolve() if is_local else name_or_dir)
    return hub.read_json(folder / hub.CONFIG) | {SOURCE: source}


def _parse(fields: Mapping[str, Any], overrides: Mapping[str, Any]) -> ModelConfig:
    refuse_unknown([fields.get("model_type")], FAMILIES, "a supported model_type")
    return FAMILIES[fields["model_type"]].from_hf(fields, **overrides)
