"""Which transformers models the fused decoder can run, and the taking of their weights."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from tokenport_server.decoder.weights import DecoderShape, DecoderWeights, LayerWeights, Linear
from tokenport_server.fallback.quantized.embedding import QuantizedEmbedding
from tokenport_server.fallback.quantized.linear import QuantizedLinear
from tokenport_server.kernels.quantized import Quantized, join

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def _no_windows(config: "PreTrainedConfig") -> list[int]:
    return [0] * config.num_hidden_layers


def _one_window(config: "PreTrainedConfig") -> list[int]:
    return [config.sliding_window or 0] * config.num_hidden_layers


def _windows_by_layer(config: "PreTrainedConfig") -> list[int]:
    return [config.sliding_window if kind == "sliding_attention" else 0 for kind in config.layer_types]


# Families with Llama's modules under Llama's names, by `model_type`. They differ in how they read their windows.
_FAMILIES: dict[str, Callable[["PreTrainedConfig"], list[int]]] = {
    "llama": _no_windows,
    "mistral": _one_window,
    "ministral": _windows_by_layer,
    "qwen2": _windows_by_layer,
    "qwen3": _windows_by_layer,
}

# The other scalings change their frequencies with the length of the sequence.
STATIC_ROPES = frozenset({"default", "linear", "llama3", "yarn"})


def can_fuse(config: "PreTrainedConfig") -> bool:
    return (
        config.model_type in _FAMILIES
        and config.hidden_act == "silu"
        and config.rope_parameters["rope_type"] in STATIC_ROPES
        and config.rope_parameters.get("partial_rotary_factor", 1.0) == 1.0
        and getattr(config, "quantization_config", None) is None
    )


def take_weights(model: Any) -> DecoderWeights:
    """The weights of a model that `can_fuse`. Reading their layers empties the model.

    On a CPU some are views of the checkpoint's file, which stays mapped while any view lives.
    """
    if hasattr(model, "peft_config"):
        raise ValueError("its adapter is not merged")
    config, body = model.config, model.model
    table = body.embed_tokens.table if isinstance(body.embed_tokens, QuantizedEmbedding) else body.embed_tokens
    embedding = _weight(table)
    tied = getattr(model.lm_head, "weight", model.lm_head) is getattr(table, "weight", table)
    return DecoderWeights(
        shape=DecoderShape(
            hidden=config.hidden_size,
            intermediate=config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=body.layers[0].self_attn.head_dim,
            vocab=embedding.shape[0],
            norm_epsilon=config.rms_norm_eps,
            windows=tuple(_FAMILIES[config.model_type](config)[: len(body.layers)]),
        ),
        embedding=embedding,
        layers=_take_layers(body.layers),
        final_norm=body.norm.weight.detach(),
        head=embedding if tied else _weight(model.lm_head),
        rope_frequencies=body.rotary_emb.inv_freq.float(),
        rope_scale=float(body.rotary_emb.attention_scaling),
    )


@contextmanager
def first_layer_only(model: Any) -> Iterator[None]:
    """Within this, a model that `can_fuse` has one layer, which `take_weights` leaves in place."""
    layers = model.model.layers
    model.model.layers = layers[:1]
    try:
        yield
    finally:
        model.model.layers = layers


def _take_layers(layers: nn.ModuleList) -> Iterator[LayerWeights]:
    while layers:
        yield join_layer(_named_weights(layers.pop(0)))


def _named_weights(layer: nn.Module) -> dict[str, Any]:
    weights = {}
    for name, module in layer.named_modules():
        if isinstance(module, QuantizedLinear) or hasattr(module, "weight"):
            weights[f"{name}.weight"] = _weight(module)
        if (bias := getattr(module, "bias", None)) is not None:
            weights[f"{name}.bias"] = bias.detach()
    return weights


def _weight(layer: Any) -> torch.Tensor | Quantized:
    return layer.quantized() if isinstance(layer, QuantizedLinear) else layer.weight.detach()


def join_layer(weights: Mapping[str, Any]) -> LayerWeights:
    """From one layer's tensors or `Quantized` weights, under the names that Llama's checkpoints give them."""

    def linear(*names: str) -> Linear:
        parts = [weights[f"{name}.weight"] for name in names]
        if len({type(part) for part in parts}) > 1:
            raise ValueError("of layers that read the same inputs, only some are quantized")
        bias = torch.cat([weights[f"{name}.bias"] for name in names]) if f"{names[0]}.bias" in weights else None
        return Linear(join(parts) if isinstance(parts[0], Quantized) else torch.cat(parts), bias)

    return LayerWeights(
        attention_norm=weights["input_layernorm.weight"],
        qkv=linear("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        query_norm=weights.get("self_attn.q_norm.weight"),
        key_norm=weights.get("self_attn.k_norm.weight"),
        out=linear("self_attn.o_proj"),
        mlp_norm=weights["post_attention_layernorm.weight"],
        gate_up=linear("mlp.gate_proj", "mlp.up_proj"),
        down=linear("mlp.down_proj"),
    )
