"""OLMoE: a mixture whose QK norm spans all heads."""

from tokenport_server.decoder.description import Decoder
from tokenport_server.decoder.families.builder import Halves, Layer, Model


def describe(model: Model) -> Decoder:
    return model.decoder(_layer)


def _layer(layer: Layer) -> Halves:
    config = layer.config
    attention = layer.attention(bias=config.attention_bias, qk_norm="all", clip=config.clip_qkv or 0.0)
    return layer.pre_norm(attention, layer.experts(layer.router(config.num_experts, normalize=config.norm_topk_prob)))
