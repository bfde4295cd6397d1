"""Takes tokens to the devices that hold their experts, and brings the results back.

An all-to-all has a fixed size, a little over an even share. Tokens beyond that take further rounds,
which the backward pass repeats. So none is dropped, and memory does not depend on the router.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import P
from jaxtyping import Array, Float, Float32, Int

from cai_jax.errors import UsageError
from cai_jax.nn import backends
from cai_jax.nn.local_experts import Route, Rows, Weights, queue_up, run_experts
from cai_jax.sharding.activations import (
    axes_in,
    gather_tokens,
    padded_evenly,
    scatter_tokens,
    token_spec,
)
from cai_jax.sharding.context import active_axes, axis_size, per_shard, tensor_axis
from cai_jax.sharding.mesh import EXPERT, TENSOR
from pallas_kernels import grouped_matmul
from pallas_kernels.activations import Kind

_ROOM = 1.5  # of one round, in even shares

type Experts = Callable[[Rows, Array, Weights], Array]


class _Inputs(NamedTuple):
    x: Float[Array, "tokens width"]
    gates: Float32[Array, "tokens top_k"]
    weights: Weights


def apply_experts(
    kind: Kind,
    x: Float[Array, "rows positions width"],
    choices: Int[Array, "rows positions top_k"],
    gates: Float32[Array, "rows positions top_k"],
    weights: Weights,
) -> Float[Array, "rows positions width"]:
    """The chosen experts' outputs, weighted by the gates. Each tensor rank has a part of each."""
    (experts, width, inner), ranks, tensor = weights[0].shape, axis_size(EXPERT), tensor_axis()
    if experts % ranks:
        sizes = ", ".join(str(n) for n in range(1, experts + 1) if experts % n == 0)
        raise UsageError(f"expert={ranks} does not divide {experts} experts; use one of {sizes}.")

    def obstacle(capability: tuple[int, ...]) -> str | None:
        reason = grouped_matmul.unsupported(width, -(-inner // axis_size(TENSOR)), x.dtype)
        return backends.hopper_obstacle(capability) or reason

    run = functools.partial(run_experts, kind, backends.use_kernel("experts", obstacle))

    def on_shard(x: Array, choices: Array, gates: Array, weights: Weights) -> Array:
        tokens, choices, gates = (each.reshape(-1, each.shape[-1]) for each in (x, choices, gates))
        inputs = _Inputs(tokens, gates, [copies[0] for copies in weights])
        if ranks > 1:
            return _exchanged(run, choices, inputs).reshape(x.shape)
        return _weighted(run(tokens, choices, inputs.weights), gates).reshape(x.shape)

    if not active_axes(*jax.sharding.get_abstract_mesh().auto_axes):
        return on_shard(x, choices, gates, [weight[None] for weight in weights])

    # What several devices share is broadcast, which leaves its gradient's sum to the compiler.
    tokens, expert = P(*token_spec(x)[:2]), EXPERT if ranks > 1 else None
    replicas = tuple(axis for axis in axes_in(*tokens) if axis != EXPERT)
    specs = [P(expert, None, tensor)] * (len(weights) - 1) + [P(expert, tensor)]
    copies = [
        jax.lax.broadcast(padded_evenly(weight, spec), (axis_size(*replicas),))
        for weight, spec in zip(weights, specs, strict=True)
    ]
    in_specs = P(tensor, *tokens), tokens, tokens, [P(replicas or None, *spec) for spec in specs]
    parts = per_shard(on_shard, in_specs, P(tensor, *tokens))(
        jax.lax.broadcast(padded_evenly(gather_tokens(x), tokens), (axis_size(TENSOR),)),
        padded_evenly(choices, tokens, experts),
        padded_evenly(gates, tokens),
        copies,
    )
    return scatter_tokens(jax.lax.reduce_sum(parts, (0,))[:, : x.shape[1]])


def _weighted(outputs: Float[Array, "tokens top_k width"], gates: Array) -> Rows:
    def total(outputs: Array, gates: Array) -> Rows:
        return (outputs * gates[..., None]).sum(1).astype(outputs.dtype)

    return jax.checkpoint(total, prevent_cse=False)(outputs, gates)  # keeps no fp32 copy


def _exchanged(run: Experts, choices: Int[Array, "tokens top_k"], inputs: _Inputs) -> Rows:
    ranks, local = jax.lax.axis_size(EXPERT), len(inputs.weights[0])
    most = len(choices) * min(choices.shape[1], local)
    room = min(math.ceil(_ROOM * choices.size / ranks), most)  # for each other rank, in a round
    places, lengths = queue_up(choices // local, ranks)
    one_round = functools.partial(_one_round, run, room)
    if room == most:
        return one_round(0, (choices, places), inputs)
    rounds = jax.lax.pmax(-(-lengths.max() // room), EXPERT)
    with jax.named_scope("later_rounds"):
        later, inputs = _later_rounds(one_round, rounds, (choices, places), inputs)
    return one_round(0, (choices, places), inputs) + later


def _one_round(run: Experts, room: int, number: Any, queues: Any, inputs: _Inputs) -> Rows:
    ranks, local = jax.lax.axis_size(EXPERT), len(inputs.weights[0])
    choices, places = queues[0], queues[1] - number * room
    is_due = (places >= 0) & (places < room)
    route = Route.of(
        jnp.where(is_due, choices // local * room + places, ranks * room), ranks * room
    )
    wanted = jnp.take(choices.ravel() % local, route.sources, fill_value=local)
    results = run(_swap(route.send(inputs.x)), _swap(wanted)[:, None], inputs.weights)
    return _weighted(route.receive(_swap(results[:, 0])), inputs.gates)


def _swap(x: Array) -> Array:
    return jax.lax.all_to_all(x, EXPERT, 0, 0, tiled=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _later_rounds(one_round: Any, rounds: Array, queues: Any, inputs: _Inputs) -> Any:
    """Hands `inputs` on, so that the first round's gradients start the sums of the later ones."""
    add = lambda number, total: total + one_round(number, queues, inputs)  # noqa: E731
    zeros = grouped_matmul.zeros_after(inputs.x, inputs.x.shape, inputs.x.dtype)
    return jax.lax.fori_loop(1, rounds, add, zeros), inputs


def _repeat_later_rounds(one_round: Any, residuals: Any, cotangents: Any) -> tuple[Any, ...]:
    (rounds, queues, inputs), (dy, d_inputs) = residuals, cotangents

    def add(number: Array, totals: _Inputs) -> _Inputs:
        _, pull_back = jax.vjp(functools.partial(one_round, number, queues), inputs)
        return jax.tree.map(jnp.add, totals, *pull_back(dy))

    return None, None, jax.lax.fori_loop(1, rounds, add, d_inputs)


_later_rounds.defvjp(
    lambda one_round, *arguments: (_later_rounds.fun(one_round, *arguments), arguments),
    _repeat_later_rounds,
)
