"""`Stack`, the one annotation that a model may carry: these blocks run in order."""

import dataclasses
import enum
import functools
import itertools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import PyTree

from cai_jax.errors import UsageError
from cai_jax.nn.remat import remat_of_block, with_recomputation
from cai_jax.sharding.activations import stream_spec
from cai_jax.sharding.context import current_step
from cai_jax.strategy import Strategy
from cai_jax.zero.gather import gather_deferred, release_weights

# The names of blocks' calls in a traced program: where it is streamed, and where a pipeline cuts.
BLOCK, PIPELINED_BLOCK = "stacked_block", "pipelined_block"

_IMMUTABLE = (bool, int, float, str, enum.Enum, type, np.dtype)


class Stack(nnx.List):
    """Runs `x = block(x, *args, **kwargs)` for each block in turn.

    In a step, each block is the unit of recomputation and of ZeRO-3's gathering, and equal blocks
    are traced once. Outside a step it is a plain loop. It indexes and iterates as a list does.

    Args:
        blocks: Modules or functions. They may differ.
        pipeline: Whether this is the model's Stack that a pipeline axis may cut.
    """

    def __init__(self, blocks: Iterable[Any], pipeline: bool = True) -> None:
        super().__init__(blocks)
        self.pipeline = pipeline
        self.is_cut = False  # set in a step's own copy of the model
        for index, block in enumerate(self):
            if not callable(block):
                raise UsageError(
                    f"Block {index} of a Stack is a {type(block).__name__}, which cannot be called."
                )

    def __call__(self, x: PyTree, *args: Any, **kwargs: Any) -> PyTree:
        step, blocks = current_step(), list(self)
        if step and self.is_cut:  # the pipeline recomputes and gathers, once it has dealt them out
            for block in self.flattened():
                with jax.named_scope("block"):
                    x = _run_block(None, step.strategy, {}, block, x, args, kwargs)
            return x
        released: dict[int, jax.Array] = {}
        for index, block in enumerate(blocks):
            with jax.named_scope(f"block_{index}"):
                if step is None or isinstance(block, Stack):
                    x = block(x, *args, **kwargs)
                    continue
                # Streaming from the host paces the blocks by itself.
                following = [] if step.strategy.streams_blocks else blocks[index + 1 : index + 2]
                weights, (x, released) = released, release_weights(x, following)
                remat = remat_of_block(step.strategy, index, len(blocks))
                x = _run_block(remat, step.strategy, weights, block, x, args, kwargs)
        return x

    def flattened(self) -> list[Any]:
        """The blocks, with those of each Stack among them in its place."""
        nested = (block.flattened() if type(block) is Stack else [block] for block in self)
        return list(itertools.chain(*nested))


@dataclasses.dataclass(frozen=True)
class _Call:
    """All of a block's call but its arrays. Equal calls share one trace."""

    remat: str | None  # None in a pipeline
    zero: int
    keeps_weights: bool
    graphdef: nnx.GraphDef
    structure: Any
    constants: tuple[tuple[int, type, Any], ...]  # typed, since 1 == 1.0 == True


def _run_block(
    remat: str | None, strategy: Strategy, weights: dict[int, jax.Array], *call: Any
) -> PyTree:
    leaves, structure = jax.tree.flatten(call, is_leaf=_is_node)
    nodes = {i: leaf for i, leaf in enumerate(leaves) if _is_node(leaf)}
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray)}
    constants = tuple((i, type(v), v) for i, v in enumerate(leaves) if i not in nodes | arrays)
    graphdef, variables = nnx.split(nodes)
    variables = jax.tree.map(lambda array: weights.get(id(array), array), variables)
    # Any other object could change between two blocks and still compare equal.
    can_share = all(isinstance(value, _IMMUTABLE) for *_, value in constants)
    keeps_weights = strategy.keeps_weights and strategy.offload != "all"
    description = _Call(remat, strategy.stage, keeps_weights, graphdef, structure, constants)
    name = BLOCK if remat else PIPELINED_BLOCK
    run = _shared_trace(name) if can_share else _own_trace(name, description)
    output, changed = run(description if can_share else None, variables, arrays)
    nnx.update(nodes, changed)
    return output


def _trace(call: _Call, variables: nnx.State, arrays: dict[int, Any]) -> tuple[PyTree, nnx.State]:
    def pure(variables: nnx.State, arrays: dict[int, Any]) -> tuple[PyTree, nnx.State]:
        nodes = nnx.merge(call.graphdef, variables, copy=True)
        gather_deferred(nodes, call.zero)
        before = {path: jax.tree.leaves(v) for path, v in nnx.to_flat_state(nnx.state(nodes))}
        leaves = nodes | arrays | {index: value for index, _, value in call.constants}
        block, x, args, kwargs = call.structure.unflatten(leaves[i] for i in range(len(leaves)))
        arguments = _identities((args, kwargs))
        output = _between_blocks(block(_between_blocks(x), *args, **kwargs))
        if _identities((args, kwargs)) != arguments:
            raise UsageError(
                f"The block {type(block).__name__} changed a list or dict among its arguments, "
                "which its caller cannot see in a step; carry such values in x instead."
            )

        def has_changed(path: Any, variable: Any) -> bool:
            same = [*map(id, before.get(path, ()))] == [*map(id, jax.tree.leaves(variable))]
            return not same and not isinstance(variable, nnx.Param)

        return output, nnx.state(nodes, has_changed)

    run = with_recomputation(pure, call.remat, call.keeps_weights) if call.remat else pure
    return run(variables, arrays)


def _own_trace(name: str, call: _Call | None) -> Any:
    """`_trace` under a name. It takes `call` from here, or else as a key to JAX's cache."""

    def trace(key: _Call, *arguments: Any) -> Any:
        return _trace(call or key, *arguments)

    trace.__name__ = name
    return jax.jit(trace, static_argnums=0)


@functools.cache
def _shared_trace(name: str) -> Any:
    return _own_trace(name, None)


def pipelined_stack(model: nnx.Module) -> Stack:
    """The one Stack that a pipeline cuts. Stacks within its blocks stay whole."""
    stacks = {p: each for p, each in nnx.iter_modules(model) if isinstance(each, Stack)}
    allowed = [path for path, stack in stacks.items() if stack.pipeline]
    outermost = [path for path in allowed if not any(path[:n] in allowed for n in range(len(path)))]
    if not outermost:
        raise UsageError(
            "A pipeline cuts the model at a cai.Stack with pipeline=True, and this model has "
            "none; put its layers in one, or give the pipeline's devices to `data`."
        )
    if len(outermost) > 1:
        names = " and ".join(".".join(map(str, path)) for path in outermost)
        raise UsageError(
            f"A pipeline cuts one Stack, but {names} could be it; pass pipeline=False to all but "
            "the largest, or nest them in one."
        )
    return stacks[outermost[0]]


def _is_node(leaf: Any) -> bool:
    return isinstance(leaf, nnx.Pytree | nnx.Variable)


def _identities(tree: PyTree) -> dict[Any, int]:
    return {path: id(leaf) for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=_is_node)}


def _between_blocks(x: PyTree) -> PyTree:
    def constrain(leaf: Any) -> Any:
        is_activation = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating)
        return jax.lax.with_sharding_constraint(leaf, stream_spec(leaf)) if is_activation else leaf

    return jax.tree.map(constrain, x)
