"""Checkpoints as their makers publish them, which is not how today's transformers would save them."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tests.decoder.cases import case_model
from tests.decoder.test_families import TEXTS, assert_fused, change_weights
from tests.models.quantized.packing import save
from tests.runners.driving import own_logprobs, served_logprobs, start
from tests.tiny_models import edit_config
from tokenport_server.decoder.description import Attention, find
from tokenport_server.fallback.checkpoint import Checkpoint
from tokenport_server.startup.plan import plan_decoder

CPU = torch.device("cpu")
_LLAMA3 = {"factor": 32.0, "high_freq_factor": 4.0, "low_freq_factor": 1.0, "original_max_position_embeddings": 8192}
_YARN = {"beta_fast": 32.0, "beta_slow": 1.0, "rope_type": "yarn"}
_OLD = {"torch_dtype": "bfloat16", "transformers_version": "4.45.0", "num_hidden_layers": 2}

# The spellings and spare keys of each maker's config.json. Sizes that are left out are the family's own.
PUBLISHED = {
    "Llama 3.2": {
        "model_type": "llama",
        "max_position_embeddings": 131072,
        "pretraining_tp": 1,
        "rope_scaling": {**_LLAMA3, "rope_type": "llama3"},
        "rope_theta": 5e5,
        "tie_word_embeddings": True,
    },
    "Qwen2.5 with YaRN": {
        "model_type": "qwen2",
        "max_window_layers": 28,
        "rope_scaling": {"factor": 4.0, "original_max_position_embeddings": 32768, "type": "yarn"},
        "sliding_window": 131072,
        "use_mrope": False,
        "use_sliding_window": False,
    },
    "Qwen3-30B-A3B": {
        "model_type": "qwen3_moe",
        "head_dim": 128,
        "max_window_layers": 48,
        "mlp_only_layers": [],
        "norm_topk_prob": True,
        "num_experts": 128,
        "rope_scaling": None,
        "router_aux_loss_coef": 0.001,
        "sliding_window": None,
    },
    "Qwen3-Next": {
        "model_type": "qwen3_next",
        "full_attention_interval": 4,
        "num_hidden_layers": 4,
        "partial_rotary_factor": 0.25,
        "rope_scaling": None,
        "rope_theta": 10000000,
        "use_sliding_window": False,
    },
    "Phi-4-mini": {
        "model_type": "phi3",
        "attention_bias": False,
        "auto_map": {"AutoConfig": "configuration_phi3.Phi3Config", "AutoModelForCausalLM": "modeling_phi3.Phi3"},
        "full_attn_mod": 1,
        "interpolate_factor": 1,
        "lm_head_bias": False,
        "max_position_embeddings": 131072,
        "mlp_bias": False,
        "num_attention_heads": 24,
        "num_key_value_heads": 8,
        "original_max_position_embeddings": 4096,
        "partial_rotary_factor": 0.75,
        "rope_scaling": {"long_factor": [2] * 48, "short_factor": [1.0] * 48, "type": "longrope"},
        "sliding_window": 262144,
        "tie_word_embeddings": True,
    },
    "Gemma 2": {
        "model_type": "gemma2",
        "cache_implementation": "hybrid",
        "hidden_act": "gelu_pytorch_tanh",
        "hidden_activation": "gelu_pytorch_tanh",
        "sliding_window_size": 4096,
    },
    "Gemma 3": {
        "model_type": "gemma3",
        "mm_tokens_per_image": 256,
        "text_config": {
            "model_type": "gemma3_text",
            "attn_logit_softcapping": None,
            "num_hidden_layers": 6,
            "rope_local_base_freq": 10000,
            "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
            "sliding_window": 1024,
            "sliding_window_pattern": 6,
        },
        "vision_config": {"model_type": "siglip_vision_model", "num_hidden_layers": 1, "vision_use_head": False},
    },
    "Gemma 4 E2B": {
        "model_type": "gemma4",
        "text_config": {
            "model_type": "gemma4_text",
            "enable_moe_block": False,
            "expert_intermediate_size": None,
            "final_logit_softcapping": 30.0,
            "global_head_dim": 512,
            "layer_types": 2 * (4 * ["sliding_attention"] + ["full_attention"]),
            "num_experts": None,
            "num_global_key_value_heads": None,
            "num_hidden_layers": 10,
            "num_kv_shared_layers": 5,
            "top_k_experts": None,
            "use_bidirectional_attention": None,
            "use_double_wide_mlp": True,
        },
    },
    "Olmo 3": {
        "model_type": "olmo3",
        "layer_types": ["sliding_attention", "full_attention"],
        "max_position_embeddings": 65536,
        "rope_scaling": {**_YARN, "attention_factor": 1.2, "factor": 8.0, "original_max_position_embeddings": 8192},
        "rope_theta": 500000,
    },
    "SmolLM3": {
        "model_type": "smollm3",
        "layer_types": 4 * ["full_attention"],
        "max_window_layers": 28,
        "no_rope_layer_interval": 4,
        "no_rope_layers": [1, 1, 1, 0],
        "num_hidden_layers": 4,
        "pretraining_tp": 2,
        "use_cache": False,
    },
    "GLM-4.5": {"model_type": "glm4_moe", "head_dim": 128, "num_nextn_predict_layers": 1, "partial_rotary_factor": 0.5},
    "gpt-oss": {
        "model_type": "gpt_oss",
        "experts_per_token": 4,
        "initial_context_length": 4096,
        "quantization_config": {"modules_to_not_convert": ["lm_head"], "quant_method": "mxfp4"},
        "rope_scaling": {**_YARN, "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False},
        "rope_theta": 150000,
        "swiglu_limit": 7.0,
    },
    "LFM2": {
        "model_type": "lfm2",
        "block_dim": 1024,
        "block_ff_dim": 6656,
        "block_norm_eps": 1e-5,
        "block_use_swiglu": True,
        "conv_dim": 1024,
        "full_attn_idxs": [1],
        "num_heads": 16,
        "use_pos_enc": True,
    },
}


def planned(folder, name):
    (folder / "config.json").write_text(json.dumps(_OLD | PUBLISHED[name]))
    checkpoint = Checkpoint(str(folder), random_weights=True)
    return checkpoint, plan_decoder(checkpoint, checkpoint.max_positions, CPU, torch.bfloat16)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_is_described_with_the_ropes_of_transformers(tmp_path, name):
    checkpoint, plan = planned(tmp_path, name)
    tied = checkpoint.outline.get_input_embeddings().weight is checkpoint.outline.get_output_embeddings().weight
    assert (plan.whole.head == plan.whole.embedding) == tied

    rotary = type(checkpoint.outline.get_decoder().rotary_emb)(checkpoint.config.get_text_config())
    if name == "Phi-4-mini":  # takes its long table
        rotary(torch.zeros(1), torch.tensor([[5000]]))
    tables = {tuple(each.tolist()) for key, each in rotary.named_buffers() if "original" not in key}
    assert {each.rope.frequencies for each in find(Attention, plan.whole) if each.rope} == tables


@pytest.mark.parametrize(
    ("name", "spare"),
    [
        ("glm4_moe", "model.layers.46.eh_proj.weight"),
        ("qwen3_next", "mtp.fc.weight"),
        ("gemma4_text", "model.layers.3.self_attn.k_proj.weight"),
    ],
)
def test_a_drafting_layer_and_a_borrowers_own_keys_are_passed_over(tmp_path, name, spare):
    model = case_model(name)
    model.save_pretrained(tmp_path)
    change_weights(tmp_path, lambda weights: weights.update({spare: torch.ones(4, 4)}))
    assert_fused(start(tmp_path), model)


def test_ministral_3_is_read_in_fp8_with_static_scales_inside_its_wrapper(tmp_path):
    def pack(_, weight):
        scale = (weight.abs().max() / 448).bfloat16()
        codes = (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        weight.copy_(codes.float() * scale.float())
        return {"weight": codes, "weight_scale_inv": scale, "activation_scale": torch.tensor(0.1)}

    from transformers import AutoModelForImageTextToText

    text = case_model("ministral3", tie_word_embeddings=True)
    tower = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "mistral3", text_config=text.config.to_dict(), vision_config=tower | {"num_hidden_layers": 1}
    )
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    save(tmp_path / "text", text, None, pack)
    packed = {f"language_model.{key}": each for key, each in load_file(tmp_path / "text/model.safetensors").items()}
    others = {key: each.clone() for key, each in load_file(tmp_path / "model.safetensors").items()}
    others = {key: each for key, each in others.items() if "language_model" not in key}
    save_file(others | packed, tmp_path / "model.safetensors")
    kept = ["model.vision_tower", "model.multi_modal_projector", "lm_head"]
    settings = {"activation_scheme": "static", "modules_to_not_convert": kept, "weight_block_size": None}
    edit_config(tmp_path, quantization_config={"quant_method": "fp8", **settings})

    assert (served_logprobs(start(tmp_path), TEXTS) - own_logprobs(text, TEXTS)).abs().mean() < 0.01
    source = plan_decoder(Checkpoint(str(tmp_path)), 256, CPU, torch.float32).source  # as a GPU's decoder reads it
    name = "model.layers.1.mlp.up_proj.weight"
    torch.testing.assert_close(source[name].read(slice(None)).float(), text.get_parameter(name))


@pytest.mark.parametrize("runner", ["paged", "per-sequence"])
def test_experts_of_odd_sizes_run_on_the_slower_runners(tmp_path, runner):
    model = case_model("odd_sizes")
    model.save_pretrained(tmp_path)
    started = start(tmp_path, runner=runner)
    assert started.info.runner == runner
    assert (served_logprobs(started, TEXTS) - own_logprobs(model, TEXTS)).abs().mean() < 0.001
