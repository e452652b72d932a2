"""SmolLM3: some layers have no rope."""

from tokenport_server.decoder.description import Decoder
from tokenport_server.decoder.families.builder import Halves, Layer, Model


def describe(model: Model) -> Decoder:
    return model.decoder(_layer)


def _layer(layer: Layer) -> Halves:
    config = layer.config
    rope = layer.rope() if config.no_rope_layers[layer.index] else None  # despite the name, 1 means a rope
    attention = layer.attention(bias=config.attention_bias, rope=rope, window=layer.window)
    return layer.pre_norm(attention, layer.mlp(bias=config.mlp_bias))
