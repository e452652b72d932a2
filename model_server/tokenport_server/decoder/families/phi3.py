"""Phi-3 and Phi-4: projections are saved joined, and the rope may cover part of a head."""

from tokenport_server.decoder.description import Decoder
from tokenport_server.decoder.families.builder import Halves, Layer, Model


def describe(model: Model) -> Decoder:
    return model.decoder(_layer)


def _layer(layer: Layer) -> Halves:
    window = layer.config.sliding_window or 0
    attention = layer.attention(names=3 * ("qkv_proj",), rope=layer.rope(partial=True), window=window)
    return layer.pre_norm(attention, layer.mlp(names=("gate_up_proj", "gate_up_proj", "down_proj")))
