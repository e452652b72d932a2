"""Tiny checkpoints with random weights, in which every weight, bias and norm matters to the logits."""

import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCAB = 320

SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}

_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 10000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}

# A name, its `model_type`, and what sets it apart.
MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama3": ("llama", {"rope_parameters": _LLAMA3_ROPE}),
    "mistral": ("mistral", {"sliding_window": 24}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "gemma2": (
        "gemma2",
        {"head_dim": 16, "sliding_window": 24, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 9},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "gpt2": ("gpt2", {}),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "lfm2_moe": ("lfm2_moe", {"layer_types": ["conv", "full_attention"], "num_dense_layers": 2}),  # no family has it
    "mamba": ("mamba", {"state_size": 8}),
}


def tiny_model(name, *, dtype=torch.float32, seed=0, **overrides):
    """`name` is a key of MODELS or any `model_type`, and `overrides` are fields of its config."""
    model_type, fields = MODELS.get(name, (name, {}))
    config = AutoConfig.for_model(model_type, **SIZES | fields | overrides)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
        )
        shake(model)
    return model.eval().requires_grad_(False)


def shake(model):
    """As transformers makes them, biases are 0, norms are 1 and attention is flat: a fault would not show."""
    for key, weight in model.named_parameters():
        if key.endswith("linear_attn.A_log"):  # or a delta net would forget its state at every token
            weight -= 5
        if weight.ndim == 1:
            weight += 0.3 * torch.randn(weight.shape)
        else:
            weight.copy_(1.2 * weight.shape[-1] ** -0.5 * torch.randn(weight.shape))


def save_tiny_model(folder, name, **settings):
    """Write `tiny_model(name, **settings)` to `folder`, with no tokenizer, and return the model."""
    model = tiny_model(name, **settings)
    model.save_pretrained(folder)
    return model


def edit_json(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def edit_config(folder, **fields):
    edit_json(folder / "config.json", **fields)
