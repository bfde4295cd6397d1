"""One device's experts: lines its tokens up by expert, and runs them as a grouped matmul."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from cai_jax.nn.activations import activate
from cai_jax.sharding.context import EXPENSIVE
from pallas_kernels import feed_forward, grouped_matmul
from pallas_kernels.activations import Kind
from pallas_kernels.grouped_matmul import BAND, Groups

type Rows = Float[Array, "rows width"]
type Weights = Sequence[Float[Array, "experts _ _"]]  # the gate's if there is one, up and down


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
    if use_kernel:
        groups = grouped_matmul.groups_of(sizes, choices.size)
        starts, rows = groups.starts * BAND, len(groups.of_band) * BAND
    else:
        starts, rows = jnp.pad(sizes.cumsum(), (1, 0)), choices.size
    route = Route.of(jnp.where(choices < experts, starts[choices] + places, rows), rows)
    if use_kernel:
        return route.receive(_fused(kind, route.send(x), weights, groups))
    return route.receive(_reference(kind, route.send(x), weights, sizes))


def _reference(kind: Kind, x: Rows, weights: Weights, sizes: Int[Array, " experts"]) -> Rows:
    def product(x: Rows, weight: Array) -> Rows:
        return x @ weight[0] if len(weight) == 1 else jax.lax.ragged_dot(x, weight, sizes)

    inputs = (checkpoint_name(product(x, weight), EXPENSIVE) for weight in weights[:-1])
    return checkpoint_name(product(activate(kind, *inputs), weights[-1]), EXPENSIVE)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused(kind: Kind, x: Rows, weights: Weights, groups: Groups) -> Rows:
    return _forward(kind, x, weights, groups)[0]


def _forward(kind: Kind, x: Rows, weights: Weights, groups: Groups) -> tuple[Rows, Any]:
    hidden, *inputs = feed_forward.forward(kind, x, weights[:-1], (None, None), groups)
    y = grouped_matmul.matmul(hidden, weights[-1], groups)
    y, *inputs = (checkpoint_name(each, EXPENSIVE) for each in (y, *inputs))
    return y, (x, weights, groups, inputs)


def _backward(kind: Kind, residuals: Any, dy: Rows) -> tuple[Any, ...]:
    x, weights, groups, inputs = residuals
    hidden, *d_inputs = feed_forward.backward(kind, dy, weights[-1], inputs, groups)
    pairs = zip(d_inputs, weights[:-1], strict=True)
    dxs = (grouped_matmul.matmul(d, weight, groups, transposed=True) for d, weight in pairs)
    operands = [*((x, d) for d in d_inputs), (hidden, dy)]
    d_weights = [grouped_matmul.weight_gradient(*pair, groups) for pair in operands]
    return functools.reduce(jnp.add, dxs), d_weights, None


_fused.defvjp(_forward, _backward)
