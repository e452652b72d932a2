"""A GGUF file's metadata, as the config that transformers would have for the same model."""

from collections.abc import Callable
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from tokenport_server.files.gguf import GgufFile
from tokenport_server.weights.gguf.blocks import read_floats

Fields = dict[str, Any]

ROPE_DIVISORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_PARTIAL_ROPE = {"phi3", "glm4moe", "qwen35", "qwen35moe", "qwen3next"}
# Keys about attention and the rope that llama.cpp too ignores, in the architectures that do not read them here.
_IDLE_KEYS = {
    *(f"attention.{key}" for key in ("value_length", "value_length_swa", "sliding_window", "layer_norm_epsilon")),
    *(f"rope.scaling.{key}" for key in ("finetuned", "original_context_length", "factor")),
}


class _Metadata:
    """An architecture's own keys. It notes which were read."""

    def __init__(self, file: GgufFile) -> None:
        self.file, self._prefix = file, f"{file.architecture}."
        self.unread = {key.removeprefix(self._prefix) for key in file.metadata if key.startswith(self._prefix)}
        self.layers: int = self["block_count"] - self.get("nextn_predict_layers", 0)  # those only draft tokens
        self.hidden, self.heads = self["embedding_length"], self["attention.head_count"]
        self.head_dim: int = self.get("attention.key_length", self.hidden // self.heads)

    def get(self, key: str, default: Any = None) -> Any:
        self.unread.discard(key)
        return self.file.metadata.get(self._prefix + key, default)

    def __getitem__(self, key: str) -> Any:
        self.unread.discard(key)
        return self.file.require(self._prefix + key)

    def by_layer(self, key: str) -> list[Any]:
        return value if isinstance(value := self[key], list) else [value] * self.layers

    def uniform(self, key: str, default: Any = None) -> Any:
        """A file may list a value for each layer even where all are equal, as Granite 4's do."""
        value = self.get(key, default)
        return value[0] if isinstance(value, list) and len(set(value)) == 1 else value

    def divisors(self, name: str) -> list[float] | None:
        tensor = self.file.tensors.get(name)
        return read_floats(tensor.read(), tensor.type).tolist() if tensor else None

    def rope(self) -> Fields:
        rope = {"rope_type": "default", "rope_theta": self.get("rope.freq_base", 1e4)}
        if (share := self.get("rope.dimension_count", self.head_dim) / self.head_dim) != 1:
            rope["partial_rotary_factor"] = share
        kind, factor = (
            self.get("rope.scaling.type", "linear"),
            self.get("rope.scaling.factor", self.get("rope.scale_linear")),
        )
        original = self.get("rope.scaling.original_context_length", self["context_length"])
        fixed, short, long = map(self.divisors, ROPE_DIVISORS)
        # Llama 3's scaling is one table of divisors, and so a longrope whose two tables are equal.
        if fixed or (short and long):
            tables = {"short_factor": fixed or short, "long_factor": fixed or long}
            scale = {"attention_factor": self.get("rope.scaling.attn_factor", 1.0), "factor": 1.0}
            return rope | {"rope_type": "longrope", "original_max_position_embeddings": original} | tables | scale
        if kind == "none" or not factor:
            return rope
        if kind == "linear":
            return rope | {"rope_type": kind, "factor": factor}
        if kind != "yarn":
            raise ValueError(f"it has a {kind} rope")
        names = {"beta_fast": "beta_fast", "beta_slow": "beta_slow", "truncate": "truncate"}
        names |= {"attn_factor": "attention_factor", "log_multiplier": "mscale_all_dim"}
        given = {
            name: value for key, name in names.items() if (value := self.get(f"rope.scaling.yarn_{key}")) is not None
        }
        if (scale := self.get("rope.scaling.attn_factor")) is not None:  # where Olmo 3's published files have it
            given.setdefault("attention_factor", scale)
        yarn = {"rope_type": kind, "factor": factor, "original_max_position_embeddings": original}
        return rope | yarn | given | ({"mscale": 1.0} if "mscale_all_dim" in given else {})

    def windows(self, period: int) -> Fields:
        """Unless the file says otherwise, the last layer of each `period` sees everything."""
        window, pattern = self.get("attention.sliding_window"), self.get("attention.sliding_window_pattern", period)
        slides = pattern if isinstance(pattern, list) else [(index + 1) % pattern for index in range(self.layers)]
        types = ["sliding_attention" if window and each else "full_attention" for each in slides]
        return {"layer_types": types} | ({"sliding_window": window} if window else {})

    def rope_by_type(self, window_theta: float) -> Fields:
        plain = {"rope_type": "default", "rope_theta": self.get("rope.freq_base_swa", window_theta)}
        return {"rope_parameters": {"full_attention": self.rope(), "sliding_attention": plain}}

    def experts(self, count: str = "num_local_experts") -> Fields:
        return {count: self["expert_count"], "num_experts_per_tok": self["expert_used_count"]}

    def biases(self) -> Fields:
        return {"attention_bias": "blk.0.attn_q.bias" in self.file.tensors}


def _llama(own: _Metadata) -> Fields:
    """Mistral and Mixtral too."""
    if own.get("expert_count"):
        return {"model_type": "mixtral", **own.experts()}
    return {"model_type": "llama", **own.biases(), "mlp_bias": "blk.0.ffn_up.bias" in own.file.tensors}


def _mistral3(own: _Metadata) -> Fields:
    if not (growth := own.get("attention.temperature_scale")):
        return _llama(own)
    return {"model_type": "ministral3", "rope_parameters": own.rope() | {"llama_4_scaling_beta": growth}}


def _granite(own: _Metadata) -> Fields:
    if not own.get("rope.scaling.finetuned", True):  # in this architecture, llama.cpp takes that key as the switch
        raise ValueError("it has no rope")
    kind = (
        {"model_type": "granitemoe", **own.experts()}
        if own.get("expert_count")
        else _llama(own) | {"model_type": "granite"}
    )
    return kind | {
        "attention_multiplier": own.get("attention.scale") or own.head_dim**-0.5,
        "embedding_multiplier": own.get("embedding_scale") or 1.0,
        "residual_multiplier": own.get("residual_scale") or 1.0,
        "logits_scaling": own["logit_scale"],
    }


def _smollm3(own: _Metadata) -> Fields:
    pattern = own.get("attention.rope_pattern")
    return {"model_type": "smollm3", "no_rope_layers": pattern and list(map(int, pattern)), **own.biases()}


def _phi3(own: _Metadata) -> Fields:
    return {
        "sliding_window": own.get("attention.sliding_window") or None,
        "original_max_position_embeddings": own.get("rope.scaling.original_context_length", own["context_length"]),
    }


def _olmo(own: _Metadata) -> Fields:
    if not own.get("attention.sliding_window"):
        return {}
    return {"model_type": "olmo3", **own.windows(4), **own.rope_by_type(own.get("rope.freq_base", 1e4))}


def _gemma(own: _Metadata) -> Fields:
    is_gemma2 = own.file.architecture == "gemma2"
    is_27b = own.layers == (46 if is_gemma2 else 62)  # no file states the scale, and llama.cpp too goes by the size
    fields = {
        "query_pre_attn_scalar": own.hidden // own.heads if is_27b else own.head_dim,
        "final_logit_softcapping": own.get("final_logit_softcapping", 30.0 if is_gemma2 else None),
    }
    if is_gemma2:
        return fields | own.windows(2) | {"attn_logit_softcapping": own.get("attn_logit_softcapping", 50.0)}
    return fields | own.windows(6) | own.rope_by_type(1e4) | {"model_type": "gemma3_text"}


def _gemma4(own: _Metadata) -> Fields:
    windows, widths = own.windows(6), own.by_layer("feed_forward_length")
    kv_heads = dict(zip(windows["layer_types"], own.by_layer("attention.head_count_kv"), strict=True))
    full = windows["layer_types"].index("full_attention")
    ropes = own.rope_by_type(1e4)["rope_parameters"]
    divisors = own.divisors(ROPE_DIVISORS[0]) or [1.0]  # huge ones stand for the dimensions that do not turn
    share = divisors.count(1.0) / len(divisors)
    ropes["full_attention"] = {
        "rope_type": "proportional",
        "rope_theta": own["rope.freq_base"],
        "partial_rotary_factor": share,
    }
    fields = windows | {
        "model_type": "gemma4_text",
        "rope_parameters": ropes,
        "head_dim": own["attention.key_length_swa"],
        "global_head_dim": own.head_dim,
        "num_key_value_heads": kv_heads.get("sliding_attention", kv_heads["full_attention"]),
        "num_global_key_value_heads": kv_heads["full_attention"],
        "attention_k_eq_v": f"blk.{full}.attn_v.weight" not in own.file.tensors,
        "num_kv_shared_layers": own.get("attention.shared_kv_layers", 0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": own.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": len(own.file.require("tokenizer.ggml.tokens")),
        "final_logit_softcapping": own.get("final_logit_softcapping"),
    }
    if count := own.get("expert_count"):
        fields |= {"enable_moe_block": True, "num_experts": count, "top_k_experts": own["expert_used_count"]}
    return fields


def _glm4_moe(own: _Metadata) -> Fields:
    return (
        own.experts("n_routed_experts")
        | own.biases()
        | {
            "model_type": "glm4_moe",
            "rope_parameters": {"partial_rotary_factor": 1.0} | own.rope(),
            "use_qk_norm": "blk.0.attn_q_norm.weight" in own.file.tensors,
            "n_shared_experts": own["expert_shared_count"],
            "first_k_dense_replace": own.get("leading_dense_block_count", 0),
            "n_group": own.get("expert_group_count") or 1,
            "topk_group": own.get("expert_group_used_count") or 1,
            "routed_scaling_factor": own.get("expert_weights_scale") or 1.0,
            "norm_topk_prob": own.get("expert_weights_norm", False),
        }
    )


def _gpt_oss(own: _Metadata) -> Fields:
    rope = own.rope()
    rope = {"truncate": False} | rope if rope["rope_type"] == "yarn" else rope  # which older files leave out
    return {"model_type": "gpt_oss", "rope_parameters": rope, **own.experts(), **own.windows(2), **own.biases()}


def _qwen_hybrid(own: _Metadata) -> Fields:
    period = own.get("full_attention_interval", 4)
    recurrent = own.get("attention.recurrent_layers") or [(index + 1) % period for index in range(own.layers)]
    kinds = {"qwen35": "qwen3_5_text", "qwen35moe": "qwen3_5_moe_text", "qwen3next": "qwen3_next"}
    fields = {
        "model_type": kinds[own.file.architecture],
        "rope_parameters": {"partial_rotary_factor": 1.0} | own.rope(),
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent[: own.layers]],
        "linear_conv_kernel_dim": own["ssm.conv_kernel"],
        "linear_num_key_heads": own["ssm.group_count"],
        "linear_num_value_heads": own["ssm.time_step_rank"],
        "linear_key_head_dim": own["ssm.state_size"],
        "linear_value_head_dim": own["ssm.inner_size"] // own["ssm.time_step_rank"],
    }
    if own.file.architecture == "qwen35":
        return fields
    shared = {"shared_expert_intermediate_size": own["expert_shared_feed_forward_length"]}
    return fields | own.experts("num_experts") | shared


def _lfm2(own: _Metadata) -> Fields:
    if own.get("attention.sliding_window"):
        raise ValueError("it has a sliding window")
    kv_heads = own.by_layer("attention.head_count_kv")
    return {
        "layer_types": ["full_attention" if each else "conv" for each in kv_heads],
        "num_key_value_heads": max(kv_heads),
        "norm_eps": own["attention.layer_norm_rms_epsilon"],
        "conv_L_cache": own["shortconv.l_cache"],
        "block_auto_adjust_ff_dim": False,
    }


# By a file's architecture: what sets its config apart. The `model_type` is the architecture, unless it is given.
ARCHITECTURES: dict[str, Callable[[_Metadata], Fields]] = {
    "gemma2": _gemma,
    "gemma3": _gemma,
    "gemma4": _gemma4,
    "glm4moe": _glm4_moe,
    "gpt-oss": _gpt_oss,
    "granite": _granite,
    "granitemoe": _granite,
    "lfm2": _lfm2,
    "llama": _llama,
    "mistral3": _mistral3,
    "olmo2": _olmo,
    "olmoe": lambda own: {**own.experts("num_experts"), "clip_qkv": own.get("attention.clamp_kqv")},
    "phi3": _phi3,
    "qwen2": lambda own: {},
    "qwen3": _Metadata.biases,
    "qwen35": _qwen_hybrid,
    "qwen35moe": _qwen_hybrid,
    "qwen3moe": lambda own: {"model_type": "qwen3_moe", "norm_topk_prob": True, **own.experts("num_experts")},
    "qwen3next": _qwen_hybrid,
    "smollm3": _smollm3,
}


def read_config(file: GgufFile) -> PreTrainedConfig:
    """Raises ValueError for a model that would be read wrongly."""
    if file.architecture not in ARCHITECTURES:
        return _read_by_transformers(file)
    own = _Metadata(file)
    fields = {
        "model_type": file.architecture,
        "vocab_size": len(file.require("tokenizer.ggml.tokens")),
        "hidden_size": own.hidden,
        "intermediate_size": own.uniform("feed_forward_length"),
        "num_hidden_layers": own.layers,
        "num_attention_heads": own.heads,
        "num_key_value_heads": own.uniform("attention.head_count_kv", own.heads),
        "head_dim": own.head_dim,
        "max_position_embeddings": own["context_length"],
        "rms_norm_eps": own["attention.layer_norm_rms_epsilon"],
        "rope_parameters": own.rope(),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "pad_token_id": None,
    }
    if width := own.get("expert_feed_forward_length"):
        fields["moe_intermediate_size"] = width
    fields |= ARCHITECTURES[file.architecture](own)
    if "partial_rotary_factor" in fields["rope_parameters"] and file.architecture not in _PARTIAL_ROPE:
        raise ValueError("it has a partial rope")
    if not own.get("attention.causal", True):
        raise ValueError("its attention is not causal")
    if unknown := sorted(key for key in own.unread - _IDLE_KEYS if key.startswith(("attention.", "rope.scaling."))):
        raise ValueError(f"its {file.architecture}.{unknown[0]} is not read")
    return AutoConfig.for_model(**fields)


def _read_by_transformers(file: GgufFile) -> PreTrainedConfig:
    """What it would leave out without a word is refused."""
    name, metadata = file.architecture, file.metadata
    if metadata.get(f"{name}.rope.scaling.factor", 1) not in (0, 1) or file.tensors.keys() & ROPE_DIVISORS:
        raise ValueError(f"rope scaling is not read for the architecture {name!r}")
    if metadata.get("split.count", 0) > 1:
        raise ValueError(f"a split file is not read for the architecture {name!r}")
    return AutoConfig.from_pretrained(file.path.parent, gguf_file=str(file.path))
