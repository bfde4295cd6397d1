"""Who attends to whom, in the form that the attention backends share."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from cai_jax.jax_private import Heads
from pallas_kernels.flash_attention import Mask, Spans, make_mask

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


def real_tokens_before(mask: Bool[Array, "batch length"]) -> Int[Array, "batch length_and_one"]:
    """Each position, and the row's end. For a real token, this count is its place."""
    return jnp.pad(mask.cumsum(1, dtype=jnp.int32), ((0, 0), (1, 0)))


def spans_of(
    batch: int,
    length: int,
    pattern: Pattern,
    documents: Documents | None,
    mask: Bool[Array, "batch length"] | None,
) -> Mask:
    """The places that each position meets. Padding meets none."""
    window = pattern.window if mask is None else None
    whole = make_mask(batch, length, causal=pattern.causal, window=window, documents=documents)
    if mask is None:
        return whole
    before, reach = real_tokens_before(mask), pattern.window or length

    def by_place(spans: Spans) -> Spans:
        start, stop = (jnp.take_along_axis(before, bound, 1) for bound in spans)
        start = jnp.maximum(start, before[:, :-1] - reach + 1)
        return Spans(start, jnp.where(mask, jnp.minimum(stop, before[:, :-1] + reach), 0))

    return Mask(*map(by_place, whole))


def padding_last(mask: Bool[Array, "batch length"]) -> tuple[Array, Array]:
    """The order that puts each row's real tokens first, and its inverse."""
    before = mask.cumsum(1)
    destination = jnp.where(mask, before, before[:, -1:] + (~mask).cumsum(1)) - 1
    rows, positions = jnp.indices(mask.shape, sparse=True)
    return jnp.zeros_like(destination).at[rows, destination].set(positions), destination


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
    lengths, (source, destination) = mask.sum(1, dtype=jnp.int32), padding_last(mask)
    q, k, v = (permute(x, source, destination) for x in (q, k, v))
    if documents is not None:
        documents = number_documents(jnp.take_along_axis(documents, source, 1))
    return permute(kernel(q, k, v, documents, lengths), destination, source)


@jax.custom_vjp
def permute(x: Heads, source: Array, inverse: Array) -> Heads:
    return jax.vmap(lambda row, index: row[index])(x, source)


permute.defvjp(  # a gather by the inverse, where autodiff would scatter
    lambda x, source, inverse: (permute(x, source, inverse), (inverse, source)),
    lambda indices, gradient: (permute(gradient, *indices), None, None),
)
