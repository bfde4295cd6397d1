"""The wide half of a feed-forward layer, with its activation in the matmuls' epilogues.

A gated layer has two weights, its gate's and then its `up`'s; any other has one. With `groups`,
each weight has a leading axis of them.
"""

import functools
from collections.abc import Sequence

import jax
from jaxtyping import Array, Float

from pallas_kernels import _matmul, activations
from pallas_kernels._matmul import Strip
from pallas_kernels._matmul_plan import Groups
from pallas_kernels.activations import Kind

type Rows = Float[Array, "rows width"]
type Inner = Float[Array, "rows inner"]

unsupported = _matmul.unsupported


def projections(
    x: Float[Array, "*batch width"],
    weights: Sequence[Float[Array, "width inner"]],
    biases: Sequence[Float[Array, " inner"] | None],
) -> list[Float[Array, "*batch inner"]]:
    """The activation's inputs."""
    pairs = zip(weights, biases, strict=True)
    return [x @ weight if bias is None else x @ weight + bias for weight, bias in pairs]


@functools.partial(jax.jit, static_argnums=0)
def forward(
    kind: Kind,
    x: Rows,
    weights: Sequence[Float[Array, "*groups width inner"]],
    biases: Sequence[Float[Array, " inner"] | None],
    groups: Groups | None = None,
) -> list[Inner]:
    """`activations.reference` of the `projections`, and then those."""

    def epilogue(strip: Strip) -> None:
        for piece in strip.pieces:
            piece.store(activations.value(kind, *piece.products), *piece.products)

    return _matmul.matmul(
        f"matmul_{kind}_forward",
        epilogue,
        x,
        weights,
        biases=biases,
        transposed=False,
        outputs=1 + len(weights),
        groups=groups,
    )


@functools.partial(jax.jit, static_argnums=0)
def backward(
    kind: Kind,
    dy: Rows,
    down: Float[Array, "*groups inner width"],
    inputs: Sequence[Inner],
    groups: Groups | None = None,
) -> list[Inner]:
    """The activation again, and then its inputs' gradients, if `activation @ down` has `dy`."""

    def epilogue(strip: Strip) -> None:
        for piece in strip.pieces:
            piece.store(*activations.value_and_gradients(kind, *piece.products, *piece.streamed))

    return _matmul.matmul(
        f"matmul_{kind}_backward",
        epilogue,
        dy,
        [down],
        streamed=inputs,
        transposed=True,
        outputs=1 + len(inputs),
        groups=groups,
    )
