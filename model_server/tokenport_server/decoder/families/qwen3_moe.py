"""Qwen3's mixtures, in which some layers may be dense."""

from tokenport_server.decoder.description import Decoder, Experts, Mlp
from tokenport_server.decoder.families.builder import Halves, Layer, Model


def describe(model: Model) -> Decoder:
    return model.decoder(_layer)


def _layer(layer: Layer) -> Halves:
    config = layer.config
    attention = layer.attention(bias=config.attention_bias, qk_norm="head", window=config.sliding_window or 0)
    return layer.pre_norm(attention, feed_forward(layer))


def feed_forward(layer: Layer) -> Experts | Mlp:
    config = layer.config
    if (
        layer.index in config.mlp_only_layers
        or not config.num_experts
        or (layer.index + 1) % config.decoder_sparse_step
    ):
        return layer.mlp()
    return layer.experts(
        layer.router(config.num_experts, normalize=config.norm_topk_prob), config.moe_intermediate_size
    )
