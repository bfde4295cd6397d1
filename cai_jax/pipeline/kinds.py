"""Which pieces of a cut can share their code, with other weights and constants on each stage."""

import collections
import dataclasses
import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from cai_jax.dataflow import Slice, frozen, shape_of, whole
from cai_jax.inlining import CUSTOM_DERIVATIVES, inlined, is_plain_call
from cai_jax.pipeline.cut import Cut
from cai_jax.pipeline.derivatives import both_passes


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
    lift, ends = functools.cache(_with_constants_as_inputs), (0, len(cut.pieces) - 1)
    differentiate = functools.cache(_structure_and_cost)
    varied: dict[Hashable, set[int]] = collections.defaultdict(set)
    looks = []
    for index, piece in enumerate(cut.pieces):
        function, constants, forward = lift(piece)
        targets = tuple(i for i, atom in enumerate(piece.outputs) if cut.needs_gradient(atom))
        looks.append(look := (forward, roles(piece), index if index in ends else None, targets))
        # A first block whose input needs no gradient can still share the others' code.
        numbered = enumerate(piece.inputs, len(constants))
        varied[look].update(i for i, var in numbered if cut.needs_gradient(var))
    kinds: dict[Hashable, int] = {}
    pieces = []
    for piece, look in zip(cut.pieces, looks, strict=True):
        function, constants, _ = lift(piece)
        structure, cost = differentiate(function, tuple(sorted(varied[look])), look[-1])
        kind = kinds.setdefault((structure, look), len(kinds))
        pieces.append(Piece(function, constants, piece.inputs, piece.outputs, kind, cost))
    return pieces


def _structure_and_cost(
    function: Slice, varied: Sequence[int], targets: Sequence[int]
) -> tuple[Hashable, float]:
    """Only here do the rules of custom derivatives show, which equal blocks must share too."""
    program = both_passes(function, varied, targets)
    return _structure(program), sum(_flops(program))


def _with_constants_as_inputs(piece: Slice) -> tuple[Slice, tuple[Any, ...], Hashable]:
    """So that blocks which differ only in a number, such as a drop rate, are of one kind.

    Returns:
        The function, the constants, and an outline that is equal for all that may be of one kind.
    """
    program = inlined(jax.make_jaxpr(piece)(*map(shape_of, piece.inputs)), is_plain_call)
    lifted = dict(zip(program.constvars, program.consts, strict=True))

    def lift(atom: Any) -> Any:
        if not isinstance(atom, core.Literal) or not jnp.issubdtype(
            shape_of(atom).dtype, jnp.inexact
        ):
            return atom
        lifted[var := core.Var(atom.aval)] = atom.val
        return var

    eqns = tuple(eqn.replace(invars=list(map(lift, eqn.invars))) for eqn in program.eqns)
    function = Slice((*lifted, *program.invars), tuple(program.outvars), eqns)
    return function, (*lifted.values(),), function.describe(lambda _: None)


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
        elif str(params.get("name")).startswith("matmul_"):  # one of ours, which hides its product
            yield 2 * math.prod(first) * math.prod(result[-1:])
        elif name == "conv_general_dilated":
            kernel = shape_of(eqn.invars[1]).shape
            features = kernel[params["dimension_numbers"].rhs_spec[0]]
            yield 2 * math.prod(result) * math.prod(kernel) / features
        elif name.startswith("dot_product_attention"):  # cuDNN: 2 and 5 products, if causal
            yield math.prod(first) * math.prod(first[1:2]) * (5 if "bwd" in name else 2)
        elif name not in ("pallas_call", "mpmd_map") and (
            inner := list(core.jaxprs_in_params(params))
        ):
            runs = params.get("length", 1)
            if name == "shard_map":
                runs = math.prod(params["mesh"].shape[axis] for axis in params["newly_manual_axes"])
            yield runs * max(sum(_flops(each)) for each in inner)
        else:
            yield math.prod(result)
