"""Writes GGUF files as llama.cpp's converter does, with the `gguf` package."""

import json
import re

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoConfig

from tests.processes import SMALL_MODEL
from tests.tiny_models import VOCAB
from tokenport_server.files.locating import locate

_ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
_NAMES = {"mistral": "llama", "mixtral": "llama", "ministral3": "mistral3", "olmo3": "olmo2"}
_NAMES |= {"qwen3_moe": "qwen3moe", "glm4_moe": "glm4moe", "gpt_oss": "gpt-oss"}
_QWEN_HYBRIDS = {"qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe", "qwen3_next": "qwen3next"}
_NAMES |= _QWEN_HYBRIDS
# Each key, and the options that it may come from.
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.clamp_kqv": "clip_qkv",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "expert_count": "num_experts num_local_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "leading_dense_block_count": "first_k_dense_replace",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "ssm.state_size": "linear_key_head_dim",
}
_ODD_TENSORS = {
    "block_sparse_moe.router.weight": "ffn_gate_inp.weight",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "self_attn.sinks": "attn_sinks.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
    "linear_attn.dt_bias": "ssm_dt.bias",
}


def _metadata(config, name):
    options = config.to_dict()
    keys = {key: next((options[n] for n in names.split() if n in options), None) for key, names in _KEYS.items()}
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    head_dim = options.get("head_dim") or config.hidden_size // config.num_attention_heads
    keys |= {
        "rope.freq_base": float(rope["rope_theta"]),
        "attention.temperature_scale": rope.get("llama_4_scaling_beta"),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        keys["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings", 0)
    if name in ("olmo2", "gemma3", "gemma4") and keys["attention.sliding_window"]:
        keys["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in config.layer_types]
    if name == "lfm2":
        keys["attention.head_count_kv"] = [config.num_key_value_heads * (kind != "conv") for kind in config.layer_types]
    if name in _QWEN_HYBRIDS.values():
        keys["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
        keys["attention.recurrent_layers"] = [kind == "linear_attention" for kind in config.layer_types]
    if name == "gemma4":
        layers = [config.per_layer_config[index] for index in range(config.num_hidden_layers)]
        keys["attention.head_count_kv"] = [layer.num_key_value_heads for layer in layers]
        doubled = [config.use_double_wide_mlp and mode == "reuse" for mode in config.kv_sharing_modes]
        keys["feed_forward_length"] = [config.intermediate_size * (1 + each) for each in doubled]
        keys["attention.key_length_swa"], head_dim = head_dim, layers[-1].head_dim
    else:
        keys["rope.dimension_count"] = int(head_dim * rope.get("partial_rotary_factor", 1))
    return keys | {"attention.key_length": head_dim, "attention.value_length": head_dim}


def _converted(config, weights):
    """A Qwen hybrid's."""
    heads, value_dim = config.linear_num_key_heads, config.linear_value_head_dim
    group, keys = config.linear_num_value_heads // heads, heads * config.linear_key_head_dim

    def tiled(rows):
        return rows.unflatten(0, (heads, group, -1)).transpose(0, 1).flatten(0, 2)

    for key, weight in weights.items():
        module, inside, own = key.partition("linear_attn.")
        if key.endswith("norm.weight"):
            weight = weight if inside else weight + 1
        elif own == "in_proj_qkvz.weight":
            runs = 2 * [config.linear_key_head_dim] + 2 * [group * value_dim]
            *qkv, z = (part.flatten(0, 1) for part in weight.unflatten(0, (heads, -1)).split(runs, dim=1))
            yield f"{module}linear_attn.in_proj_z.weight", z
            key, weight = f"{module}linear_attn.in_proj_qkv.weight", torch.cat(qkv)
        elif inside and config.model_type != "qwen3_next":
            if own == "out_proj.weight":
                weight = tiled(weight.T).T.contiguous()
            else:
                kept = 2 * keys if own in ("in_proj_qkv.weight", "conv1d.weight") else 0
                weight = torch.cat([weight[:kept], tiled(weight[kept:])])
        yield key, -weight.exp() if own == "A_log" else weight


def _renamed(config, name, weights):
    table = gguf.get_tensor_name_map(_ARCHITECTURES[name], config.num_hidden_layers)
    if name == "gemma4":
        pairs = config.per_layer_config[config.num_hidden_layers - 1].head_dim // 2
        yield "rope_freqs.weight", torch.where(torch.arange(pairs) < pairs // 4, 1.0, 1e30)
    for key, weight in _converted(config, weights) if name in _QWEN_HYBRIDS.values() else weights.items():
        layer, rest = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.+)", key).groups()
        if stack := re.search(r"experts\.(gate_up|down)_proj(_bias)?$", key):
            parts = {stack[1]: weight.transpose(1, 2) if name == "gpt-oss" and not stack[2] else weight}
            if stack[1] == "gate_up" and name != "gemma4":
                both = parts["gate_up"]
                halves = (both[:, ::2], both[:, 1::2]) if name == "gpt-oss" else both.chunk(2, dim=1)
                parts = dict(zip(("gate", "up"), halves, strict=True))
            last = "bias" if stack[2] else "weight"
            yield from ((f"blk.{layer}.ffn_{part}_exps.{last}", each.contiguous()) for part, each in parts.items())
        else:
            own = _ODD_TENSORS.get(rest)
            yield (
                f"blk.{layer}.{own}" if own else table.get_name(key, (".weight", ".bias")),
                weight.squeeze(1) if ".conv" in key and weight.ndim == 3 else weight,
            )


def _stays_float(name, weight):
    return weight.ndim == 1 or name.endswith(("bias", "conv1d.weight", "conv.conv.weight"))


def byte_vocabulary():
    tokens = ["<pad>", "<s>", "</s>", *sorted(ByteLevel.alphabet()), "ab"]
    tokens += [f"<unused{index}>" for index in range(VOCAB - len(tokens))]
    types = [3 if token.startswith("<") and len(token) > 1 else 1 for token in tokens]
    return {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "token_type": types, "merges": ["a b"]}


def write_gguf(
    path, config, weights, kind=Type.F32, vocabulary=None, template=None, extra=None, keys=None, **splitting
):
    """`kind` is the type of the matrices, or gives one for each name. `extra` has more tensors, and `keys` metadata."""
    name = _NAMES.get(config.model_type, config.model_type.removesuffix("_text"))
    writer = gguf.GGUFWriter(path, name, **splitting)
    metadata = _metadata(config, name) | (keys or {})
    for key, value in metadata.items():
        if value is not None:
            kind_of = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(f"{name}.{key}", value, kind_of)
    head_dim = metadata["attention.key_length"]
    for key, value in (vocabulary or byte_vocabulary()).items():
        writer.add_key_value(f"tokenizer.ggml.{key}", value, gguf.GGUFValueType.get_type(value))
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    if template:
        writer.add_chat_template(template)

    tensors = dict(_renamed(config, name, weights)) | (extra or {})
    for key, weight in tensors.items():
        values = weight.float().numpy()
        if name in ("llama", "mistral3", "granite", "granitemoe", "smollm3") and ("attn_q" in key or "attn_k" in key):
            values = values.reshape(len(values) // head_dim, 2, head_dim // 2, -1).swapaxes(1, 2).reshape(values.shape)
        if name in ("gemma2", "gemma3") and "norm" in key:
            values = values + 1
        stored = Type.F32 if _stays_float(key, values) else kind(key) if callable(kind) else kind
        writer.add_tensor(key, gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_model(path, model, kind=Type.F32, **settings):
    weights = model.state_dict()
    if model.config.tie_word_embeddings:
        del weights["lm_head.weight"]
    return write_gguf(path, model.config, weights, kind, **settings)


def write_small_model(path, kind):
    folder = locate(SMALL_MODEL)
    saved = json.loads((folder / "tokenizer.json").read_bytes())
    tokens = sorted(saved["model"]["vocab"], key=saved["model"]["vocab"].get)
    added = {entry["content"] for entry in saved["added_tokens"]}
    vocabulary = {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": tokens,
        "token_type": [3 if token in added else 1 for token in tokens],
        "merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in saved["model"]["merges"]],
    }
    template = json.loads((folder / "tokenizer_config.json").read_bytes())["chat_template"]
    weights = load_file(folder / "model.safetensors")
    return write_gguf(path, AutoConfig.from_pretrained(folder), weights, kind, vocabulary, template)


def round_like(model, kind):
    """Give a model the weights that `write_model` stores."""
    for name, weight in model.named_parameters():
        if not _stays_float(name, weight):
            rows = weight.transpose(1, 2) if weight.ndim == 3 and model.config.model_type == "gpt_oss" else weight
            rows.copy_(
                torch.from_numpy(np.array(gguf.dequantize(gguf.quantize(rows.contiguous().numpy(), kind), kind)))
            )
    return model
