"""Which transformers models the fused decoder can run, and the taking of their weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from tokenport_server.kernels.quantized import Quantized
from tokenport_server.models.fused.weights import DecoderShape, DecoderWeights, LayerWeights, Linear
from tokenport_server.models.quantized.embedding import QuantizedEmbedding
from tokenport_server.models.quantized.linear import QuantizedLinear, join


def _no_windows(config: PreTrainedConfig) -> list[int]:
    return [0] * config.num_hidden_layers


def _one_window(config: PreTrainedConfig) -> list[int]:
    return [config.sliding_window or 0] * config.num_hidden_layers


def _windows_by_layer(config: PreTrainedConfig) -> list[int]:
    return [config.sliding_window if kind == "sliding_attention" else 0 for kind in config.layer_types]


# Families with Llama's modules under Llama's names, by `model_type`. They differ in how they read their windows.
_FAMILIES: dict[str, Callable[[PreTrainedConfig], list[int]]] = {
    "llama": _no_windows,
    "mistral": _one_window,
    "ministral": _windows_by_layer,
    "qwen2": _windows_by_layer,
    "qwen3": _windows_by_layer,
}

# The other scalings change their frequencies with the length of the sequence.
STATIC_ROPES = frozenset({"default", "linear", "llama3", "yarn"})


def can_fuse(config: PreTrainedConfig) -> bool:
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
        yield _read_layer(layers.pop(0))


def _read_layer(layer: Any) -> LayerWeights:
    attention, mlp = layer.self_attn, layer.mlp
    norms_heads = hasattr(attention, "q_norm")
    return LayerWeights(
        attention_norm=layer.input_layernorm.weight.detach(),
        qkv=_join(attention.q_proj, attention.k_proj, attention.v_proj),
        query_norm=attention.q_norm.weight.detach() if norms_heads else None,
        key_norm=attention.k_norm.weight.detach() if norms_heads else None,
        out=_join(attention.o_proj),
        mlp_norm=layer.post_attention_layernorm.weight.detach(),
        gate_up=_join(mlp.gate_proj, mlp.up_proj),
        down=_join(mlp.down_proj),
    )


def _weight(layer: Any) -> torch.Tensor | Quantized:
    return layer.quantized() if isinstance(layer, QuantizedLinear) else layer.weight.detach()


def _join(*parts: Any) -> Linear:
    weights: list[Any] = [_weight(part) for part in parts]
    if len({type(weight) for weight in weights}) > 1:
        raise ValueError("of layers that read the same inputs, only some are quantized")
    weight = join(weights) if isinstance(weights[0], Quantized) else torch.cat(weights)
    bias = None if parts[0].bias is None else torch.cat([part.bias.detach() for part in parts])
    return Linear(weight, bias)
