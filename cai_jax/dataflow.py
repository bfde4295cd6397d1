"""Parts of a traced program: the equations behind some of its values, run on their own."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core, source_info_util

type Atom = core.Var | core.Literal
type Values = dict[core.Var, Any]


def bind(eqn: core.JaxprEqn, *arguments: Any) -> list[Any]:
    """Runs one equation, under the names and settings that it was traced with."""
    primitive, source = eqn.primitive, eqn.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), eqn.ctx.manager:
        results = primitive.bind(*arguments, **primitive.get_bind_params(eqn.params))
    return results if primitive.multiple_results else [results]


def read(values: Mapping[core.Var, Any], atoms: Iterable[Atom]) -> list[Any]:
    return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]


def shape_of(atom: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype)


def like(tree: Any, leaves: Iterable[Any]) -> Any:
    """`leaves` in the structure of `tree`, as a program's flat inputs or outputs were given."""
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def variables(atoms: Iterable[Any]) -> list[core.Var]:
    return [atom for atom in atoms if isinstance(atom, core.Var)]


@dataclasses.dataclass(frozen=True, eq=False)
class Slice:
    """A function from `inputs` to `outputs`. Slices that compute alike compare equal."""

    inputs: tuple[core.Var, ...]
    outputs: tuple[Any, ...]
    eqns: tuple[core.JaxprEqn, ...]

    def __call__(self, *arguments: Any) -> list[Any]:
        return read(self.run(dict(zip(self.inputs, arguments, strict=True))), self.outputs)

    def run(self, known: Mapping[core.Var, Any], apply: Callable[..., Any] = bind) -> Values:
        """`known`, which holds the inputs, and every value that the equations add."""
        values = dict(known)
        for eqn in self.eqns:
            values.update(zip(eqn.outvars, apply(eqn, *read(values, eqn.invars)), strict=True))
        return values

    @property
    def results(self) -> list[core.Var]:
        return [var for eqn in self.eqns for var in eqn.outvars]

    def describe(self, parameters: Callable[[core.JaxprEqn], Hashable]) -> Hashable:
        """What it computes, whatever its variables are called."""
        numbers = {var: number for number, var in enumerate([*self.inputs, *self.results])}

        def names(atoms: Sequence[Any]) -> Hashable:
            return tuple(
                (x.aval, numbers[x] if isinstance(x, core.Var) else _bits(x)) for x in atoms
            )

        steps = tuple((eqn.primitive, parameters(eqn), names(eqn.invars)) for eqn in self.eqns)
        return steps, names(self.outputs)

    @functools.cached_property
    def _form(self) -> Hashable:
        return self.describe(lambda eqn: frozen(eqn.params))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Slice) and self._form == other._form

    def __hash__(self) -> int:
        return hash(self._form)


def _bits(literal: core.Literal) -> bytes:
    """Its `repr` would round it as NumPy's print options say."""
    return np.asarray(literal.val).tobytes()


def frozen(value: Any, of_leaf: Callable[[Any], Hashable] = lambda leaf: leaf) -> Hashable:
    """An equation's parameters, with tuples for their lists and dicts."""
    if isinstance(value, dict):
        return frozen(list(value.items()), of_leaf)
    if isinstance(value, list | tuple):
        return tuple(frozen(each, of_leaf) for each in value)
    try:
        hash(value)
    except TypeError:  # a custom derivative's rule, which can equal only itself
        return id(value)
    return of_leaf(value)


def whole(program: core.Jaxpr) -> Slice:
    """Its inputs are the program's constants, and then its arguments."""
    inputs = (*program.constvars, *program.invars)
    return Slice(inputs, tuple(program.outvars), tuple(program.eqns))


def constants(program: core.Jaxpr) -> Values:
    return dict(zip(program.constvars, program.consts, strict=True))


class Dataflow:
    def __init__(self, program: core.Jaxpr | Slice) -> None:
        self._eqns = program.eqns
        self._producer = {var: i for i, eqn in enumerate(self._eqns) for var in eqn.outvars}

    def producer(self, atom: Atom) -> core.JaxprEqn | None:
        index = self._producer.get(atom) if isinstance(atom, core.Var) else None
        return None if index is None else self._eqns[index]

    def downstream(self, sources: Iterable[core.Var]) -> set[core.Var]:
        """`sources`, and the results of every equation that depends on one."""
        reached = set(sources)
        for eqn in self._eqns:
            if not reached.isdisjoint(variables(eqn.invars)):
                reached.update(eqn.outvars)
        return reached

    def slice(
        self, outputs: Sequence[Any], is_input: Callable[[core.Var], bool] = lambda _: False
    ) -> Slice:
        """What `outputs` need, back to the program's own inputs or to where `is_input` holds."""
        inputs: dict[core.Var, None] = {}
        needed, pending = set(), list(outputs)
        while pending:
            var = pending.pop()
            if isinstance(var, core.Literal):
                continue
            if var not in self._producer or is_input(var):
                inputs[var] = None
            elif (index := self._producer[var]) not in needed:
                needed.add(index)
                pending += self._eqns[index].invars
        return Slice(tuple(inputs), tuple(outputs), tuple(self._eqns[i] for i in sorted(needed)))
