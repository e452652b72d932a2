"""Mixtral."""

from tokenport_server.decoder.description import Decoder
from tokenport_server.decoder.families.builder import Halves, Layer, Model


def describe(model: Model) -> Decoder:
    return model.decoder(_layer)


def _layer(layer: Layer) -> Halves:
    attention = layer.attention(window=layer.config.sliding_window or 0)
    return layer.pre_norm(attention, layer.experts(layer.router(layer.config.num_local_experts)))
