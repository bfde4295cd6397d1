"""A language model's logits, exponentiated in the epilogue of the matmul that makes them.

That is a softmax but for one factor a row, which the gradients' matmuls can apply to their narrow
side. So no pass over the logits is left. The shift that keeps the exponentials in range must be
known beforehand: any one logit of the row will do, unless the largest is far above it.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels import _matmul
from pallas_kernels._matmul import Strip
from pallas_kernels._matmul_plan import COLUMNS, PIECE
from pallas_kernels._pipeline import MATRIX, PER_ROW, along_rows
from pallas_kernels._streaming import Ref

# Up to e to this power, a row's sum and its reciprocal stay far inside the range of bf16.
_LARGEST_EXPONENT = 60.0


class Exponentials(NamedTuple):
    """`exp(logits - shifts)`, but zero at each row's label and in the columns of padding."""

    values: Float[Array, "rows columns"]
    sums: Float32[Array, " rows"]
    shifts: Float32[Array, " rows"]


def unsupported(width: int, dtype: DTypeLike) -> str | None:
    """Why the kernel cannot take states of this width and type, or None."""
    if jnp.dtype(dtype) != jnp.bfloat16:
        return f"{jnp.dtype(dtype).name} is not bfloat16"
    return _matmul.unsupported(PIECE, width, COLUMNS, dtype)


def reference(
    states: Float[Array, "rows width"],
    table: Float[Array, "columns width"],
    valid: Int32[Array, ""],
    labels: Int32[Array, " rows"],
    some_logits: Float32[Array, " rows"],
) -> Exponentials:
    """For the logits `states @ table.T`, of which the first `valid` columns are real.

    Args:
        labels: A label that is no real column leaves its whole row in.
        some_logits: Any one real logit of each row. No shift is less.
    """
    logits = jnp.einsum("rw,cw->rc", states, table).astype(jnp.float32)
    columns = jnp.arange(len(table))
    logits = jnp.where((columns < valid) & (columns != labels[:, None]), logits, -jnp.inf)
    shifts = jnp.maximum(logits.max(axis=1), some_logits)
    values = jnp.exp(logits - shifts[:, None])
    return Exponentials(values.astype(states.dtype), values.sum(axis=1), shifts)


@jax.jit
def exponentials(
    states: Float[Array, "rows width"],
    table: Float[Array, "columns width"],
    valid: Int32[Array, ""],
    labels: Int32[Array, " rows"],
    some_logits: Float32[Array, " rows"],
) -> Exponentials:
    """`reference` as a kernel, with shifts of its own choice. Not differentiable."""
    if reason := unsupported(states.shape[1], states.dtype):
        raise ValueError(f"The exponentials kernel cannot take this input: {reason}.")
    rows, covered = len(states), _matmul.covered_rows(len(states))
    if not labels.shape == some_logits.shape == (rows,):
        raise ValueError(f"{rows} rows need as many labels and logits, not {labels.shape}.")
    per_tile = jax.ShapeDtypeStruct((len(table) // COLUMNS, covered), jnp.float32)

    def run(name: str, shifts: Array, **options: object) -> list[Array]:
        per_row = (jnp.pad(each, (0, covered - rows)) for each in (labels, shifts))
        return _matmul.matmul(
            name,
            _epilogue,
            states,
            [table],
            transposed=True,
            outputs=1,
            operands=(jnp.asarray(valid, jnp.int32)[None], *per_row),
            other_outputs=(per_tile, per_tile),
            **options,  # type: ignore[arg-type]
        )

    results = run("matmul_exponentials", some_logits)
    peaks = results[2].max(axis=0)[:rows]
    is_too_large = peaks > _LARGEST_EXPONENT
    shifts = some_logits + jnp.where(is_too_large, peaks, 0)
    # The kernel itself decides to do nothing, since the host would have to wait for a `cond`.
    values, sums, _ = run("redo_exponentials", shifts, redo=(is_too_large.any(), results))
    return Exponentials(values, sums.sum(axis=0)[:rows], shifts)


def _epilogue(
    strip: Strip, valid_ref: Ref, labels_ref: Ref, shifts_ref: Ref, sums_ref: Ref, peaks_ref: Ref
) -> None:
    labels, shifts = (
        plgpu.load(ref.at[strip.rows], layout=PER_ROW, optimized=False)
        for ref in (labels_ref, shifts_ref)
    )
    valid, sums, peaks = valid_ref[0], [], []
    for piece in strip.pieces:
        [logits] = piece.products
        column = plgpu.broadcasted_iota(jnp.int32, logits.shape, 1, layout=MATRIX)
        is_other = column != along_rows(labels - piece.first_column, logits)
        is_kept = is_other & (column < valid - piece.first_column)
        exponents = jnp.where(is_kept, logits - along_rows(shifts, logits), -jnp.inf)
        values = jnp.exp(exponents)
        sums.append(values.sum(axis=1))
        peaks.append(exponents.max(axis=1))
        piece.store(values)
    sums_ref[strip.tile_column, strip.rows] = functools.reduce(jnp.add, sums)
    peaks_ref[strip.tile_column, strip.rows] = functools.reduce(jnp.maximum, peaks)
