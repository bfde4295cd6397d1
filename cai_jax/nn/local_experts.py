"""One device's experts: lines its tokens up by expert, and runs them as a grouped matmul."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from cai_jax.sharding.context import EXPENSIVE
from pallas_kernels import activations, feed_forward, grouped_matmul
from pallas_kernels.activations import Kind
from pallas_kernels.grouped_matmul import BAND, Groups

type Rows = Float[Array, "rows width"]
type Weights = Sequence[Float[Array, "experts _ _"]]  # the gate's if there is one, up and down

# XLA's matmuls need tall bands, but each expert wastes half of one.
_BANDS_OF_AN_EXPERT, _TALLEST_BAND = 3, 2048


class Route(NamedTuple):
    """Which row of a buffer each of a token's choices takes. Indices past the end mean none."""

    slots: Int[Array, "tokens choices"]
    sources: Int[Array, " rows"]  # indices into the flattened slots

    @classmethod
    def of(cls, slots: Int[Array, "tokens choices"], rows: int) -> Self:
        sources = jnp.full(rows, slots.size).at[slots.ravel()]
        return cls(slots, sources.set(jnp.arange(slots.size), mode="drop"))

    def send(self, x: Float[Array, "tokens width"]) -> Rows:
        return _take(x, self.sources // self.slots.shape[1], self.slots)

    def receive(self, rows: Rows) -> Float[Array, "tokens choices width"]:
        taken = _take(rows, self.slots.ravel(), self.sources[:, None])
        return taken.reshape(*self.slots.shape, -1)


@jax.custom_vjp
def _take(x: Rows, indices: Int[Array, " taken"], readers: Int[Array, "rows most"]) -> Rows:
    return jnp.take(x, indices, axis=0, fill_value=0)


_take.defvjp(  # a gather from each row's readers, where autodiff would scatter
    lambda x, indices, readers: (_take(x, indices, readers), readers),
    lambda readers, dy: (jnp.take(dy, readers, axis=0, fill_value=0).sum(1), None, None),
)


def queue_up(queues: Int[Array, "*shape"], count: int) -> tuple[Array, Int[Array, " count"]]:
    """Each entry's place in its queue, and the queues' lengths. Queue `count` is none."""
    members = jnp.arange(count)[:, None] == queues.ravel()
    places = members.cumsum(1, dtype=jnp.int32)
    return (places * members).sum(0).reshape(queues.shape) - 1, places[:, -1]


def run_experts(
    kind: Kind, use_kernel: bool, x: Rows, choices: Int[Array, "rows choices"], weights: Weights
) -> Float[Array, "rows choices width"]:
    """Each chosen expert's output, and zeros where the choice is none."""
    experts = len(weights[0])
    places, sizes = queue_up(choices, experts)
    even = 2 ** (choices.size // (experts * _BANDS_OF_AN_EXPERT)).bit_length()
    band = BAND if use_kernel else min(even, _TALLEST_BAND)
    groups = grouped_matmul.groups_of(sizes, choices.size, band)
    rows = len(groups.of_band) * band
    route = Route.of(
        jnp.where(choices < experts, groups.starts[choices] * band + places, rows), rows
    )
    return route.receive(_feed_forward(kind, use_kernel, route.send(x), weights, groups))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _feed_forward(kind: Kind, use_kernel: bool, x: Rows, weights: Weights, groups: Groups) -> Rows:
    return _forward(kind, use_kernel, x, weights, groups)[0]


def _forward(kind: Kind, use_kernel: bool, x: Rows, weights: Weights, groups: Groups) -> Any:
    matmul, _ = _products(use_kernel, groups)
    if use_kernel:
        hidden, *inputs = feed_forward.forward(kind, x, weights[:-1], (None, None), groups)
    else:
        inputs = [matmul(x, weight) for weight in weights[:-1]]
        hidden = activations.reference(kind, *inputs)
    y, *inputs = (checkpoint_name(a, EXPENSIVE) for a in (matmul(hidden, weights[-1]), *inputs))
    return y, (x, weights, groups, inputs)


def _backward(kind: Kind, use_kernel: bool, residuals: Any, dy: Rows) -> tuple[Any, ...]:
    x, (*weights, down), groups, inputs = residuals
    matmul, weight_gradient = _products(use_kernel, groups)
    if use_kernel:
        hidden, *d_inputs = feed_forward.backward(kind, dy, down, inputs, groups)
    else:
        hidden, pull_back = jax.vjp(functools.partial(activations.reference, kind), *inputs)
        d_inputs = pull_back(matmul(dy, down, transposed=True))
    dxs = map(functools.partial(matmul, transposed=True), d_inputs, weights)
    d_weights = [*(weight_gradient(x, d) for d in d_inputs), weight_gradient(hidden, dy)]
    return functools.reduce(jnp.add, dxs), d_weights, None


_feed_forward.defvjp(_forward, _backward)


def _products(use_kernel: bool, groups: Groups) -> list[Any]:
    kernels = grouped_matmul.matmul, grouped_matmul.weight_gradient
    references = grouped_matmul.matmul_reference, grouped_matmul.matmul_gradient_reference
    return [
        functools.partial(each, groups=groups) for each in (kernels if use_kernel else references)
    ]
