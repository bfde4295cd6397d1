"""A language model's head and loss as one operation, which holds only a chunk of the logits."""

import dataclasses
import functools
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
from jax import P
from jaxtyping import Array, Float, Int

from cai_jax.errors import UsageError
from cai_jax.loss import Loss
from cai_jax.nn import backends
from cai_jax.sharding.activations import (
    axes_in,
    gather_tokens,
    padded_evenly,
    scatter_tokens,
    token_spec,
)
from cai_jax.sharding.context import axis_size, current_step, per_shard, tensor_axis
from cai_jax.sharding.mesh import SEQUENCE, TENSOR
from cai_jax.sharding.reshard import constrain
from pallas_kernels import exponentials

IGNORED_LABEL = -100

_COLUMN_MULTIPLE = 128  # tensor cores are several times slower on a vocabulary such as 50257
# Each chunk re-reads the table's fp32 gradient, which only a tall matmul can hide.
_CHUNKS, _MIN_CHUNK_ROWS, _MAX_CHUNK_ROWS = 4, 512, 4096


def linear_cross_entropy(
    hidden: Float[Array, "*batch width"],
    table: Float[Array, "vocab width"],
    labels: Int[Array, "*batch"],
    *,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> Loss:
    """The cross-entropy of `hidden @ table.T` against `labels`, of which -100 is ignored.

    The gradients are computed with the loss, chunk by chunk, so no matmul is repeated. Under
    tensor parallelism each rank has the logits of its own part of the vocabulary only. A label
    outside the vocabulary makes the loss NaN.

    Args:
        label_smoothing: The share of each label that is spread evenly over the vocabulary.
        z_loss: Adds this factor times the square of each token's log-sum-exp.

    Returns:
        The mean over the counted labels, weighted by their number.
    """
    if labels.shape != hidden.shape[:-1] or not jnp.issubdtype(labels.dtype, jnp.integer):
        raise UsageError(
            f"Labels must be integers of shape {hidden.shape[:-1]}, one for each hidden state, "
            f"not {labels.dtype} of shape {labels.shape}."
        )
    _check_factor("label_smoothing", label_smoothing, most=1)
    _check_factor("z_loss", z_loss, most=math.inf)
    objective = _Objective(len(table), float(label_smoothing), float(z_loss))
    with jax.named_scope("linear_cross_entropy"):
        labels = labels.astype(jnp.int32)
        count = (labels != IGNORED_LABEL).sum()
        total = _total(objective, hidden, table.astype(hidden.dtype), labels)
        return Loss(total / jnp.maximum(count, 1), weights=count)


def _check_factor(name: str, value: Any, most: float) -> None:
    if not (isinstance(value, numbers.Real) and math.isfinite(value) and 0 <= float(value) <= most):
        raise UsageError(f"{name} must be a Python number from 0 to {most}, not {value!r}.")


@dataclasses.dataclass(frozen=True)
class _Objective:
    vocab: int
    label_smoothing: float
    z_loss: float

    def losses(self, lse: Array, label_logits: Array, logit_sums: Array | None = None) -> Array:
        """Each row's loss, from its statistics over all shards. Only smoothing needs the sums."""
        if logit_sums is not None:
            label_logits += self.label_smoothing * (logit_sums / self.vocab - label_logits)
        plain = lse - label_logits
        return plain + self.z_loss * lse * lse if self.z_loss else plain


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _total(objective: _Objective, *arrays: Array) -> Float[Array, ""]:
    return _total_and_gradients(objective, *arrays)[0]  # the unused gradients are dead code


def _total_and_gradients(
    objective: _Objective, hidden: Array, table: Array, labels: Array
) -> tuple[Array, Any]:
    tensor, vocab, tokens = tensor_axis(), len(table), P(*token_spec(hidden)[:-1])

    def obstacle(capability: tuple[int, ...]) -> str | None:
        reason = exponentials.unsupported(hidden.shape[-1], hidden.dtype)
        return backends.hopper_obstacle(capability) or reason

    on_shard = functools.partial(
        _on_shard,
        objective=objective,
        tensor=tensor,
        use_kernel=backends.use_kernel("cross_entropy", obstacle),
    )
    table = jnp.pad(table, ((0, -vocab % axis_size(TENSOR)), (0, 0)))
    states = padded_evenly(gather_tokens(hidden), tokens)
    if axis_size(SEQUENCE) > 1:  # labels that are shifted while whole need no exchange
        labels = constrain(labels, [P(*tokens[:1])])
    # Sums over the mesh are left to the compiler, which can scatter or postpone them.
    shards = axes_in(*tokens) or None
    totals, d_states, d_tables = per_shard(
        on_shard, (tokens, P(tensor), tokens), (P(shards), P(tensor, *tokens), P(shards, tensor))
    )(states, table, padded_evenly(labels, tokens, IGNORED_LABEL))
    d_hidden = jax.lax.reduce_sum(d_states, (0,))[tuple(map(slice, hidden.shape))]
    return totals.sum(), (scatter_tokens(d_hidden), d_tables[:, :vocab])


def _scale_gradients(_: Any, gradients: Any, cotangent: Array) -> tuple[Array, Array, None]:
    d_hidden, d_tables = gradients
    d_hidden, d_tables = ((cotangent * d).astype(d_hidden.dtype) for d in (d_hidden, d_tables))
    return d_hidden, jax.lax.reduce_sum(d_tables, (0,)), None


_total.defvjp(_total_and_gradients, _scale_gradients)


def _on_shard(
    hidden: Float[Array, "*batch width"],
    table: Float[Array, "columns width"],
    labels: Int[Array, "*batch"],
    *,
    objective: _Objective,
    tensor: str | None,
    use_kernel: bool,
) -> tuple[Float[Array, "1"], Float[Array, "1 *batch width"], Float[Array, "1 columns width"]]:
    exponentiate = exponentials.exponentials if use_kernel else exponentials.reference
    vocab, columns = objective.vocab, len(table)
    first_id = jax.lax.axis_index(tensor) * columns if tensor else 0
    valid = jnp.clip(jnp.int32(vocab - first_id), 0, columns)
    table = jnp.pad(table, ((0, -columns % _COLUMN_MULTIPLE), (0, 0)))
    # Smoothing is linear in the logits, so it needs only the sum of the table's rows.
    table_sum = table.sum(0, dtype=jnp.float32) if objective.label_smoothing else None

    def one_chunk(d_table: Array, chunk: tuple[Array, Array]) -> tuple[Array, Any]:
        states, ids = jax.lax.optimization_barrier(chunk)  # or XLA fuses its slicing into a kernel
        wide, local_ids, counted = states.astype(jnp.float32), ids - first_id, ids != IGNORED_LABEL
        is_here = (local_ids >= 0) & (local_ids < valid)
        nearest = table[jnp.maximum(jnp.minimum(local_ids, valid - 1), 0)].astype(jnp.float32)
        picked = (wide * nearest).sum(1)
        # The label's column is left out, since its gradient p - 1 would not survive rounding.
        others, sums, shifts = exponentiate(states, table, valid, local_ids, picked)
        own = jnp.where(is_here, picked, -jnp.inf)
        lse = jnp.logaddexp(shifts + jnp.log(sums), own)
        addends = [jnp.where(is_here, picked, 0)]
        addends += [] if table_sum is None else [(wide * table_sum).sum(1)]
        if tensor:
            lse, *addends = jax.lax.all_gather(jnp.stack([lse, *addends]), tensor, axis=1)
            lse, addends = jax.nn.logsumexp(lse, axis=0), [each.sum(0) for each in addends]
        losses, pull_back = jax.vjp(objective.losses, lse, *addends)
        losses = jnp.where((ids >= 0) & (ids < vocab), losses, jnp.nan)
        d_lse, d_label, *d_sums = pull_back(counted.astype(jnp.float32))

        # The logits' gradient is `of_others * others`, and `of_label` in the label's column.
        of_others = jnp.where(sums > 0, d_lse * jnp.exp(shifts - lse), 0)[:, None]
        of_label = jnp.where(is_here, d_lse * jnp.exp(own - lse) + d_label, 0)[:, None]
        product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)
        d_states = of_others * product("rc,cw->rw", others, table) + of_label * nearest
        d_table += product("rc,rw->cw", others, (of_others * wide).astype(states.dtype))
        d_table = d_table.at[jnp.where(is_here, local_ids, len(table))].add(of_label * wide)
        d_table_sum = None
        if table_sum is not None:
            d_states += d_sums[0][:, None] * table_sum
            d_table_sum = (d_sums[0][:, None] * wide).sum(0)
        total = jnp.where(counted, losses, 0).sum()
        return d_table, (total, d_states.astype(states.dtype), d_table_sum)

    chunks = _chunked(hidden.reshape(labels.size, -1), 0), _chunked(labels.ravel(), IGNORED_LABEL)
    d_table, (totals, d_hidden, d_table_sums) = jax.lax.scan(
        one_chunk, jnp.zeros(table.shape, jnp.float32), chunks
    )
    d_table = d_table if d_table_sums is None else d_table + d_table_sums.sum(0)
    d_hidden = d_hidden.reshape(-1, hidden.shape[-1])[: labels.size].reshape(hidden.shape)
    return totals.sum()[None], d_hidden[None], d_table[None, :columns]


def _chunked(rows: Array, fill: int) -> Array:
    """`rows` as equal chunks along a new leading axis, the last one filled up."""
    step = current_step()
    asked = step.strategy.kernels.loss_chunk if step else None
    most = asked or min(max(-(-len(rows) // _CHUNKS), _MIN_CHUNK_ROWS), _MAX_CHUNK_ROWS)
    count = -(-len(rows) // most)
    size = min(-(-len(rows) // (8 * count)) * 8, most)  # tensor cores take rows in eights
    padding = [(0, count * size - len(rows))] + [(0, 0)] * (rows.ndim - 1)
    return jnp.pad(rows, padding, constant_values=fill).reshape(count, size, *rows.shape[1:])
