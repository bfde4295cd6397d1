"""Weight gradients that each data shard sums for itself, to be reduced once after all microbatches.

The compiler would reduce them for every microbatch. Making the data axis manual would avoid that
too, but would confine batch statistics and in-batch losses to a shard.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import P
from jax.extend import core

from cai_jax.dataflow import Dataflow, bind, constants, read, shape_of, whole
from cai_jax.sharding.activations import axes_in, shards_first
from cai_jax.sharding.context import axis_size
from cai_jax.sharding.mesh import SEQUENCE

_LINEAR = frozenset(
    ("add_any", "broadcast_in_dim", "concatenate", "convert_element_type", "copy", "reduce_sum",
     "reshape", "sharding_constraint", "slice", "split", "squeeze", "transpose")
)  # fmt: skip


def with_partial_sums(
    program: core.Jaxpr, replicas: Sequence[tuple[str, ...]], rows: int
) -> core.Jaxpr:
    """Gives each of the last outputs a leading axis of addends, if it is a sum over tokens.

    Any cut of a sum is exact. This one is free because the output's `replicas` cut the tokens so.
    """
    flow = Dataflow(program)

    def cut_of(eqn: core.JaxprEqn, axes: tuple[str, ...]) -> tuple[int, int] | None:
        """Into how many parts the operands' rows and positions go, if they are summed."""
        summed = set(eqn.params["axes"]) if eqn.primitive.name == "reduce_sum" else set()
        if eqn.primitive.name == "dot_general":
            pairs = zip(*eqn.params["dimension_numbers"][0], strict=True)
            summed = {left for left, right in pairs if left == right}
        if 0 not in summed:
            return None
        shards, positions = axis_size(*axes), axis_size(SEQUENCE)
        length, *rest = shape_of(eqn.invars[0]).shape
        if length == shards and 1 not in summed:  # they are addends already
            return shards, 1
        is_rows = length == shards // positions or length % rows == 0
        is_by_position = positions == 1 or (1 in summed and rest[0] % positions == 0)
        return (shards // positions, positions) if is_rows and is_by_position else None

    def rewritten(*arguments: Any) -> list[Any]:
        known = constants(program) | dict(zip(program.invars, arguments, strict=True))
        values = whole(program).run(known)

        @functools.cache
        def addends(var: core.Var, axes: tuple[str, ...]) -> Any:
            if (eqn := flow.producer(var)) is None:
                return None
            name = eqn.primitive.name
            if name == "sharding_constraint" and set(axes) & set(_named_axes(eqn)):
                return None  # it still has tokens, so a sum further back is not over them
            operands: list[Any] = [None]
            if name in _LINEAR:
                operands = [
                    addends(x, axes) if isinstance(x, core.Var) else None for x in eqn.invars
                ]
            if any(operand is None for operand in operands):
                if (cut := cut_of(eqn, axes)) is None:
                    return None
                operands = [_split(shards_first(x, *cut), axes) for x in read(values, eqn.invars)]
            if name == "convert_element_type":
                return operands[0]
            if name == "dot_general":  # cuBLAS can then add its product to the sum in place
                eqn = eqn.replace(
                    params=eqn.params | {"preferred_element_type": jnp.dtype("float32")}
                )
            else:
                operands = [x.astype(jnp.float32) for x in operands]
            run = jax.vmap(functools.partial(bind, eqn), spmd_axis_name=axes or None)
            return run(*operands)[eqn.outvars.index(var)]

        outputs = read(values, program.outvars)
        for index, axes in enumerate(replicas, len(outputs) - len(replicas)):
            var = program.outvars[index]
            if isinstance(var, core.Var) and (parts := addends(var, axes)) is not None:
                outputs[index] = parts
        return outputs

    return jax.make_jaxpr(rewritten)(*program.in_avals)


def _named_axes(constraint: core.JaxprEqn) -> tuple[str, ...]:
    spec = constraint.params["sharding"].spec
    return axes_in(*(entry for entry in spec if entry is not P.UNCONSTRAINED))


def _split(addends: Any, axes: tuple[str, ...]) -> Any:
    spec = P(axes or None, *[P.UNCONSTRAINED] * (addends.ndim - 1))
    return jax.lax.with_sharding_constraint(addends, spec)
