"""A mixture of experts: the layer, its router, and the losses that keep the router sound."""

from typing import Any, NamedTuple, get_args

import flax
import jax
import jax.numpy as jnp
from flax import nnx
from jax import P
from jaxtyping import Array, Bool, Float, Float32, Int, Shaped

from cai_jax.errors import UsageError
from cai_jax.loss import Loss, Scalars
from cai_jax.nn.expert_exchange import apply_experts
from cai_jax.sharding.activations import token_spec
from cai_jax.sharding.context import current_step
from cai_jax.sharding.mesh import EXPERT
from cai_jax.sharding.reshard import constrain
from pallas_kernels.activations import Kind

type Choices = Int[Array, "rows positions top_k"]  # the number of experts stands for none

_LECUN_NORMAL = nnx.initializers.lecun_normal()


class Routing(nnx.Variable):
    """What a layer's latest call recorded for `router_losses`."""


class _Sums(NamedTuple):
    """Over a microbatch's real tokens. They travel down a pipeline as one array."""

    chosen: Float32[Array, "*layers experts"]
    probability: Float32[Array, "*layers experts"]
    squared_lse: Float32[Array, "*layers 1"]
    dropped: Float32[Array, "*layers 1"]

    @classmethod
    def unpacked(cls, packed: Array) -> "_Sums":
        experts = packed.shape[-1] // 2 - 1
        return cls(*jnp.split(packed, [experts, 2 * experts, 2 * experts + 1], axis=-1))


class MoE(nnx.Module):
    """Sends each token to `top_k` of `experts` feed-forward layers, and sums their outputs.

    Add `router_losses(model)` to the loss, or the router may settle on a few experts.

    Args:
        gated: Whether an expert is `down(activation(gate(x)) * up(x))`, or has no gate.
        normalize: Whether the chosen experts' probabilities are scaled to a sum of 1. By default
            from `top_k=2`, since a single one would leave the router without a gradient.
        capacity_factor: An expert takes at most this many times its even share of a microbatch,
            first choices first and in the tokens' order. By default no token is dropped.
        router_noise: The deviation of normal noise on the router's logits, in training only.
    """

    def __init__(
        self,
        width: int,
        inner: int,
        experts: int,
        *,
        top_k: int = 2,
        activation: Kind = "silu",
        gated: bool = True,
        normalize: bool | None = None,
        capacity_factor: float | None = None,
        router_noise: float = 0.0,
        kernel_init: nnx.Initializer = _LECUN_NORMAL,
        rngs: nnx.Rngs,
    ) -> None:
        demands = {
            f"top_k={top_k!r} must be a whole number from 1 to experts={experts!r}": (
                type(top_k) is type(experts) is int and 1 <= top_k <= experts
            ),
            f"activation={activation!r} is not one of {', '.join(get_args(Kind.__value__))}": (
                activation in get_args(Kind.__value__)
            ),
            "capacity_factor must be positive, or None": capacity_factor is None
            or capacity_factor > 0,
            "router_noise must not be negative": router_noise >= 0,
        }
        if problem := next((text for text, is_met in demands.items() if not is_met), None):
            raise UsageError(f"{problem}.")

        def weights(**sizes: int) -> nnx.Param:
            keys = jax.random.split(rngs.params(), experts)
            values = jax.vmap(lambda key: kernel_init(key, tuple(sizes.values())))(keys)
            return nnx.Param(values, logical_axes=(EXPERT, *sizes))

        router = kernel_init(rngs.params(), (width, experts))
        self.router = nnx.Param(router, logical_axes=("embed", None))
        self.gate = weights(embed=width, mlp=inner) if gated else None
        self.up = weights(embed=width, mlp=inner)
        self.down = weights(mlp=inner, embed=width)
        self.tokens, self.sums = Routing(jnp.zeros(())), Routing(jnp.zeros(2 * experts + 2))
        self.experts, self.top_k, self.activation = experts, top_k, activation
        self.normalize = top_k > 1 if normalize is None else normalize
        self.capacity_factor, self.router_noise = capacity_factor, router_noise
        self.rngs = nnx.data(rngs["dropout"].fork() if router_noise else None)
        self.deterministic: bool | None = None  # until a step, `train()` or `eval()` says

    def __call__(
        self, x: Float[Array, "*batch width"], mask: Shaped[Array, "*batch"] | None = None
    ) -> Float[Array, "*batch width"]:
        """`mask` is 0 at padding, which gets zeros and counts towards no capacity or loss."""
        if x.shape[-1:] != self.router.shape[:1] or (
            mask is not None and mask.shape != x.shape[:-1]
        ):
            raise UsageError(
                f"This MoE takes [..., {self.router.shape[0]}] and a mask without the last axis, "
                f"not {x.shape} and {getattr(mask, 'shape', None)}."
            )
        weights = [each[...] for each in (self.gate, self.up, self.down) if each is not None]
        # A step has chosen the weights' type, which the layers around compute in too.
        dtype = weights[0].dtype if current_step() else jnp.result_type(x, weights[0])
        rows = x.astype(dtype).reshape(len(jnp.atleast_2d(x)), -1, x.shape[-1])
        is_real = jnp.ones(x.shape[:-1], bool) if mask is None else mask.astype(bool)
        with jax.named_scope("router"):
            choices, gates = self._route(rows, is_real.reshape(rows.shape[:2]))
        with jax.named_scope("experts"):
            weights = [each.astype(dtype) for each in weights]
            return apply_experts(self.activation, rows, choices, gates, weights).reshape(x.shape)

    @property
    def load(self) -> Float32[Array, " experts"]:
        """How many tokens chose each expert in the latest call."""
        return _Sums.unpacked(self.sums[...]).chosen

    def _route(self, x: Array, is_real: Bool[Array, "rows positions"]) -> tuple[Choices, Array]:
        router = self.router[...].astype(x.dtype)
        logits = jnp.matmul(x, router, preferred_element_type=jnp.float32)
        logits = jnp.where(is_real[..., None], logits, 0)
        if self.rngs is not None and self.deterministic is False:
            logits += self.router_noise * jax.random.normal(self.rngs(), logits.shape)
        probabilities = jax.nn.softmax(logits)
        choices = _largest(logits, self.top_k)
        gates = (_one_hot(choices, self.experts) * probabilities[:, :, None]).sum(-1)
        gates = gates / gates.sum(-1, keepdims=True) if self.normalize else gates
        kept = choices = jnp.where(is_real[..., None], choices, self.experts)
        tokens = is_real.sum(dtype=jnp.float32)
        if self.capacity_factor is not None:
            capacity = jnp.ceil(self.capacity_factor * self.top_k * tokens / self.experts)
            kept = jnp.where(_places(choices, self.experts) < capacity, choices, self.experts)
        sums = _Sums(
            _one_hot(choices, self.experts).sum((0, 1, 2), dtype=jnp.float32),
            (probabilities * is_real[..., None]).sum((0, 1)),
            (jax.nn.logsumexp(logits, -1) ** 2 * is_real).sum()[None],
            (kept != choices).sum(dtype=jnp.float32)[None],
        )
        try:
            self.tokens.set_value(tokens)
            self.sums.set_value(jnp.concatenate(sums))
        except flax.errors.TraceContextError as error:  # jit may close over a trained model
            if self.deterministic is False:
                raise UsageError(
                    "In training, an MoE records its routing, which it cannot do under a JAX "
                    "transform. Use the NNX one and pass it the layer, or call an nnx.clone."
                ) from error
        return kept, gates


def router_losses(
    model: nnx.Module, *, balance: float = 0.01, z_loss: float = 0.001, pooled: bool = False
) -> dict[str, Loss]:
    """The terms "balance" and "router_z" for the latest call of each `MoE`, and `expert_load`.

    Example:
        >>> def loss_fn(model, batch):
        ...     return {"task": task_loss(model, batch)} | router_losses(model)

    Args:
        balance: The factor on the Switch Transformer's loss, which is 1 for an even load.
        z_loss: The factor on the mean square of the logits' log-sum-exp.
        pooled: Whether the layers' tokens are balanced together, as in transformers, or apart.
    """
    layers = _layers(model)
    packed = [layer.sums[...] for layer in layers]
    if pooled and len({each.shape for each in packed}) > 1:
        raise UsageError("pooled=True needs equally many experts in every layer; leave it out.")
    if pooled:
        packed = [jnp.stack(packed).sum(0)]
    even, squares = [], []
    for sums in map(_Sums.unpacked, packed):
        tokens = sums.probability.sum(-1, keepdims=True)  # in value, and without a gradient
        even.append((_relative_load(sums) * _ratio(sums.probability, tokens)).sum(-1).mean())
        squares.append(_ratio(sums.squared_lse, tokens).mean())
    tokens = layers[0].tokens[...].mean()
    return {
        "balance": Loss(jnp.stack(even).mean(), tokens, balance, expert_load(model)),
        "router_z": Loss(jnp.stack(squares).mean(), tokens, z_loss),
    }


def expert_load(model: nnx.Module) -> Scalars:
    """The busiest and the idlest expert's load over an even one, and the share that is dropped."""
    layers = [_Sums.unpacked(layer.sums[...]) for layer in _layers(model)]
    loads = jnp.concatenate([_relative_load(sums).ravel() for sums in layers])
    dropped, chosen = (
        sum(getattr(s, name).sum() for s in layers) for name in ("dropped", "chosen")
    )
    return {
        "expert_load_max": loads.max(),
        "expert_load_min": loads.min(),
        "expert_dropped": _ratio(dropped, chosen),
    }


def _layers(model: nnx.Module) -> list[MoE]:
    if not (layers := [each for _, each in nnx.iter_modules(model) if isinstance(each, MoE)]):
        raise UsageError(f"{type(model).__name__} has no cai.nn.MoE layer, and so no router.")
    return layers


def _relative_load(sums: _Sums) -> Array:
    return _ratio(sums.chosen, sums.chosen.mean(-1, keepdims=True))


def _ratio(part: Any, whole: Any) -> Array:
    return part / jax.lax.stop_gradient(jnp.where(whole > 0, whole, 1))


def _one_hot(choices: Array, experts: int) -> Bool[Array, "*choices experts"]:
    return choices[..., None] == jnp.arange(experts)


def _largest(logits: Float32[Array, "rows positions experts"], count: int) -> Choices:
    """`lax.top_k` would sort, and gather the tokens of all shards to do so."""
    choices = []
    for _ in range(count):
        choices.append(logits.argmax(-1))
        logits = jnp.where(_one_hot(choices[-1], logits.shape[-1]), -jnp.inf, logits)
    return jnp.stack(choices, axis=-1)


def _places(choices: Choices, experts: int) -> Choices:
    """How many of the whole microbatch's choices come before each in its expert's queue."""
    in_step = current_step() is not None
    chosen = _one_hot(constrain(choices, [P(token_spec(choices)[0])] * in_step), experts)
    by_row = constrain(chosen.sum(1), [P()] * in_step)
    by_choice = by_row.sum(0)
    earlier = by_row.cumsum(0) - by_row + by_choice.cumsum(0) - by_choice
    return ((chosen.cumsum(1) + earlier[:, None]) * chosen).sum(-1) - 1
