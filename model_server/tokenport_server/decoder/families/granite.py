"""Granite and its mixtures: Llama with four multipliers."""

from tokenport_server.decoder.description import Decoder
from tokenport_server.decoder.families.builder import Halves, Layer, Model


def describe(model: Model) -> Decoder:
    config = model.config
    return model.decoder(_layer, embedding_scale=config.embedding_multiplier, logit_scale=1 / config.logits_scaling)


def _layer(layer: Layer) -> Halves:
    config = layer.config
    attention = layer.attention(bias=config.attention_bias, scale=config.attention_multiplier)
    if config.model_type == "granite":
        return layer.pre_norm(attention, layer.mlp(bias=config.mlp_bias), config.residual_multiplier)
    router = layer.router(config.num_local_experts, "block_sparse_moe.router")
    experts = layer.experts(router, module="block_sparse_moe.experts")
    return layer.pre_norm(attention, experts, config.residual_multiplier)
