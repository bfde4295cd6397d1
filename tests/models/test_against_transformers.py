import json

import jax
import numpy as np
import pytest
import torch
import transformers
from flax import nnx

import cai_jax as cai
from cai_jax.models import load_tokenizer
from tests.models import samples
from tests.models.samples import GPT2, LLAMA, MIXTRAL, logits_of, transformers_logits
from tests.parity import assert_close

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
VARIANTS = {
    "llama": LLAMA,
    "llama-tied-biased-pad-token": LLAMA
    | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "head_dim": 12}
    | {"pad_token_id": 256, "num_key_value_heads": None, "num_hidden_layers": 1},
    "mixtral": MIXTRAL | {"output_router_logits": True, "router_aux_loss_coef": 0.5},
    "gpt2": GPT2,
    "gpt2-untied-exact-gelu": GPT2
    | {"tie_word_embeddings": False, "activation_function": "gelu", "n_inner": 40, "n_layer": 1},
}


@pytest.mark.parametrize("fields", VARIANTS.values(), ids=VARIANTS)
def test_logits_loss_and_gradients_with_padding(fields, tmp_path):
    reference = samples.transformers_model(fields)
    reference.save_pretrained(tmp_path / "weights")
    ids = samples.token_ids()
    mask = np.ones_like(ids)
    mask[0, 11:] = mask[1, :3] = mask[2, 5] = 0
    labels = ids.copy()
    labels[3, :6] = -100
    counted = np.where(mask & np.roll(mask, 1, axis=1), labels, -100)
    expected = reference(
        torch.tensor(ids), attention_mask=torch.tensor(mask), labels=torch.tensor(counted).long()
    )
    expected.loss.backward()
    for parameter in reference.parameters():
        parameter.data = parameter.grad
    reference.save_pretrained(tmp_path / "gradients")

    @nnx.jit
    def run(model):
        batch = {"input_ids": ids, "labels": labels, "attention_mask": mask}

        def total(model):
            terms = result.values() if isinstance(result := model.loss(batch), dict) else [result]
            return sum(term.scale * term.values for term in terms)

        return model(ids, None, mask), *nnx.value_and_grad(total)(model)

    logits, loss, gradients = run(cai.from_pretrained(tmp_path / "weights")())
    assert_close(np.asarray(logits)[mask == 1], expected.logits.detach().numpy()[mask == 1])
    assert_close(loss, expected.loss.detach().numpy())
    assert_close(gradients, nnx.state(cai.from_pretrained(tmp_path / "gradients")(), nnx.Param))


@pytest.mark.parametrize(
    "fields",
    [
        LLAMA | {"rope_theta": 50, "rope_scaling": {"type": "linear", "factor": 3.0}},
        LLAMA | {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 50.0}},
        GPT2 | {"scale_attn_weights": False},
        MIXTRAL | {"sliding_window": 5, "num_experts_per_tok": 1, "router_jitter_noise": 0.1},
    ],
    ids=["old-linear", "new-llama3", "unscaled-scores", "mixtral-window-top-1"],
)
def test_options_mean_the_same_on_import_and_export(fields, tmp_path):
    reference, ids = samples.transformers_model(fields), samples.token_ids(length=32)
    reference.save_pretrained(tmp_path / "in")
    (tmp_path / "in/config.json").write_text(json.dumps(fields))
    model, expected = cai.from_pretrained(tmp_path / "in")(), transformers_logits(reference, ids)
    assert_close(logits_of(model, ids), expected)
    cai.save_pretrained(tmp_path / "out", model)
    assert_close(transformers_logits(samples.load_in_transformers(tmp_path / "out"), ids), expected)


@pytest.mark.parametrize(
    "fields",
    [
        LLAMA | {"pad_token_id": 3, "mlp_bias": True, "initializer_range": 0.05},
        GPT2,
        MIXTRAL | {"num_local_experts": 16, "num_hidden_layers": 1},
    ],
    ids=["llama", "gpt2", "mixtral"],
)
def test_fresh_weights_have_the_same_distribution(fields, tmp_path):
    model_fn, reference = cai.from_config(fields), samples.fresh_transformers_model(fields)
    cai.save_pretrained(tmp_path, model_fn())
    ours = samples.load_in_transformers(tmp_path).state_dict()
    for name, expected in reference.state_dict().items():
        assert float(ours[name].std()) == pytest.approx(float(expected.std()), rel=0.15), name
        assert float(ours[name].mean()) == pytest.approx(float(expected.mean()), abs=0.01), name
        assert torch.equal(ours[name] == 0, expected == 0), name
    assert model_fn.config.parameter_count == reference.num_parameters()


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def test_real_weights_and_tokenizer(name, tmp_path):
    text = "The capital of France is Paris, and the capital of Japan is Tokyo. " * 4
    tokenizer, end_of_text = load_tokenizer(name)
    ids = np.array([tokenizer.encode(text).ids])
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model, expected = cai.from_pretrained(name)(), transformers_logits(reference, ids)
    assert_close(jax.device_get(logits_of(model, ids)), expected, tolerance=1e-4)

    cai.save_pretrained(tmp_path, model)
    exported = samples.load_in_transformers(tmp_path).state_dict()
    assert all(torch.equal(exported[key], value) for key, value in reference.state_dict().items())
    exported_tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert exported_tokenizer.encode(text) == ids[0].tolist()
    assert exported_tokenizer.eos_token_id == end_of_text
