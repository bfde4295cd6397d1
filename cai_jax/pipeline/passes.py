"""A segment's forward, backward and weight-gradient passes, sliced from one traced derivative."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from cai_jax.dataflow import Atom, Dataflow, Slice, Values, constants, like, variables
from cai_jax.inlining import inlined, is_any_call
from cai_jax.pipeline.partial_sums import with_partial_sums

# The compiler fuses these into whatever reads them, so their results are not worth keeping.
_FUSED = frozenset(
    ("abs", "add", "and", "broadcast_in_dim", "convert_element_type", "copy", "div", "eq", "erf",
     "erfc", "exp", "ge", "gt", "integer_pow", "le", "log", "logistic", "lt", "max", "min", "mul",
     "ne", "neg", "not", "optimization_barrier", "or", "reduce_precision", "reshape", "rsqrt",
     "select_n", "sqrt", "square", "squeeze", "stop_gradient", "sub", "tanh", "transpose")
)  # fmt: skip
_SMALL_SHARE = 1 / 8  # a row's statistics may be kept to save something larger


class Inputs[T](NamedTuple):
    weights: T
    values: T
    cotangents: T


class Outputs[T](NamedTuple):
    results: T
    residuals: T
    value_gradients: T
    weight_gradients: T


@dataclasses.dataclass(frozen=True)
class Passes:
    """Each pass reads the weights, and what the earlier ones left.

    Attributes:
        slices: The forward, backward and weights pass.
        stashes: What the first two leave.
        gradients: For each pass, the indices of the weight gradients that it computes.
    """

    inputs: Inputs[list[core.Var]]
    outputs: Outputs[list[Atom]]
    constants: Values
    slices: tuple[Slice, Slice, Slice]
    stashes: tuple[list[core.Var], list[core.Var]]
    gradients: tuple[list[int], list[int], list[int]]


def split_passes(
    function: Callable[[Inputs[Any]], Outputs[Any]],
    shapes: Inputs[list[Any]],
    delays_weights: bool,
    unreduced_rows: int | None,
    replicas: Sequence[tuple[str, ...]],
) -> Passes:
    """Traces `function` once, so that the passes agree on what lies between them.

    Args:
        function: Runs both passes. Without cotangents, all of it belongs to the forward pass.
        delays_weights: Whether the gradients of matrices get a pass of their own.
        unreduced_rows: A microbatch's rows, if each data shard is to keep its own gradient sums.
        replicas: For each weight gradient, the mesh axes that it is a sum over.
    """
    program, returned = jax.make_jaxpr(function, return_shape=True)(shapes)
    program = inlined(program, is_any_call)
    if unreduced_rows:
        program = with_partial_sums(program, replicas, unreduced_rows)
    inputs = like(shapes, program.invars)
    outputs, flow = like(returned, program.outvars), Dataflow(program)
    gradients = dict(enumerate(outputs.weight_gradients))

    everything = outputs.value_gradients + outputs.weight_gradients
    eager = flow.slice(outputs.results + (outputs.residuals if inputs.cotangents else everything))
    first = [] if inputs.cotangents else list(gradients)
    last = [
        index
        for index in gradients
        if delays_weights and index not in first and returned.weight_gradients[index].ndim > 1
    ]
    second = [index for index in gradients if index not in {*first, *last}]
    urgent = outputs.value_gradients + [gradients[index] for index in second]
    late = [gradients[index] for index in last]

    after_forward, untied = _untied(program, eager.eqns), _untied(program, program.eqns)
    varying = untied.downstream([*inputs.values, *inputs.cotangents])
    early = varying.intersection([*eager.results, *inputs.values])
    stash = _slimmed(untied, after_forward.slice(urgent + late, early.__contains__), early, varying)
    during = after_forward.slice(urgent, stash.__contains__)
    between = varying.intersection([*during.results, *inputs.cotangents]).difference(stash)
    left = untied.slice(late, between.union(stash).__contains__)
    kept = _slimmed(untied, left, between, varying.difference(stash))
    slices = (
        flow.slice([*outputs.results, *stash, *(gradients[index] for index in first)]),
        after_forward.slice([*urgent, *kept], stash.__contains__),
        untied.slice(late, (stash | kept).__contains__),
    )
    return Passes(
        inputs, outputs, constants(program), slices, ([*stash], [*kept]), (first, second, last)
    )


def _untied(program: core.Jaxpr, done: Sequence[core.JaxprEqn]) -> Dataflow:
    """With a barrier for each value, in place of those among `done` that tie several together.

    A weight that waited for an activation would otherwise be stashed for every microbatch.
    """
    barriers, eqns = {id(e) for e in done if e.primitive.name == "optimization_barrier"}, []
    for eqn in program.eqns:
        if id(eqn) in barriers:
            pairs = zip(eqn.invars, eqn.outvars, strict=True)
            eqns += [eqn.replace(invars=[old], outvars=[new]) for old, new in pairs]
        else:
            eqns.append(eqn)
    return Dataflow(Slice((), (), tuple(eqns)))


def _slimmed(
    flow: Dataflow, later: Slice, earlier: Collection[core.Var], costly: Collection[core.Var]
) -> dict[core.Var, None]:
    """What `later` needs of `earlier`, less what fused operations give from fewer bytes.

    Differentiation keeps every elementwise value and counts on the compiler to drop most of them,
    which it cannot do once they are written to a stash.
    """
    stash = dict.fromkeys(var for var in later.inputs if var in earlier)
    for eqn in reversed(flow.slice(list(stash)).eqns):
        if eqn.primitive.name not in _FUSED or (result := eqn.outvars[0]) not in stash:
            continue
        sources = dict.fromkeys(v for v in variables(eqn.invars) if v in costly and v not in stash)
        is_known = all(var in earlier for var in sources)
        if is_known and _bytes(list(sources)) <= _bytes([result]) * (1 + _SMALL_SHARE):
            del stash[result]
            stash |= sources
    return stash


def _bytes(values: Sequence[Any]) -> int:
    return sum(var.aval.size * var.aval.dtype.itemsize for var in values)
