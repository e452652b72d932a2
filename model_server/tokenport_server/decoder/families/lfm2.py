"""LFM2: short convolutions between layers of attention."""

from tokenport_server.decoder.description import Activation, Attention, Axis, Decoder, Half, ShortConv
from tokenport_server.decoder.families.builder import Halves, Layer, Model


def describe(model: Model) -> Decoder:
    return model.decoder(_layer, final_norm="embedding_norm")


def _layer(layer: Layer) -> Halves:
    mixer = _short_conv(layer) if layer.type == "conv" else _attention(layer)
    mlp = layer.mlp("feed_forward", _mlp_width(layer), names=("w1", "w3", "w2"), activation=Activation())
    return Half(layer.norm("operator_norm"), mixer), Half(layer.norm("ffn_norm"), mlp)


def _short_conv(layer: Layer) -> ShortConv:
    channels, bias = layer.hidden, layer.config.conv_bias
    third: tuple[str, int, Axis] = "conv.in_proj", channels, "units"
    return ShortConv(
        layer.into(third, third, third, bias=bias),
        layer.convolution("conv.conv", layer.config.conv_L_cache, "units", channels, bias=bias),
        layer.back("conv.out_proj", channels, "units", bias),
    )


def _attention(layer: Layer) -> Attention:
    query_norm, key_norm = (layer.norm(f"self_attn.{name}_layernorm", layer.head_dim) for name in "qk")
    return layer.attention(out_name="out_proj", query_norm=query_norm, key_norm=key_norm)


def _mlp_width(layer: Layer) -> int:
    config = layer.config
    if not config.block_auto_adjust_ff_dim:
        return config.intermediate_size
    width = 2 * config.intermediate_size // 3
    if config.block_ffn_dim_multiplier is None:
        return width
    width = int(config.block_ffn_dim_multiplier * width)
    return width + -width % config.block_multiple_of
