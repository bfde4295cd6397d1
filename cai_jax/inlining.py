"""A traced program with its calls written out, so that it can be sliced anywhere."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core, source_info_util

from cai_jax.dataflow import bind, constants, read, whole

CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")

type Choice = Callable[[core.JaxprEqn], bool]


def is_plain_call(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name in ("jit", "closed_call")


def is_any_call(eqn: core.JaxprEqn) -> bool:
    """For a program that will not be differentiated again, which ends these calls' meaning."""
    return is_plain_call(eqn) or eqn.primitive.name in ("remat2", *CUSTOM_DERIVATIVES)


def inlined(program: core.Jaxpr, should_inline: Choice) -> core.Jaxpr:
    def run(callee: core.Jaxpr, *arguments: Any) -> list[Any]:
        known = constants(callee) | dict(zip(callee.invars, arguments, strict=True))
        return read(whole(callee).run(known, apply), callee.outvars)

    def apply(eqn: core.JaxprEqn, *arguments: Any) -> list[Any]:
        if not should_inline(eqn):
            return bind(eqn, *arguments)
        if eqn.params.get("differentiated") and eqn.params["prevent_cse"]:
            # As a checkpoint is lowered: its recomputation waits for the gradient to arrive.
            arguments = jax.lax.optimization_barrier(arguments)
        names = source_info_util.current_name_stack() + eqn.source_info.name_stack
        with source_info_util.set_name_stack(names):
            return run(next(iter(core.jaxprs_in_params(eqn.params))), *arguments)

    return jax.make_jaxpr(lambda *arguments: run(program, *arguments))(*program.in_avals)
