"""Tiny models and batches, and transformers' versions of them."""

import copy

import numpy as np
import torch
import transformers
from flax import nnx

VOCAB = 257
LLAMA = {
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": 4}
GPT2 = {
    "model_type": "gpt2",
    "vocab_size": VOCAB,
    "n_embd": 32,
    "n_layer": 2,
    "n_head": 4,
    "n_positions": 32,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
FAMILIES = {"llama": LLAMA, "gpt2": GPT2}


def fresh_transformers_model(fields):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**copy.deepcopy(fields))
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def transformers_model(fields):
    """Weights large enough to give attention a pattern, and no bias or scale at its default."""
    model = fresh_transformers_model(fields)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return model


def load_in_transformers(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def token_ids(rows=4, length=16, seed=0):
    ids = np.random.default_rng(seed).integers(0, VOCAB, (rows, length), dtype=np.int32)
    ids[:, length // 2] = VOCAB - 1
    return ids


@nnx.jit
def logits_of(model, *inputs):
    return model(*inputs)


def transformers_logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor(ids).long()).logits.numpy()
