"""Llama."""

from tokenport_server.decoder.description import Decoder
from tokenport_server.decoder.families.builder import Halves, Layer, Model


def describe(model: Model) -> Decoder:
    return model.decoder(_layer)


def _layer(layer: Layer) -> Halves:
    config = layer.config
    return layer.pre_norm(layer.attention(bias=config.attention_bias), layer.mlp(bias=config.mlp_bias))
