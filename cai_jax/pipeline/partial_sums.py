"""Weight gradients that each data shard sums for itself, to be reduced once after all microbatches.

The compiler would reduce them for every microbatch. Making the data axis manual would avoid that
too, but would confine batch statistics and in-batch losses to a shard.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import P
from jax.extend import core

from cai_jax.dataflow import Dataflow, bind, constants, read, shape_of, whole
from cai_jax.sharding.context import axis_size
from cai_jax.sharding.mesh import DATA

_LINEAR = frozenset(
    ("add_any", "broadcast_in_dim", "concatenate", "convert_element_type", "copy", "reduce_sum",
     "reshape", "sharding_constraint", "slice", "split", "squeeze", "transpose")
)  # fmt: skip


def with_partial_sums(program: core.Jaxpr, count: int, rows: int) -> core.Jaxpr:
    """Gives the last `count` outputs a leading axis of addends, if they are sums over rows.

    Any cut of a sum is exact. This one is free because the data axis cuts the rows just so.
    """
    flow, shards = Dataflow(program), axis_size(DATA)

    def sums_rows(eqn: core.JaxprEqn) -> bool:
        if eqn.primitive.name == "dot_general":
            is_summed = (0, 0) in zip(*eqn.params["dimension_numbers"][0], strict=True)
        else:
            is_summed = eqn.primitive.name == "reduce_sum" and 0 in eqn.params["axes"]
        length = shape_of(eqn.invars[0]).shape[0] if is_summed else None
        return length is not None and (length == shards or length % rows == 0)

    def by_shard(x: Any) -> Any:
        x = x.reshape(shards, len(x) // shards, *x.shape[1:])
        return jax.lax.with_sharding_constraint(x, P(DATA, *[P.UNCONSTRAINED] * (x.ndim - 1)))

    def rewritten(*arguments: Any) -> list[Any]:
        known = constants(program) | dict(zip(program.invars, arguments, strict=True))
        values = whole(program).run(known)

        @functools.cache
        def addends(var: core.Var) -> Any:
            if (eqn := flow.producer(var)) is None:
                return None
            name = eqn.primitive.name
            operands: list[Any] = [None]
            if name in _LINEAR:
                operands = [addends(x) if isinstance(x, core.Var) else None for x in eqn.invars]
            if any(operand is None for operand in operands):
                if not sums_rows(eqn):
                    return None
                operands = list(map(by_shard, read(values, eqn.invars)))
            if name == "convert_element_type":
                return operands[0]
            if name == "dot_general":  # cuBLAS can then add its product to the sum in place
                eqn = eqn.replace(
                    params=eqn.params | {"preferred_element_type": jnp.dtype("float32")}
                )
            else:
                operands = [x.astype(jnp.float32) for x in operands]
            results = jax.vmap(functools.partial(bind, eqn), spmd_axis_name=DATA)(*operands)
            return results[eqn.outvars.index(var)]

        outputs = read(values, program.outvars)
        for index in range(len(outputs) - count, len(outputs)):
            var = program.outvars[index]
            if isinstance(var, core.Var) and (parts := addends(var)) is not None:
                outputs[index] = parts
        return outputs

    return jax.make_jaxpr(rewritten)(*program.in_avals)
