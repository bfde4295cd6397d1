"""The configs of well-known models, for training from scratch and for benchmarks."""

from typing import Any


def _gpt2(width: int, layers: int, heads: int) -> dict[str, Any]:
    return {
        "model_type": "gpt2",
        "n_embd": width,
        "n_layer": layers,
        "n_head": heads,
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
        **dict.fromkeys(("bos_token_id", "eos_token_id"), 50256),
    }


def _llama(
    width: int, layers: int, heads: int, kv_heads: int, inner: int, **fields: Any
) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": inner,
        "max_position_embeddings": 4096,
        "bos_token_id": 1,
        "eos_token_id": 2,
        **fields,
    }


_LLAMA3 = {
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "bos_token_id": 128000,
    "eos_token_id": 128001,
}
_SMOLLM2 = {
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100000.0,
    "initializer_range": 1 / 24,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
_MIXTRAL = {"model_type": "mixtral", "output_router_logits": True, "router_aux_loss_coef": 0.02}
_LLAMA2_SIZES = {
    "7b": (4096, 32, 32, 32, 11008),
    "13b": (5120, 40, 40, 40, 13824),
    "70b": (8192, 80, 64, 8, 28672),
}

PRESETS: dict[str, dict[str, Any]] = {
    "tiny": _llama(64, 2, 4, 2, 128, vocab_size=256, tie_word_embeddings=True),
    "tiny-moe": _llama(64, 2, 4, 2, 128, **_MIXTRAL, vocab_size=256, num_local_experts=4),
    "gpt2": _gpt2(768, 12, 12),
    "gpt2-medium": _gpt2(1024, 24, 16),
    "gpt2-large": _gpt2(1280, 36, 20),
    "gpt2-xl": _gpt2(1600, 48, 25),
    "smollm2-135m": _llama(576, 30, 9, 3, 1536, **_SMOLLM2, tie_word_embeddings=True),
    "llama3-1b": _llama(2048, 16, 32, 8, 8192, **_LLAMA3, tie_word_embeddings=True),
    "llama3-8b": _llama(4096, 32, 32, 8, 14336, **_LLAMA3),
    "mixtral-8x7b": _llama(4096, 32, 32, 8, 14336, **_MIXTRAL, max_position_embeddings=32768),
    **{f"llama2-{size}": _llama(*shape) for size, shape in _LLAMA2_SIZES.items()},
    **{size: _llama(*shape) for size, shape in _LLAMA2_SIZES.items()},  # Colossal-AI's names
}
