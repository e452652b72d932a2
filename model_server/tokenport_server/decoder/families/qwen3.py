"""Qwen3: each head's query and key are normed."""

from tokenport_server.decoder.description import Decoder
from tokenport_server.decoder.families.builder import Halves, Layer, Model


def describe(model: Model) -> Decoder:
    return model.decoder(_layer)


def _layer(layer: Layer) -> Halves:
    attention = layer.attention(bias=layer.config.attention_bias, qk_norm="head", window=layer.window)
    return layer.pre_norm(attention, layer.mlp())
