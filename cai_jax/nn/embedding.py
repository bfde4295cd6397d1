"""What stands in for `nnx.Embed` in a step: the same lookup, with a sound and cheap gradient."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import P
from jaxtyping import Array, Float, Int

from cai_jax.sharding.activations import (
    axes_in,
    gathered_spec,
    shards_first,
    shards_joined,
    stream_spec,
)
from cai_jax.sharding.context import axes_that_divide, axis_size
from cai_jax.sharding.mesh import SEQUENCE
from cai_jax.sharding.reshard import constrain, reshard


def replace_lookups(model: nnx.Module) -> None:
    for _, module in nnx.iter_modules(model):
        if type(module) is nnx.Embed:
            module.__class__ = _Embed


class _Embed(nnx.Embed):
    def __call__(self, inputs: Int[Array, "*batch"], out_sharding: Any = None) -> Array:
        if not jnp.issubdtype(inputs.dtype, jnp.integer) or self.num_embeddings == 1:
            return super().__call__(inputs, out_sharding)
        rows = _look_up(self.embedding[...].astype(self.dtype), inputs)
        whole, split = gathered_spec(rows), stream_spec(rows)
        return reshard(rows, (whole, split), (split, whole))


@jax.custom_jvp
def _look_up(table: Float[Array, "rows width"], ids: Int[Array, "*batch"]) -> Array:
    return jnp.take(table, ids, axis=0)


def _tangent(tangent: Array, rows: Array, _: Array, ids: Array) -> Array:
    """Written for its transpose, in which each shard of the tokens sums its own in fp32.

    In bf16 a token's sum would stop growing after 256 occurrences. The shards' sums then meet in
    the compute type, as every other weight's do, and so in the same collective as a tied head's.
    """
    by_row = axes_in(*gathered_spec(rows)[:1])
    by_position = axes_in(ids.ndim > 1 and axes_that_divide(ids.shape[1], SEQUENCE))
    shards = shards_first(jnp.atleast_1d(ids), axis_size(*by_row), axis_size(*by_position))
    spec = P(by_row + by_position or None, P.UNCONSTRAINED, P.UNCONSTRAINED)
    copies = constrain(jax.lax.broadcast(tangent, (len(shards),)), [spec])
    take = jax.vmap(lambda table, ids: jnp.take(table, ids, axis=0, fill_value=0))
    taken = take(copies.astype(jnp.float32), shards).astype(rows.dtype)
    return shards_joined(taken, axis_size(*by_row)).reshape(rows.shape)


_look_up.defjvps(_tangent, None)
