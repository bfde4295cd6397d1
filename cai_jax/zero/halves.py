"""An fp32 master weight as its bf16 compute copy and 16 more bits, of which only those travel."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, BFloat16, Float32, UInt16

_HALF = 16  # bits


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Halves:
    high: BFloat16[Array, "*shape"]
    low: UInt16[Array, "*shape"]

    def delete(self) -> None:
        self.high.delete()
        self.low.delete()


def split(weight: Float32[Array, "*shape"]) -> Halves:
    """Rounds to the nearest bf16, and ties away from zero: ties to even would need a 17th bit."""
    # The carry could turn some other NaN's bits into a number's.
    bits = jnp.where(jnp.isnan(weight), jnp.nan, weight).view(jnp.uint32)
    high = (bits + (1 << _HALF - 1)) >> _HALF
    return Halves(high.astype(jnp.uint16).view(jnp.bfloat16), bits.astype(jnp.uint16))


def join(halves: Halves) -> Float32[Array, "*shape"]:
    high, low = halves.high.view(jnp.uint16).astype(jnp.uint32), halves.low.astype(jnp.uint32)
    carry = low >> _HALF - 1
    return ((high - carry) << _HALF | low).view(jnp.float32)
