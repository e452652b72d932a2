"""Qwen3-VL: Qwen3 with three rope positions, whose first layers each add more of the tower's features to an image."""

from tokenport_server.decoder.description import Decoder
from tokenport_server.decoder.families.builder import Halves, Layer, Model


def describe(model: Model) -> Decoder:
    return model.decoder(_layer, adds_image_features=True)


def _layer(layer: Layer) -> Halves:
    attention = layer.attention(bias=layer.config.attention_bias, qk_norm="head")
    return layer.pre_norm(attention, layer.mlp())
