"""The one program that all stages run: a sequence of segments, each for the parts that have it.

Equal blocks line up across the parts, so a Llama is four segments at most: the embedding, the
blocks that every part has, those that only some have, and the head.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cai_jax.dataflow import variables
from cai_jax.nn.remat import remat_of_block, with_recomputation
from cai_jax.pipeline.cut import Cut
from cai_jax.pipeline.kinds import Piece
from cai_jax.strategy import Strategy

type Column = tuple[Any, ...]  # the same input or output in each of a segment's parts


class Layer(NamedTuple):
    """A piece of one kind from each of a segment's parts."""

    pieces: tuple[Piece, ...]
    remat: str | None  # None for what precedes or follows the Stack

    @property
    def inputs(self) -> list[Column]:
        return list(zip(*(piece.inputs for piece in self.pieces), strict=True))

    @property
    def outputs(self) -> list[Column]:
        return list(zip(*(piece.outputs for piece in self.pieces), strict=True))


@dataclasses.dataclass(frozen=True, eq=False)
class Segment:
    """Consecutive layers that the same parts of the model have.

    Attributes:
        parts: Part `i` is chunk `i // stages` of stage `i % stages`.
    """

    cut: Cut
    parts: tuple[int, ...]
    layers: tuple[Layer, ...]

    @functools.cached_property
    def inputs(self) -> list[Column]:
        columns: dict[Column, None] = {}
        inside: set[tuple[int, ...]] = set()
        for layer in self.layers:
            columns |= dict.fromkeys(c for c in layer.inputs if _key(c) not in inside)
            inside.update(map(_key, layer.outputs))
        return list(columns)

    @property
    def weights(self) -> list[Column]:
        return [column for column in self.inputs if column[0] in self.cut.weights]

    @property
    def state(self) -> list[Column]:
        return [column for column in self.inputs if column[0] in self.cut.updates]

    @property
    def arguments(self) -> list[Column]:
        """The inputs that come from the microbatch or from earlier segments."""
        own = {*self.weights, *self.state}
        return [column for column in self.inputs if column not in own]

    def compute(
        self,
        inputs: Mapping[Column, Any],
        outputs: Sequence[Column],
        member: Any,
        keeps_weights: bool,
        paces_gathers: bool,
    ) -> list[Any]:
        """The values of `outputs` in the part `parts[member]`."""
        values = {_key(column): value for column, value in inputs.items()}
        for index, layer in enumerate(self.layers):
            if paces_gathers and index + 1 < len(self.layers):  # as `release_weights` does
                held = [c for c in layer.inputs if c[0] not in self.cut.weights]
                held += [c for c in self.layers[index + 1].inputs if c[0] in self.cut.weights]
                values |= jax.lax.optimization_barrier({_key(c): values[_key(c)] for c in held})
            constants = zip(*(piece.constants for piece in layer.pieces), strict=True)
            run: Any = functools.partial(
                layer.pieces[0].function, *(_constant(each, member) for each in constants)
            )
            run = with_recomputation(run, layer.remat, keeps_weights) if layer.remat else run
            results = run(*(values[_key(column)] for column in layer.inputs))
            values |= zip(map(_key, layer.outputs), results, strict=True)
        return [values[_key(column)] for column in outputs]


def make_segments(
    cut: Cut, pieces: Sequence[Piece], dealt: Sequence[range], strategy: Strategy
) -> list[Segment]:
    groups: list[tuple[tuple[int, ...], list[Layer]]] = []
    first_blocks = [max(part.start, 1) for part in dealt]
    most_blocks = max(len(set(part) - {0, len(pieces) - 1}) for part in dealt)
    for members in _line_up(pieces, dealt):
        part, index = next(iter(members.items()))
        is_block = 0 < index < len(pieces) - 1
        remat = remat_of_block(strategy, index - first_blocks[part], most_blocks)
        layer = Layer(tuple(pieces[i] for i in members.values()), remat if is_block else None)
        # The ends stay alone: the head runs both its passes at once, and a lookup may be masked.
        may_join = is_block and len(groups) > 1 and groups[-1][0] == tuple(members)
        if may_join and _is_wired_alike(groups[-1][1], layer):
            groups[-1][1].append(layer)
        else:
            groups.append((tuple(members), [layer]))
    return [Segment(cut, parts, tuple(layers)) for parts, layers in groups]


def select(options: Sequence[Any], member: Any) -> Any:
    """`options[member]`, which costs nothing where they are all one array."""
    chosen = options[0]
    for index, option in enumerate(options):
        if option is not options[0]:
            chosen = jnp.where(member == index, option, chosen)
    return chosen


def _line_up(pieces: Sequence[Piece], dealt: Sequence[range]) -> Iterator[dict[int, int]]:
    """For each layer, the index of its piece by part. Each takes the kind that most wait for."""
    queues = [collections.deque(part) for part in dealt]
    yield {0: queues[0].popleft()}
    last = queues[-1].pop()
    while heads := {part: pieces[queue[0]].kind for part, queue in enumerate(queues) if queue}:
        [(commonest, _)] = collections.Counter(heads.values()).most_common(1)
        yield {part: queues[part].popleft() for part, kind in heads.items() if kind == commonest}
    yield {len(dealt) - 1: last}


def _is_wired_alike(layers: Sequence[Layer], layer: Layer) -> bool:
    """Whether each input is the same output of `layers` in every part, or is one in none."""
    inside = [column for each in layers for column in each.outputs]
    keys, results = set(map(_key, inside)), {var for c in inside for var in variables(c)}
    return all(_key(column) in keys or results.isdisjoint(column) for column in layer.inputs)


def _constant(options: Sequence[Any], member: Any) -> Any:
    def is_first(option: Any) -> bool:
        is_number = not isinstance(option, jax.Array)
        return option is options[0] or (is_number and np.array_equal(option, options[0]))

    return select([options[0] if is_first(option) else option for option in options], member)


def _key(column: Column) -> tuple[int, ...]:
    return tuple(map(id, column))  # literals, which an output may be, have no hash
