"""Who attends to whom, in the form that the attention backends share."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from cai_jax.jax_private import Heads

type Documents = Int[Array, "batch length"]  # 0, 1, 2, ... along each row
type Lengths = Int[Array, " batch"]
# A flash kernel, which knows padding only at the end of a row, and gives zeros there.
type Kernel = Callable[[Heads, Heads, Heads, Documents | None, Lengths | None], Heads]


@dataclasses.dataclass(frozen=True)
class Pattern:
    causal: bool
    window: int | None
    scale: float


def begins_document(segment_ids: Int[Array, "batch length"]) -> Bool[Array, "batch length"]:
    """Where a run of equal ids starts, other than each row's first."""
    return jnp.pad(segment_ids[:, 1:] != segment_ids[:, :-1], ((0, 0), (1, 0)))


def number_documents(segment_ids: Int[Array, "batch length"]) -> Documents:
    """Numbers each row's runs of equal ids from 0."""
    return begins_document(segment_ids).cumsum(1, dtype=jnp.int32)


def with_padding_last(
    kernel: Kernel,
    q: Heads,
    k: Heads,
    v: Heads,
    documents: Documents | None,
    mask: Bool[Array, "batch length"] | None,
) -> Heads:
    """Runs `kernel` with each row's real tokens moved to the front, and moves them back."""
    if mask is None:
        return kernel(q, k, v, documents, None)
    lengths = mask.sum(1, dtype=jnp.int32)
    destination = jnp.where(mask, mask.cumsum(1), lengths[:, None] + (~mask).cumsum(1)) - 1
    rows, positions = jnp.indices(mask.shape, sparse=True)
    source = jnp.zeros_like(destination).at[rows, destination].set(positions)
    q, k, v = (_permute(x, source, destination) for x in (q, k, v))
    if documents is not None:
        documents = number_documents(documents[rows, source])
    return _permute(kernel(q, k, v, documents, lengths), destination, source)


@jax.custom_vjp
def _permute(x: Heads, source: Array, inverse: Array) -> Heads:
    return jax.vmap(lambda row, index: row[index])(x, source)


_permute.defvjp(  # a gather by the inverse, where autodiff would scatter
    lambda x, source, inverse: (_permute(x, source, inverse), (inverse, source)),
    lambda indices, gradient: (_permute(gradient, *indices), None, None),
)
