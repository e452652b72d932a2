"""OLMo 2 and 3: norms come after the halves, and the QK norm spans all heads."""

from tokenport_server.decoder.description import Decoder, Half
from tokenport_server.decoder.families.builder import Halves, Layer, Model


def describe(model: Model) -> Decoder:
    return model.decoder(_layer)


def _layer(layer: Layer) -> Halves:
    window = layer.window if layer.config.model_type == "olmo3" else 0
    attention = layer.attention(bias=layer.config.attention_bias, qk_norm="all", window=window)
    return (
        Half(None, attention, layer.norm("post_attention_layernorm")),
        Half(None, layer.mlp(), layer.norm("post_feedforward_layernorm")),
    )
