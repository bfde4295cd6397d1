"""Cuts a traced loss at its Stack: into what precedes it, each block, and what follows.

The cut reads only the dataflow, so skips, tied weights and values that blocks store for the loss
need no cases of their own. Whatever one piece computes and a later one reads travels down the pipe.
"""

import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from cai_jax.dataflow import Atom, Dataflow, Slice, variables
from cai_jax.errors import UsageError
from cai_jax.nn.stack import PIPELINED_BLOCK
from cai_jax.pipeline.derivatives import on_gradient_paths
from cai_jax.zero.placement import Placement


class Weight(NamedTuple):
    """What a stage has to know of one of the program's weights."""

    placement: Placement
    is_trained: bool
    takes_maximum: bool = False  # of its gradients over the microbatches, instead of their sum


class Update(NamedTuple):
    """A variable that each microbatch changes, using the weights: a running mean, say."""

    path: str
    placement: Placement
    new: Atom


@dataclasses.dataclass(frozen=True)
class Cut:
    """One microbatch's program in pieces.

    Attributes:
        pieces: What precedes the Stack, each of its blocks, and what follows. The last one's
            outputs start with the figures, of which the first is the loss.
        updates: By their old values.
        computed: The values that a piece computes from the weights and the microbatch. All others
            follow from the microbatch alone, or from the weights alone, wherever they are needed.
        differentiated: The trained weights, and the values between pieces that get a gradient.
    """

    flow: Dataflow
    pieces: tuple[Slice, ...]
    weights: Mapping[core.Var, Weight]
    updates: Mapping[core.Var, Update]
    computed: frozenset[core.Var]
    differentiated: frozenset[core.Var]

    def needs_gradient(self, atom: Atom) -> bool:
        return isinstance(atom, core.Var) and atom in self.differentiated


def is_block(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name == "jit" and eqn.params["name"] == PIPELINED_BLOCK


def cut_at_stack(
    program: core.Jaxpr,
    depth: int,
    weights: Mapping[core.Var, Weight],
    updates: Mapping[core.Var, Update],
    figures: Sequence[Atom],
) -> Cut:
    flow, calls = Dataflow(program), _calls_by_block(program, depth)
    block_results = [[var for eqn in eqns for var in eqn.outvars] for eqns in calls]
    follows_blocks = flow.downstream(itertools.chain(*block_results))
    learned = flow.downstream([*weights, *updates])
    varying = flow.downstream(var for var in program.invars if var not in weights)
    computed = (learned & varying | follows_blocks) - set(program.invars)
    owners = {var: 1 + block for block, results in enumerate(block_results) for var in results}
    _check_order(calls, owners, follows_blocks)

    def claim(piece: int, targets: Sequence[Atom]) -> None:
        needed = flow.slice(targets, is_input=owners.__contains__)
        owners.update(dict.fromkeys(computed.intersection(needed.results), piece))

    def latest_owner(atom: Atom) -> int:
        sources = flow.slice([atom], is_input=owners.__contains__).inputs
        return max((owners[var] for var in sources if var in owners), default=depth + 1)

    claim(0, [atom for eqn in itertools.chain(*calls) for atom in eqn.invars])
    claim(depth + 1, figures)
    homes = {old: latest_owner(update.new) for old, update in updates.items()}
    for old, home in sorted(homes.items(), key=lambda item: item[1]):
        claim(home, [updates[old].new])

    # From the last piece to the first, since each has to give what the later ones read.
    pieces: list[Slice] = []
    wanted: dict[int, dict[core.Var, None]] = {piece: {} for piece in range(depth + 2)}
    for piece in reversed(range(depth + 2)):
        own: list[Any] = [*figures] if piece > depth else block_results[piece - 1] if piece else []
        own += [updates[old].new for old, home in homes.items() if home == piece]
        own += [var for var in wanted[piece] if var not in set(variables(own))]

        def is_input(var: core.Var, piece: int = piece) -> bool:
            return owners[var] != piece if var in owners else var not in learned

        pieces.insert(0, flow.slice(own, is_input))
        for var in pieces[0].inputs:
            if var in owners:
                wanted[owners[var]][var] = None
            if homes.get(var, piece) != piece:
                raise UsageError(
                    f"{updates[var].path} is changed by one part of the model and read by another, "
                    "and on a pipeline they work on different microbatches at once. Give each "
                    "block its own variable, or pass the value along in x."
                )
    # A piece also takes the variables that it overwrites without reading, to have a place for them.
    for old, home in homes.items():
        if old not in pieces[home].inputs:
            pieces[home] = dataclasses.replace(pieces[home], inputs=(*pieces[home].inputs, old))
    trained = [var for var, weight in weights.items() if weight.is_trained]
    differentiated = on_gradient_paths(pieces, trained, figures[0])
    return Cut(flow, tuple(pieces), weights, updates, frozenset(computed), differentiated)


def _calls_by_block(program: core.Jaxpr, depth: int) -> list[list[core.JaxprEqn]]:
    if any("Debug" in type(e).__name__ or "IO" in type(e).__name__ for e in program.effects):
        raise UsageError(
            "A pipeline cannot run jax.debug or io_callback calls; return the values in "
            "cai.Loss(metrics=...), or debug on a mesh without a pipeline axis."
        )
    calls = [eqn for eqn in program.eqns if is_block(eqn)]
    if not calls or len(calls) % depth:
        raise UsageError(
            "A pipeline cuts the model where the loss calls its Stack, as in `self.blocks(x)`. "
            "This loss loops over the blocks itself, never reaches them, or calls the Stack under "
            "remat, scan, cond or grad. Call it directly; Strategy(remat=...) recomputes."
        )
    return [calls[block::depth] for block in range(depth)]


def _check_order(
    calls: Sequence[Sequence[core.JaxprEqn]],
    owners: Mapping[core.Var, int],
    follows_blocks: Collection[core.Var],
) -> None:
    for block, eqns in enumerate(calls):
        for var in variables(atom for eqn in eqns for atom in eqn.invars):
            if var in follows_blocks and owners.get(var, len(calls) + 1) > 1 + block:
                raise UsageError(
                    "The loss runs the Stack again on what it returned, or on state that it "
                    "changed, but a microbatch goes down a pipeline once. Repeat the blocks in "
                    "one Stack, join the calls' inputs along the batch axis, or use no pipeline."
                )
