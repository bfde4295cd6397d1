"""Llama 1 to 3, and the models that share its layout, such as SmolLM."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from cai_jax.errors import UsageError
from cai_jax.models.causal_lm import CausalLM, Positions
from cai_jax.models.config import ModelConfig, check_divides
from cai_jax.models.layers import CausalSelfAttention, Hidden, Ids, Mask, linear
from cai_jax.models.name_map import NameMap
from cai_jax.models.rotary import RopeScaling, Rotation, respell_rope, rotation
from cai_jax.nn import RMSNorm, Stack, feed_forward

_NAME_MAP = NameMap(
    prefix="model.",
    modules={
        "embed": "model.embed_tokens",
        "blocks.{}.attention_norm": "model.layers.{}.input_layernorm",
        "blocks.{}.attention.query": "model.layers.{}.self_attn.q_proj",
        "blocks.{}.attention.key": "model.layers.{}.self_attn.k_proj",
        "blocks.{}.attention.value": "model.layers.{}.self_attn.v_proj",
        "blocks.{}.attention.output": "model.layers.{}.self_attn.o_proj",
        "blocks.{}.mlp_norm": "model.layers.{}.post_attention_layernorm",
        "blocks.{}.mlp.gate": "model.layers.{}.mlp.gate_proj",
        "blocks.{}.mlp.up": "model.layers.{}.mlp.up_proj",
        "blocks.{}.mlp.down": "model.layers.{}.mlp.down_proj",
        "norm": "model.norm",
        "head": "lm_head",
    },
    transposed_kernels=True,
    buffers=r"rotary_emb\.inv_freq$",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaConfig(ModelConfig):
    model_type = "llama"
    architecture = "LlamaForCausalLM"
    name_map = _NAME_MAP
    implemented: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **ModelConfig.implemented,
        "hidden_act": ("silu", "swish"),
        "partial_rotary_factor": (1.0, None),
        "rope_interleaved": (False,),
        "sliding_window": (None,),
    }

    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    rope_scaling: RopeScaling | None = None
    attention_bias: bool = False
    attention_dropout: float = 0.0
    mlp_bias: bool = False
    pad_token_id: int | None = None
    tie_word_embeddings: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.rope_scaling, tuple):  # parsed only now, once overrides have had a say
            object.__setattr__(self, "rope_scaling", RopeScaling.from_hf(dict(self.rope_scaling)))
        super().__post_init__()
        check_divides("num_attention_heads", "hidden_size", self)
        check_divides("num_key_value_heads", "num_attention_heads", self)
        if self.head_size % 2:
            raise UsageError(f"Rotary positions need an even head_dim, not {self.head_size}.")
        if not -self.vocab_size <= (self.pad_token_id or 0) < self.vocab_size:
            raise UsageError(
                f"pad_token_id={self.pad_token_id} is outside vocab_size={self.vocab_size}."
            )

    @property
    def depth(self) -> int:
        return self.num_hidden_layers

    @property
    def width(self) -> int:
        return self.hidden_size

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def window(self) -> int | None:
        return None

    def build(self, rngs: nnx.Rngs) -> "Llama":
        return Llama(self, rngs)

    def build_mlp(self, rngs: nnx.Rngs) -> Any:
        return LlamaMLP(self, rngs)

    @classmethod
    def _respelt(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return respell_rope(fields)


class LlamaMLP(nnx.Module):
    def __init__(self, config: LlamaConfig, rngs: nnx.Rngs) -> None:
        std = config.initializer_range
        project = functools.partial(linear, bias=config.mlp_bias, std=std, rngs=rngs)
        stream, inner = {"embed": config.width}, {"mlp": config.intermediate_size}
        self.gate = project(stream, inner)
        self.up = project(stream, inner)
        self.down = project(inner, stream)

    def __call__(self, x: Hidden, mask: Mask | None = None) -> Hidden:
        """Only a mixture of experts has a use for the mask."""
        return feed_forward(x, self.up, self.down, gate=self.gate, activation="silu")


class LlamaBlock(nnx.Module):
    def __init__(self, config: LlamaConfig, rngs: nnx.Rngs) -> None:
        self.attention_norm = RMSNorm(config.width, epsilon=config.rms_norm_eps)
        self.attention = CausalSelfAttention(
            width=config.width,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads or config.num_attention_heads,
            head_dim=config.head_size,
            bias=config.attention_bias,
            dropout=config.attention_dropout,
            std=config.initializer_range,
            output_std=config.initializer_range,
            window=config.window,
            rngs=rngs,
        )
        self.mlp_norm = RMSNorm(config.width, epsilon=config.rms_norm_eps)
        self.mlp = config.build_mlp(rngs)

    def __call__(
        self, x: Hidden, segment_ids: Ids | None, mask: Mask | None, rotation: Rotation
    ) -> Hidden:
        x, normed = self.attention_norm.branch(x)
        x, normed = self.mlp_norm.branch(x, self.attention(normed, segment_ids, mask, rotation))
        return x + self.mlp(normed, mask)


class Llama(CausalLM[LlamaConfig]):
    def __init__(self, config: LlamaConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.blocks = Stack([LlamaBlock(config, rngs) for _ in range(config.depth)])
        self.norm = RMSNorm(config.width, epsilon=config.rms_norm_eps)
        if config.pad_token_id is not None:
            self.embed.embedding[config.pad_token_id] = 0

    def decode(
        self, ids: Ids, positions: Positions, segment_ids: Ids | None, mask: Mask | None
    ) -> Hidden:
        config, x = self.config, self.embed(ids)
        if config.pad_token_id is not None:  # as in transformers, its embedding is not learned
            is_pad = ids == config.pad_token_id % config.vocab_size
            x = jnp.where(is_pad[..., None], jax.lax.stop_gradient(x), x)
        angles = rotation(positions, config.head_size, config.rope_theta, config.rope_scaling)
        return self.norm(self.blocks(x, segment_ids, mask, angles))
