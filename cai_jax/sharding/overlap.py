"""1D tensor parallelism's exchanges, hidden behind its matmuls.

One piece of the positions travels while another is multiplied, and a column layer's input gradient
while its kernel's is computed. Pieces need no collective-permute, which would keep a pipeline's
stages from branching.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from cai_jax.sharding.activations import (
    axes_in,
    shard_shape,
    shards_first,
    shards_joined,
    stream_spec,
    token_spec,
)
from cai_jax.sharding.context import EXPENSIVE, axis_size, current_step, once_per_array
from cai_jax.sharding.mesh import SEQUENCE, TENSOR
from cai_jax.sharding.reshard import constrain, with_gradients_together

# A shorter matmul would spend its time on reading the kernel.
_MOST_PIECES, _FEWEST_TOKENS = 4, 1024

type Dot = Callable[[Array, Array], Array]


def count_pieces(x: Array) -> int:
    step = current_step()
    if not (step and step.strategy.kernels.tensor_overlap and TENSOR in axes_in(stream_spec(x)[1])):
        return 1
    rows, positions, *_ = shard_shape(x, token_spec(x))
    most = min(rows * positions // _FEWEST_TOKENS, _MOST_PIECES)
    return next((n for n in range(most, 1, -1) if positions % (n * axis_size(TENSOR)) == 0), 1)


def column(
    gather: Callable[[Array], Array], dot: Dot, x: Array, kernel: Array, count: int
) -> Array:
    """`dot(gather(x), kernel)`. Of the layers that read `x`, the first hides the exchanges."""
    step, fixed, results = current_step(), jax.lax.stop_gradient(kernel), []
    assert step
    strategy = step.strategy

    def first(x: Array) -> tuple[Array, Array]:
        inputs, products = _gathered(dot, jax.lax.stop_gradient(x), fixed, count)
        # Each shard of the tokens has a copy, so that `x` need not wait for the sum over them.
        copies = jax.lax.broadcast(kernel, (axis_size(*axes_in(*token_spec(x))),))
        if not strategy.delays_weight_gradients:
            x, copies = with_gradients_together((x, copies))
        # To gather the pieces again without their products, a checkpoint would keep those twice.
        whole = gather(x) if strategy.keeps_products else _computed_as(gather(x), inputs)
        results.append((_product(dot, whole, kernel, copies), products))
        return whole, inputs

    whole, inputs = once_per_array("pieces", x, first)
    meant, y = results[0] if results else (dot(whole, kernel), dot(inputs, fixed))
    return checkpoint_name(_computed_as(meant, y), EXPENSIVE)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _product(dot: Dot, x: Array, kernel: Array, copies: Array) -> Array:
    """The kernel's gradient goes to its `copies`."""
    return dot(x, kernel)


def _through_copies(dot: Dot, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x, kernel, _), (dx, _, d_copies), parts = primals, tangents, []
    if not isinstance(dx, SymbolicZero):
        parts.append(dot(dx, kernel))
    if not isinstance(d_copies, SymbolicZero):
        rows, positions = (axis_size(*axes_in(entry)) for entry in token_spec(x)[:2])
        by_shard = jax.vmap(dot, spmd_axis_name=axes_in(*token_spec(x)) or None)
        parts.append(shards_joined(by_shard(shards_first(x, rows, positions), d_copies), rows))
    return dot(x, kernel), functools.reduce(jnp.add, parts)


_product.defjvp(_through_copies, symbolic_zeros=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def row(dot: Dot, dims: tuple[int, int], count: int, x: Array, kernel: Array) -> Array:
    """The product as the stream is split. `tensor` splits these `dims` of its operands evenly."""
    y = jax.eval_shape(dot, x, kernel)

    def by_rank(array: Array, dim: int) -> Array:
        return array.reshape(*array.shape[:dim], axis_size(TENSOR), -1, *array.shape[dim + 1 :])

    def on_a_rank(piece: Array, kernel: Array) -> Array:
        return constrain(dot(piece, kernel), [token_spec(y)])

    def addends(piece: Array) -> Array:
        """Apart, since the compiler would sum a plain product's at once."""
        operands = map(by_rank, (piece, kernel), dims)
        return jax.vmap(on_a_rank, dims, spmd_axis_name=TENSOR)(*operands)

    def scatter(parts: Array) -> Array:
        return constrain(jax.lax.reduce_sum(parts, (0,)), [stream_spec(y)])

    sums = _joined(_in_step(addends, scatter, _pieces(x, count))[1])
    return checkpoint_name(constrain(sums, [stream_spec(y)]), EXPENSIVE)


def _row_backward(dot: Dot, _: Any, count: int, operands: Any, dy: Array) -> tuple[Array, Array]:
    x, kernel = operands

    def transposed(piece: Array, kernel: Array) -> Array:
        like = jax.ShapeDtypeStruct((*piece.shape[:2], *x.shape[2:]), x.dtype)
        return jax.linear_transpose(lambda x: dot(x, kernel), like)(piece)[0]

    whole, dx = _gathered(transposed, dy, kernel, count)
    return dx, jax.linear_transpose(functools.partial(dot, x), kernel)(whole)[0]


row.defvjp(lambda *arguments: (row.fun(*arguments), arguments[3:]), _row_backward)


def _gathered(dot: Dot, x: Array, kernel: Array, count: int) -> tuple[Array, Array]:
    inputs, products = _in_step(
        lambda piece: constrain(piece, [stream_spec(x), token_spec(x)]),
        lambda piece: dot(piece, kernel),
        _pieces(constrain(x, [stream_spec(x)]), count),
    )
    return _joined(inputs), _joined(products)


@jax.custom_jvp
def _computed_as(meant: Array, equal: Array) -> Array:
    """Has the value of `equal` and the gradient of `meant`, which becomes dead code."""
    return equal


_computed_as.defjvp(lambda primals, tangents: (_computed_as(*primals), tangents[0]))


def _in_step(
    first: Callable[[Array], Array], second: Callable[[Array], Array], pieces: Sequence[Array]
) -> tuple[list[Array], list[Array]]:
    """Both functions' results. Without the barriers, the compiler would join the pieces again."""
    halfway, done = [first(pieces[0])], list[Array]()
    for following in [*pieces[1:], None]:
        tied = jax.lax.optimization_barrier((following, halfway[-1], done[-1:]))
        following, halfway[-1], done[-1:] = tied
        done.append(second(halfway[-1]))
        halfway += [] if following is None else [first(following)]
    return halfway, done


def _pieces(x: Array, count: int) -> list[Array]:
    """Each holds an equal share of every device's positions."""
    parts = x.reshape(len(x), axis_size(SEQUENCE, TENSOR), count, -1, *x.shape[2:])
    return [part.reshape(len(x), -1, *x.shape[2:]) for part in jnp.unstack(parts, axis=2)]


def _joined(pieces: Sequence[Array]) -> Array:
    rows, _, *rest = pieces[0].shape
    parts = [piece.reshape(rows, axis_size(SEQUENCE, TENSOR), -1, *rest) for piece in pieces]
    return jnp.stack(parts, axis=2).reshape(rows, -1, *rest)
