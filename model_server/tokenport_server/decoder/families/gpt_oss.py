"""gpt-oss: attention sinks, and experts with biases and a clamped activation."""

from tokenport_server.decoder.description import Activation, Decoder
from tokenport_server.decoder.families.builder import Halves, Layer, Model


def describe(model: Model) -> Decoder:
    return model.decoder(_layer)


def _layer(layer: Layer) -> Halves:
    config = layer.config
    sinks = layer.vector("self_attn.sinks", config.num_attention_heads, "heads")
    attention = layer.attention(bias=config.attention_bias, window=layer.window, sinks=sinks)
    # transformers 5.17, which `make gpu` may meet, has these two as constants.
    slope, limit = (config.swiglu_alpha, config.swiglu_limit) if hasattr(config, "swiglu_alpha") else (1.702, 7.0)
    activation = Activation(slope=slope, up_offset=1.0, limit=limit)
    router = layer.router(config.num_local_experts, "mlp.router", bias=True)
    return layer.pre_norm(attention, layer.experts(router, bias=True, activation=activation))
