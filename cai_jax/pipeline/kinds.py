"""Which pieces of a cut can share their code, with other weights and constants on each stage."""

import collections
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from cai_jax.dataflow import Slice, frozen, shape_of, whole
from cai_jax.inlining import CUSTOM_DERIVATIVES, inlined, is_any_call, is_plain_call
from cai_jax.pipeline.cut import Cut


@dataclasses.dataclass(frozen=True)
class Piece:
    """`function(*constants, *inputs)` gives `outputs`, as does that of any piece of its kind."""

    function: Slice
    constants: tuple[Any, ...]
    inputs: tuple[core.Var, ...]
    outputs: tuple[Any, ...]
    kind: int
    cost: float  # roughly, the FLOPs of both passes


def classify(cut: Cut) -> list[Piece]:
    def roles(piece: Slice) -> Hashable:
        new = [id(atom) for atom in piece.outputs]
        return tuple(
            new.index(id(cut.updates[var].new)) if var in cut.updates else cut.weights.get(var)
            for var in piece.inputs
        )

    # The ends are kinds of their own. Blocks that shared one trace are studied once.
    ends, alike = (0, len(cut.pieces) - 1), collections.defaultdict(list)
    for index, piece in enumerate(cut.pieces):
        alike[piece, roles(piece), index if index in ends else None].append(index)
    kinds: dict[Hashable, int] = {}
    pieces = {}
    for (piece, *traits), indices in alike.items():
        members = [cut.pieces[index] for index in indices]
        columns = zip(*(member.inputs for member in members), strict=True)
        varied = [i for i, column in enumerate(columns) if any(map(needs_gradient(cut), column))]
        function, constants = _with_constants_as_inputs(piece)
        both_passes = _differentiated(function, [len(constants) + i for i in varied])
        kind = kinds.setdefault((_structure(both_passes), *traits), len(kinds))
        cost = sum(_flops(both_passes))
        for index, member in zip(indices, members, strict=True):
            pieces[index] = Piece(function, constants, member.inputs, member.outputs, kind, cost)
    return [pieces[index] for index in range(len(pieces))]


def needs_gradient(cut: Cut) -> Callable[[Any], bool]:
    def holds(var: Any) -> bool:
        if not isinstance(var, core.Var) or not jnp.issubdtype(shape_of(var).dtype, jnp.inexact):
            return False
        return cut.weights[var].is_trained if var in cut.weights else var in cut.differentiated

    return holds


def _with_constants_as_inputs(piece: Slice) -> tuple[Slice, tuple[Any, ...]]:
    """So that blocks which differ only in a number, such as a drop rate, are of one kind."""
    program = inlined(jax.make_jaxpr(piece)(*(var.aval for var in piece.inputs)), is_plain_call)
    lifted = dict(zip(program.constvars, program.consts, strict=True))

    def lift(atom: Any) -> Any:
        if not isinstance(atom, core.Literal) or not jnp.issubdtype(
            shape_of(atom).dtype, jnp.inexact
        ):
            return atom
        lifted[var := core.Var(atom.aval)] = atom.val
        return var

    eqns = tuple(eqn.replace(invars=list(map(lift, eqn.invars))) for eqn in program.eqns)
    return Slice((*lifted, *program.invars), tuple(program.outvars), eqns), (*lifted.values(),)


def _differentiated(function: Slice, varied: Sequence[int]) -> core.Jaxpr:
    """Only here do the rules of custom derivatives show, which equal blocks must share too."""

    def both_passes(*arguments: Any) -> Any:
        def outputs(changed: dict[int, Any]) -> Any:
            results = function(*(changed.get(i, x) for i, x in enumerate(arguments)))
            return [y for y in results if jnp.issubdtype(jax.typeof(y).dtype, jnp.inexact)], results

        inexact, pull_back, results = jax.vjp(
            outputs, {i: arguments[i] for i in varied}, has_aux=True
        )
        return results, pull_back(inexact)

    return inlined(jax.make_jaxpr(both_passes)(*(v.aval for v in function.inputs)), is_any_call)


def _structure(value: Any) -> Hashable:
    """Equal for programs that compute alike. An object that it cannot see into differs."""
    if not isinstance(value, core.Jaxpr):
        return value

    def parameters(eqn: core.JaxprEqn) -> Hashable:
        is_custom = eqn.primitive.name in CUSTOM_DERIVATIVES
        return frozen(eqn.params["call_jaxpr"] if is_custom else eqn.params, _structure)

    return whole(value).describe(parameters), tuple(map(id, value.consts))


def _flops(program: core.Jaxpr) -> Iterator[float]:
    for eqn in program.eqns:
        name, params = eqn.primitive.name, eqn.params
        first, result = (
            getattr(atoms[0].aval, "shape", ()) if atoms else ()
            for atoms in (eqn.invars, eqn.outvars)
        )
        if name == "dot_general":
            depth = math.prod(first[axis] for axis in params["dimension_numbers"][0][0])
            yield 2 * math.prod(result) * depth
        elif name == "conv_general_dilated":
            kernel = shape_of(eqn.invars[1]).shape
            features = kernel[params["dimension_numbers"].rhs_spec[0]]
            yield 2 * math.prod(result) * math.prod(kernel) / features
        elif name.startswith("dot_product_attention"):  # cuDNN: 2 and 5 products, if causal
            yield math.prod(first) * math.prod(first[1:2]) * (5 if "bwd" in name else 2)
        elif name != "pallas_call" and (inner := list(core.jaxprs_in_params(params))):
            runs = params.get("length", 1)
            if name == "shard_map":
                runs = math.prod(params["mesh"].shape[axis] for axis in params["newly_manual_axes"])
            yield runs * max(sum(_flops(each)) for each in inner)
        else:
            yield math.prod(result)
