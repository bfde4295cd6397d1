"""GPT-2."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar

from flax import nnx

from cai_jax.models.causal_lm import CausalLM, Positions
from cai_jax.models.config import ModelConfig, check_divides
from cai_jax.models.layers import (
    CausalSelfAttention,
    Dropout,
    Hidden,
    Ids,
    Mask,
    linear,
    table,
)
from cai_jax.models.name_map import NameMap
from cai_jax.nn import LayerNorm, Stack, feed_forward
from pallas_kernels.activations import Kind

_NAME_MAP = NameMap(
    prefix="transformer.",
    modules={
        "embed": "transformer.wte",
        "position_embed": "transformer.wpe",
        "blocks.{}.attention_norm": "transformer.h.{}.ln_1",
        "blocks.{}.attention.query": "transformer.h.{}.attn.c_attn",
        "blocks.{}.attention.key": "transformer.h.{}.attn.c_attn",
        "blocks.{}.attention.value": "transformer.h.{}.attn.c_attn",
        "blocks.{}.attention.output": "transformer.h.{}.attn.c_proj",
        "blocks.{}.mlp_norm": "transformer.h.{}.ln_2",
        "blocks.{}.mlp.up": "transformer.h.{}.mlp.c_fc",
        "blocks.{}.mlp.down": "transformer.h.{}.mlp.c_proj",
        "norm": "transformer.ln_f",
        "head": "lm_head",
    },
    transposed_kernels=False,
    buffers=r"\.attn\.(masked_)?bias$",
)

_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class GPT2Config(ModelConfig):
    model_type = "gpt2"
    architecture = "GPT2LMHeadModel"
    name_map = _NAME_MAP
    implemented: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **ModelConfig.implemented,
        "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu"),
        "add_cross_attention": (False,),
        "scale_attn_by_inverse_layer_idx": (False,),
    }

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    activation_function: str = "gelu_new"
    resid_pdrop: float = 0.1
    embd_pdrop: float = 0.1
    attn_pdrop: float = 0.1
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    tie_word_embeddings: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_divides("n_head", "n_embd", self)

    @property
    def depth(self) -> int:
        return self.n_layer

    @property
    def width(self) -> int:
        return self.n_embd

    @property
    def max_length(self) -> int:
        return self.n_positions

    @property
    def residual_std(self) -> float:
        """Layers that write to the residual stream start smaller the more of them there are."""
        return self.initializer_range / math.sqrt(2 * self.depth)

    def build(self, rngs: nnx.Rngs) -> "GPT2":
        return GPT2(self, rngs)

    @classmethod
    def _respelt(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return {_ALIASES.get(name, name): value for name, value in fields.items()}


class GPT2MLP(nnx.Module):
    def __init__(self, config: GPT2Config, rngs: nnx.Rngs) -> None:
        stream, inner = {"embed": config.width}, {"mlp": config.n_inner or 4 * config.width}
        self.up = linear(stream, inner, bias=True, std=config.initializer_range, rngs=rngs)
        self.down = linear(inner, stream, bias=True, std=config.residual_std, rngs=rngs)
        self.activation: Kind = (
            "gelu_exact" if config.activation_function == "gelu" else "gelu_tanh"
        )

    def __call__(self, x: Hidden) -> Hidden:
        return feed_forward(x, self.up, self.down, activation=self.activation)


class GPT2Block(nnx.Module):
    def __init__(self, config: GPT2Config, rngs: nnx.Rngs) -> None:
        self.attention_norm = LayerNorm(config.width, epsilon=config.layer_norm_epsilon)
        self.attention = CausalSelfAttention(
            width=config.width,
            heads=config.n_head,
            kv_heads=config.n_head,
            head_dim=config.width // config.n_head,
            bias=True,
            dropout=config.attn_pdrop,
            std=config.initializer_range,
            output_std=config.residual_std,
            scale=None if config.scale_attn_weights else 1.0,
            rngs=rngs,
        )
        self.mlp_norm = LayerNorm(config.width, epsilon=config.layer_norm_epsilon)
        self.mlp = GPT2MLP(config, rngs)
        self.dropout = Dropout(config.resid_pdrop, rngs)

    def __call__(self, x: Hidden, segment_ids: Ids | None, mask: Mask | None) -> Hidden:
        x, normed = self.attention_norm.branch(x)
        x, normed = self.mlp_norm.branch(x, self.dropout(self.attention(normed, segment_ids, mask)))
        return x + self.dropout(self.mlp(normed))


class GPT2(CausalLM[GPT2Config]):
    def __init__(self, config: GPT2Config, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.position_embed = table(
            "length", config.n_positions, config.width, std=config.initializer_range, rngs=rngs
        )
        self.dropout = Dropout(config.embd_pdrop, rngs)
        self.blocks = Stack([GPT2Block(config, rngs) for _ in range(config.depth)])
        self.norm = LayerNorm(config.width, epsilon=config.layer_norm_epsilon)

    def decode(
        self, ids: Ids, positions: Positions, segment_ids: Ids | None, mask: Mask | None
    ) -> Hidden:
        x = self.dropout(self.embed(ids) + self.position_embed(positions))
        return self.norm(self.blocks(x, segment_ids, mask))
