"""Mixtral: Llama with a mixture of experts for each feed-forward layer."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
from flax import nnx

from cai_jax.errors import UsageError
from cai_jax.loss import Loss
from cai_jax.models.layers import Dropout, Hidden, Mask
from cai_jax.models.llama import Llama, LlamaConfig
from cai_jax.nn import MoE, expert_load, router_losses

_EXPERTS = "model.layers.{}.block_sparse_moe"
_NAME_MAP = dataclasses.replace(
    LlamaConfig.name_map,
    kernels={
        "blocks.{}.mlp.router": f"{_EXPERTS}.gate",
        "blocks.{}.mlp.gate": f"{_EXPERTS}.experts.{{}}.w1",
        "blocks.{}.mlp.up": f"{_EXPERTS}.experts.{{}}.w3",
        "blocks.{}.mlp.down": f"{_EXPERTS}.experts.{{}}.w2",
    },
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MixtralConfig(LlamaConfig):
    model_type = "mixtral"
    architecture = "MixtralForCausalLM"
    name_map = _NAME_MAP
    implemented: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **{k: v for k, v in LlamaConfig.implemented.items() if k != "sliding_window"},
        "attention_bias": (False,),
        "mlp_bias": (False,),
    }

    intermediate_size: int = 14336
    num_key_value_heads: int | None = 8
    max_position_embeddings: int = 131072
    rms_norm_eps: float = 1e-5
    rope_theta: float = 1e6
    sliding_window: int | None = None
    num_local_experts: int = 8
    num_experts_per_tok: int = 2
    output_router_logits: bool = False
    router_aux_loss_coef: float = 0.001
    router_jitter_noise: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_experts_per_tok > self.num_local_experts:
            raise UsageError("The config's num_experts_per_tok must be at most num_local_experts.")

    @property
    def window(self) -> int | None:
        return self.sliding_window

    def flops_per_token(self, length: int) -> int:
        idle = self.depth * (self.num_local_experts - self.num_experts_per_tok)
        return super().flops_per_token(length) - 6 * idle * 3 * self.width * self.intermediate_size

    def build(self, rngs: nnx.Rngs) -> "Mixtral":
        return Mixtral(self, rngs)

    def build_mlp(self, rngs: nnx.Rngs) -> "MixtralMoE":
        return MixtralMoE(self, rngs)

    @classmethod
    def _respelt(cls, fields: dict[str, Any]) -> dict[str, Any]:
        fields = {"num_local_experts" if k == "num_experts" else k: v for k, v in fields.items()}
        return super()._respelt(fields)


class MixtralMoE(MoE):
    def __init__(self, config: MixtralConfig, rngs: nnx.Rngs) -> None:
        super().__init__(
            config.width,
            config.intermediate_size,
            config.num_local_experts,
            top_k=config.num_experts_per_tok,
            normalize=True,
            kernel_init=nnx.initializers.normal(config.initializer_range),
            rngs=rngs,
        )
        self.jitter = Dropout(config.router_jitter_noise, rngs)  # only for its rate and its keys

    def __call__(self, x: Hidden, mask: Mask | None = None) -> Hidden:
        if (key := self.jitter.next_key()) is not None:
            spread = self.jitter.rate
            x = (x * jax.random.uniform(key, x.shape, float, 1 - spread, 1 + spread)).astype(
                x.dtype
            )
        return super().__call__(x, mask)


class Mixtral(Llama):
    config: MixtralConfig

    def loss(self, batch: Mapping[str, Any], **options: float) -> Any:
        """As in transformers, `output_router_logits` in the config adds the balance loss."""
        loss: Loss = super().loss(batch, **options)
        if not self.config.output_router_logits:
            return dataclasses.replace(loss, metrics=expert_load(self))
        # transformers counts each of a token's choices in full.
        factor = self.config.router_aux_loss_coef * self.config.num_experts_per_tok
        terms = router_losses(self, balance=factor, pooled=True)
        return {"cross_entropy": loss, "balance": terms["balance"]}
