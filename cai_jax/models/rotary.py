"""The angles of rotary position embeddings, and how Hugging Face configs spell them."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from cai_jax.errors import UsageError
from cai_jax.models.config import check_fields, refuse_unknown
from cai_jax.nn.rotary import Angles

type Rotation = tuple[Angles, Angles]  # cosines and sines

_SCALING_FIELDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


@dataclasses.dataclass(frozen=True)
class RopeScaling:
    """How rotation is slowed down to reach a longer context."""

    rope_type: str
    factor: float
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    original_max_position_embeddings: int | None = None

    def __post_init__(self) -> None:
        check_fields(self)

    @classmethod
    def from_hf(cls, fields: Mapping[str, Any]) -> Self | None:
        if fields and not fields.keys() & {"rope_type", "type"}:
            raise UsageError("Rope scaling needs a rope_type: linear or llama3.")
        rope_type = fields.get("rope_type", fields.get("type", "default"))
        refuse_unknown([rope_type], _SCALING_FIELDS, "an implemented rope_type")
        names = _SCALING_FIELDS[rope_type]
        known = ("type", *(field.name for field in dataclasses.fields(cls)))
        refuse_unknown(fields, known, "an implemented field of rope_scaling")
        if missing := [name for name in names if fields.get(name) is None]:
            raise UsageError(f"Rope scaling of type {rope_type!r} needs {', '.join(missing)}.")
        return cls(rope_type, **{name: fields[name] for name in names}) if names else None

    def __call__(self, frequencies: np.ndarray) -> np.ndarray:
        slowed = frequencies / self.factor
        low, high = self.low_freq_factor, self.high_freq_factor
        if low is None or high is None:
            return slowed
        # Llama 3 slows only the waves that make few turns within the original context.
        turns = frequencies * self.original_max_position_embeddings / (2 * np.pi)
        kept = np.interp(turns, (low, high), (0, 1))
        return kept * frequencies + (1 - kept) * slowed


def respell_rope(fields: dict[str, Any]) -> dict[str, Any]:
    """Config fields with `rope_theta` and a parsed `rope_scaling`, from either spelling."""
    if not fields.keys() & {"rope_scaling", "rope_parameters"}:
        return fields
    nested = fields.pop("rope_parameters", None)
    scaling = fields.get("rope_scaling") or nested or {}
    if not isinstance(scaling, Mapping):
        raise UsageError(f"rope_scaling and rope_parameters must be dicts, not {scaling!r}.")
    scaling = dict(scaling)
    for name in scaling.keys() & {"rope_theta", "partial_rotary_factor"}:
        fields[name] = scaling.pop(name)
    return fields | {"rope_scaling": tuple(scaling.items())}


def rotation(
    positions: Int[Array, "#batch length"], head_dim: int, theta: float, scaling: RopeScaling | None
) -> Rotation:
    # Rounded as in transformers, since a distant position multiplies the last bit.
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / head_dim
    frequencies = 1 / np.float32(theta) ** exponents
    frequencies = scaling(frequencies) if scaling else frequencies
    angles = positions[..., None].astype(jnp.float32) * frequencies.astype(np.float32)
    return jnp.cos(angles), jnp.sin(angles)
