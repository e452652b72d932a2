"""Mistral, whose layers all have one window, and Ministral, whose layers each have a type."""

from tokenport_server.decoder.description import Decoder
from tokenport_server.decoder.families.builder import Halves, Layer, Model


def describe(model: Model) -> Decoder:
    return model.decoder(_layer)


def _layer(layer: Layer) -> Halves:
    window = layer.window if layer.config.model_type == "ministral" else layer.config.sliding_window or 0
    return layer.pre_norm(layer.attention(window=window), layer.mlp())
