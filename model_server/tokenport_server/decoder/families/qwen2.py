"""Qwen2 and Qwen2.5: queries, keys and values have biases."""

from tokenport_server.decoder.description import Decoder
from tokenport_server.decoder.families.builder import Halves, Layer, Model


def describe(model: Model) -> Decoder:
    return model.decoder(_layer)


def _layer(layer: Layer) -> Halves:
    return layer.pre_norm(layer.attention(bias=True, out_bias=False, window=layer.window), layer.mlp())
