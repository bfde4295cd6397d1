"""Runs a traced program with some of its equations replaced, however deep they lie."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from cai_jax.dataflow import bind, constants, read, whole
from cai_jax.inlining import Choice

type Bind = Callable[..., list[Any]]  # as `dataflow.bind`


def replacing(applies: Choice, replacement: Bind) -> Bind:
    """A `bind` that leaves those equations to `replacement`, except inside a `shard_map`."""

    @functools.cache
    def is_affected(program: core.Jaxpr) -> bool:
        return any(applies(eqn) or holds_any(eqn) for eqn in program.eqns)

    def holds_any(eqn: core.JaxprEqn) -> bool:
        inner = () if eqn.primitive.name == "shard_map" else core.jaxprs_in_params(eqn.params)
        return any(map(is_affected, inner))

    @functools.cache  # equal blocks go on sharing one program
    def rewritten(program: core.Jaxpr) -> core.Jaxpr:
        return jax.make_jaxpr(functools.partial(run_program, program, apply))(*program.in_avals)

    def within(value: Any) -> Any:
        if isinstance(value, tuple) and any(isinstance(each, core.Jaxpr) for each in value):
            return jax.tree.map(within, value)  # a conditional's branches, or a solver's parts
        return rewritten(value) if isinstance(value, core.Jaxpr) else value

    def apply(eqn: core.JaxprEqn, *arguments: Any) -> list[Any]:
        if applies(eqn):
            return replacement(eqn, *arguments)
        if holds_any(eqn):
            eqn = eqn.replace(params={name: within(value) for name, value in eqn.params.items()})
        return bind(eqn, *arguments)

    return apply


def run_program(program: core.Jaxpr, apply: Bind, *arguments: Any) -> list[Any]:
    known = constants(program) | dict(zip(program.invars, arguments, strict=True))
    return read(whole(program).run(known, apply), program.outvars)
