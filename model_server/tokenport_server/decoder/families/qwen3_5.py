"""Qwen3.5, dense or a mixture: Qwen3-Next's layers, with a delta net's projections saved apart."""

from tokenport_server.decoder.description import Decoder, DeltaNet, Experts
from tokenport_server.decoder.families import qwen3_next
from tokenport_server.decoder.families.builder import Halves, Layer, Model


def describe(model: Model) -> Decoder:
    return model.decoder(_layer)


def _layer(layer: Layer) -> Halves:
    mixer = _delta_net(layer) if layer.type == "linear_attention" else qwen3_next.attention(layer)
    return layer.pre_norm(mixer, _experts(layer) if layer.config.model_type == "qwen3_5_moe_text" else layer.mlp())


def _delta_net(layer: Layer) -> DeltaNet:
    config = layer.config
    keys, heads = config.linear_num_key_heads * config.linear_key_head_dim, config.linear_num_value_heads
    values = heads * config.linear_value_head_dim
    qkv, z, b, a = (f"linear_attn.in_proj_{name}" for name in ("qkv", "z", "b", "a"))
    qkvz = layer.into((qkv, keys, "heads"), (qkv, keys, "heads"), (qkv, values, "heads"), (z, values, "heads"))
    return qwen3_next.delta_net(layer, qkvz, layer.into((b, heads, "heads"), (a, heads, "heads")))


def _experts(layer: Layer) -> Experts:
    routed = layer.experts(layer.router(layer.config.num_experts), layer.config.moe_intermediate_size)
    return qwen3_next.with_shared_expert(layer, routed)
