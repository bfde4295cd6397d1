"""What differentiating the pieces of a cut would do, found by tracing."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import partial_eval

from cai_jax.dataflow import Atom, Slice, shape_of, variables
from cai_jax.inlining import inlined, is_any_call


def on_gradient_paths(
    pieces: Sequence[Slice], trained: Iterable[core.Var], loss: Atom
) -> frozenset[core.Var]:
    """The trained weights, and the pieces' outputs through which the loss's gradient reaches one.

    Dataflow alone would include a value that is only logged, or whose gradient is stopped. Its
    gradient would then be an array of zeros, which an infinite derivative turns into NaN.
    """
    weights, sources_of = set(filter(_is_inexact, trained)), functools.cache(_sources)
    sources: dict[core.Var, list[core.Var]] = {var: [] for var in weights}
    for piece in pieces:
        varied = tuple(i for i, var in enumerate(piece.inputs) if var in sources)
        for var, indices in zip(piece.outputs, sources_of(piece, varied), strict=True):
            if indices and var not in sources and _is_inexact(var):
                sources[var] = [piece.inputs[i] for i in indices]
    reached = set(variables([loss])).intersection(sources)
    for var in reversed(sources):
        if var in reached:
            reached.update(sources[var])
    return frozenset(weights | reached)


def both_passes(function: Slice, varied: Sequence[int], targets: Sequence[int]) -> core.Jaxpr:
    """Its results, and the gradients that its outputs `targets` give its inputs `varied`."""

    def run(*arguments: Any) -> Any:
        def outputs(changed: dict[int, Any]) -> Any:
            results = _call(function, arguments, changed)
            return [results[i] for i in targets], results

        chosen, pull_back, results = jax.vjp(
            outputs, {i: arguments[i] for i in varied}, has_aux=True
        )
        return results, pull_back(chosen)

    return inlined(jax.make_jaxpr(run)(*(var.aval for var in function.inputs)), is_any_call)


def _sources(piece: Slice, varied: Sequence[int]) -> list[list[int]]:
    """For each output, those of the inputs `varied` on whose tangents its own depends."""

    def tangents(changes: dict[int, Any], *arguments: Any) -> list[Any]:
        function = functools.partial(_call, piece, arguments)
        return jax.jvp(function, [{i: arguments[i] for i in varied}], [changes])[1]

    avals = [var.aval for var in piece.inputs]
    program = jax.make_jaxpr(tangents)({i: avals[i] for i in varied}, *avals)
    outputs, sources = range(len(piece.outputs)), []
    for output in outputs:
        used = partial_eval.dce_jaxpr(program, [each == output for each in outputs])[1]
        sources.append([i for i, is_used in zip(varied, used, strict=False) if is_used])
    return sources


def _call(function: Slice, arguments: Sequence[Any], changed: dict[int, Any]) -> list[Any]:
    return function(*(changed.get(i, x) for i, x in enumerate(arguments)))


def _is_inexact(var: core.Var) -> bool:
    return jnp.issubdtype(shape_of(var).dtype, jnp.inexact)
