"""A stored array that stays in its tier until it is read."""

import dataclasses
import math
from typing import Any

import jax

from cai_jax.zero.placement import Placement


@dataclasses.dataclass(frozen=True, eq=False)
class Resting:
    placement: Placement
    stored: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.placement.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def on_devices(self) -> jax.Array:
        """In its own shape."""
        return self.placement.on_device.view(self.placement.fetch(self.stored))
