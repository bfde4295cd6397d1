"""1D tensor parallelism's forward pass in pieces: one travels while another is multiplied.

The gradient stays that of the whole product. Its exchanges can hide behind the kernels' gradients.
Pieces need no collective-permute, which would keep a pipeline's stages from branching.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array

from cai_jax.sharding.activations import axes_in, shard_shape, stream_spec, token_spec
from cai_jax.sharding.context import EXPENSIVE, axis_size
from cai_jax.sharding.mesh import SEQUENCE, TENSOR
from cai_jax.sharding.reshard import constrain

# A shorter matmul would spend its time on reading the kernel.
_MOST_PIECES, _FEWEST_TOKENS = 4, 1024

type Dot = Callable[[Array, Array], Array]


def count_pieces(x: Array) -> int:
    if TENSOR not in axes_in(stream_spec(x)[1]):
        return 1
    rows, positions, *_ = shard_shape(x, token_spec(x))
    most = min(rows * positions // _FEWEST_TOKENS, _MOST_PIECES)
    return next((n for n in range(most, 1, -1) if positions % (n * axis_size(TENSOR)) == 0), 1)


def gathered(whole: Array, dot: Dot, x: Array, kernel: Array, count: int) -> tuple[Array, Array]:
    """`whole`, which is `x` gathered, and its product with a column layer's kernel."""
    if count == 1:
        return whole, dot(whole, kernel)
    x, fixed = jax.lax.stop_gradient((constrain(x, [stream_spec(x)]), kernel))
    inputs, products = _in_step(
        lambda piece: constrain(piece, [stream_spec(x), token_spec(x)]),
        lambda piece: dot(piece, fixed),
        _pieces(x, count),
    )
    whole = _computed_as(whole, _joined(inputs))
    return whole, _computed_as(dot(whole, kernel), checkpoint_name(_joined(products), EXPENSIVE))


def scattered(
    y: Array, dot: Dot, x: Array, kernel: Array, dims: tuple[int, int], count: int
) -> Array:
    """`y`, a row layer's scattered product. `tensor` splits these `dims` of its operands."""
    ranks = axis_size(TENSOR)
    if count == 1 or kernel.shape[dims[1]] % ranks:
        return y

    def by_rank(array: Array, dim: int) -> Array:
        return array.reshape(*array.shape[:dim], ranks, -1, *array.shape[dim + 1 :])

    def addends(piece: Array) -> Array:
        """Apart, since the compiler would sum a plain product's at once."""
        each = jax.vmap(
            lambda *operands: constrain(dot(*operands), [token_spec(y)]),
            dims,
            0,
            spmd_axis_name=TENSOR,
        )
        return each(by_rank(piece, dims[0]), by_rank(kernel, dims[1]))

    x, kernel = jax.lax.stop_gradient((x, kernel))
    _, sums = _in_step(
        addends,
        lambda parts: constrain(jax.lax.reduce_sum(parts, (0,)), [stream_spec(y)]),
        _pieces(x, count),
    )
    return _computed_as(y, checkpoint_name(constrain(_joined(sums), [stream_spec(y)]), EXPENSIVE))


@jax.custom_jvp
def _computed_as(meant: Array, equal: Array) -> Array:
    """Has the gradient of `meant`, whose own computation becomes dead code."""
    return equal


_computed_as.defjvp(lambda primals, tangents: (primals[1], tangents[0]))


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
