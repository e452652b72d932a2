"""A tiny model of every family in the table, with sizes that are no multiple of a tile and a short window."""

import torch

from tests.tiny_models import tiny_model
from tokenport_server.decoder.families.table import FAMILIES, describe
from tokenport_server.decoder.reader import Reader
from tokenport_server.weights.source import held_source

CONTEXT = 256
_MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 32}
_GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.4, "residual_multiplier": 0.6, "logits_scaling": 2.0}
_GEMMA = {**_MIXED, "head_dim": 32, "final_logit_softcapping": 3.0}
_GEMMA4 = {**_GEMMA, "global_head_dim": 64, "vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 0}
_DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 16,
}
_SHARED = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
}

# What sets a family's config apart from the tiny Llama's. A family that is not here is tested with its defaults.
_FIELDS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 24},
    "ministral": {**_MIXED, "head_dim": 16},
    "ministral3": {"head_dim": 16, "rope_parameters": {**_YARN, "llama_4_scaling_beta": 0.3}},
    "qwen2": {**_MIXED, "use_sliding_window": True},
    "qwen3": {"head_dim": 32},
    "granite": _GRANITE,
    "smollm3": {**_MIXED, "use_sliding_window": True, "no_rope_layers": [0, 1]},
    "phi3": {"sliding_window": 24, "partial_rotary_factor": 0.75},
    "olmo3": _MIXED,
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 9},
    "gemma3_text": {**_GEMMA, "query_pre_attn_scalar": 24},
    "gemma4_text": {
        **_GEMMA4,
        "num_hidden_layers": 4,
        "layer_types": 2 * _MIXED["layer_types"],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
    },
    "mixtral": {"num_local_experts": 5, "num_experts_per_tok": 2, "sliding_window": 24},
    "qwen3_moe": {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "mlp_only_layers": [0]},
    "granitemoe": {**_GRANITE, "num_local_experts": 5, "num_experts_per_tok": 2},
    "olmoe": {"num_experts": 5, "num_experts_per_tok": 2, "clip_qkv": 1.5},
    "glm4_moe": {
        "head_dim": 32,
        "attention_bias": True,
        "use_qk_norm": True,
        "n_routed_experts": 9,
        "num_experts_per_tok": 3,
        "n_group": 3,
        "topk_group": 2,
        "routed_scaling_factor": 1.5,
        "moe_intermediate_size": 64,
    },
    "gpt_oss": {**_MIXED, "head_dim": 16, "num_local_experts": 5, "num_experts_per_tok": 2, "swiglu_limit": 1.5},
    "qwen3_5_text": {**_DELTA_NET, "attention_bias": True},
    "qwen3_5_moe_text": {**_DELTA_NET, **_SHARED, "linear_num_value_heads": 3, "linear_value_head_dim": 96},
    "qwen3_next": {**_DELTA_NET, **_SHARED, "mlp_only_layers": [1], "norm_topk_prob": False},
    "lfm2": {
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
        "conv_bias": True,
        "block_multiple_of": 32,
        "block_ffn_dim_multiplier": 1.3,
    },
}

# A name, its `model_type`, and its config.
# Qwen3-VL's text model is never saved alone, so tests/images runs it.
CASES = {kind: (kind, _FIELDS.get(kind, {})) for kind in FAMILIES if kind != "qwen3_vl_text"} | {
    "gemma4_experts": (
        "gemma4_text",
        {
            **_GEMMA4,
            "enable_moe_block": True,
            "num_experts": 5,
            "top_k_experts": 2,
            "moe_intermediate_size": 64,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
        },
    ),
    "odd_sizes": (
        "qwen3_moe",
        {
            **_FIELDS["qwen3_moe"],
            "hidden_size": 54,
            "intermediate_size": 75,
            "moe_intermediate_size": 37,
            "num_attention_heads": 3,
            "num_key_value_heads": 1,
            "head_dim": 18,
            "norm_topk_prob": True,
        },
    ),
}

HYBRIDS = ["lfm2", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_next"]


def case_model(name, **settings):
    """`settings` are those of `tiny_model`."""
    kind, fields = CASES[name]
    model = tiny_model(kind, **fields | settings)
    generator = torch.Generator().manual_seed(1)
    saved = model.state_dict()
    for key, buffer in model.named_buffers():
        if key in saved:  # a router's bias or a layer's scale, which start out neutral too
            buffer += 0.2 * torch.randn(buffer.shape, generator=generator)
    return model


def described(model, quantization=None, device="cpu"):
    """The description of a transformers model, and a reader of its weights."""
    decoder = describe(model.config, CONTEXT, tied=model.config.tie_word_embeddings)
    return decoder, Reader(held_source(model.state_dict()), torch.device(device), model.dtype, quantization)
