"""Gathers, scatters and callbacks in forms that the compiler can partition on a stage.

Inside a manual axis, XLA aborts the process on a gather or scatter that is split over two other
axes. With the axes that split tokens manual too, only the tensor axis is left to it. A callback
needs all axes to be manual.
"""

import functools
from typing import Any

import jax
from jax import P
from jax.extend import core

from cai_jax.rewriting import Bind, replacing
from cai_jax.sharding.context import active_axes, axes_that_divide, per_shard
from cai_jax.sharding.mesh import BATCH_AXES, DATA_AXES, DEPTH, SEQUENCE, TENSOR

# On whole arrays, the compiler has nothing to partition. `lu` lowers to gathers and scatters.
_RUN_WHOLE = ("pure_callback", "lu")


def stage_bind() -> Bind:
    """What to run a stage's equations with."""
    return replacing(_needs_rewriting, _rewrite)


def _needs_rewriting(eqn: core.JaxprEqn) -> bool:
    indexes = eqn.primitive.name.startswith(("gather", "scatter"))
    has_two_axes = len(active_axes(*BATCH_AXES, SEQUENCE, TENSOR)) > 1
    return eqn.primitive.name in _RUN_WHOLE or (indexes and has_two_axes)


def _rewrite(eqn: core.JaxprEqn, *arguments: Any) -> list[Any]:
    if eqn.primitive.name not in _RUN_WHOLE:
        return [_by_data_shard(eqn, *arguments)]
    run = functools.partial(eqn.primitive.bind, **eqn.params)
    return per_shard(run, (P(),) * len(arguments), P())(*arguments)


def _by_data_shard(eqn: core.JaxprEqn, operand: Any, indices: Any, *updates: Any) -> Any:
    """Splits the indices' first axis where that is exact, and otherwise nothing."""
    window_dims, _, _, operand_batch, indices_batch = eqn.params["dimension_numbers"]
    batched = dict(zip(indices_batch, operand_batch, strict=True)).get(0)
    choices = (*BATCH_AXES, SEQUENCE), BATCH_AXES, (*DATA_AXES, DEPTH)
    axes = None
    if indices.ndim > 1 and (batched is not None or not updates):
        axes = next(filter(None, (axes_that_divide(len(indices), *each) for each in choices)), None)

    def along(dim: int | None) -> P:
        return P(*[None] * dim, axes) if axes and dim is not None else P()

    rows = along(min(set(range(len(window_dims) + 1)) - set(window_dims)))
    return jax.shard_map(
        functools.partial(eqn.primitive.bind, **eqn.params),
        in_specs=(along(batched), along(0), *[rows] * len(updates)),
        out_specs=along(batched) if updates else rows,
        axis_names=set(active_axes(*BATCH_AXES, SEQUENCE)),
        check_vma=False,
    )(operand, indices, *updates)
