"""Gemma 2 and 3: norms on both sides of each half. Gemma 2 caps its scores, and Gemma 3 has a QK norm."""

from collections.abc import Callable
from typing import Any

from tokenport_server.decoder.description import Attention, Decoder, Half, Operation
from tokenport_server.decoder.families.builder import Halves, Layer, Model


def describe(model: Model) -> Decoder:
    return decoder(model, _layer)


def decoder(model: Model, layer: Callable[[Layer], Halves], **fields: Any) -> Decoder:
    softcap = model.config.final_logit_softcapping or 0.0
    return model.decoder(layer, embedding_scale=model.hidden**0.5, logit_softcap=softcap, **fields)


def halves(layer: Layer, attention: Attention, feed_forward: Operation) -> Halves:
    return (
        Half(layer.norm("input_layernorm"), attention, layer.norm("post_attention_layernorm")),
        Half(layer.norm("pre_feedforward_layernorm"), feed_forward, layer.norm("post_feedforward_layernorm")),
    )


def _layer(layer: Layer) -> Halves:
    config, is_gemma2 = layer.config, layer.config.model_type == "gemma2"
    attention = layer.attention(
        bias=config.attention_bias,
        qk_norm=None if is_gemma2 else "head",
        scale=config.query_pre_attn_scalar**-0.5,
        window=layer.window,
        both_ways=not is_gemma2,
        softcap=(config.attn_logit_softcapping or 0.0) if is_gemma2 else 0.0,
    )
    return halves(layer, attention, layer.mlp())
