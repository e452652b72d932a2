"""Ministral 3: queries grow with the position."""

from tokenport_server.decoder.description import Decoder
from tokenport_server.decoder.families.builder import Halves, Layer, Model


def describe(model: Model) -> Decoder:
    return model.decoder(_layer)


def _layer(layer: Layer) -> Halves:
    rope = layer.config.rope_parameters
    attention = layer.attention(
        window=layer.config.sliding_window or 0,
        query_growth=rope["llama_4_scaling_beta"],
        growth_period=rope["original_max_position_embeddings"],
    )
    return layer.pre_norm(attention, layer.mlp())
