"""Qwen3-Next: delta nets between layers of gated attention, and a shared expert with a gate."""

from msgspec.structs import replace

from tokenport_server.decoder.description import Activation, Attention, Decoder, DeltaNet, Experts, Linear, Norm
from tokenport_server.decoder.families import qwen3_moe
from tokenport_server.decoder.families.builder import Halves, Layer, Model, Unsupported


def describe(model: Model) -> Decoder:
    return model.decoder(_layer)


def attention(layer: Layer) -> Attention:
    """Each head's gate is saved after its query."""
    config, dim = layer.config, layer.head_dim
    plain = layer.attention(bias=config.attention_bias, qk_norm="head", rope=layer.rope(partial=True))
    both = layer.interleaved("self_attn.q_proj", plain.heads, dim, dim, bias=config.attention_bias)
    qkv = replace(plain.qkv, parts=both.parts[:1] + plain.qkv.parts[1:])
    return replace(plain, qkv=qkv, gate=replace(both, parts=both.parts[1:]))


def delta_net(layer: Layer, qkvz: Linear, ba: Linear) -> DeltaNet:
    config = layer.config
    if layer.activation != Activation():
        raise Unsupported(f"its hidden_act is {config.hidden_act!r}")
    heads, dim = config.linear_num_value_heads, config.linear_value_head_dim
    channels = (part.rows.size for part in qkvz.parts[:3])
    return DeltaNet(
        qkvz,
        replace(ba, role="router"),
        layer.convolution("linear_attn.conv1d", config.linear_conv_kernel_dim, "heads", *channels),
        layer.vector("linear_attn.A_log", heads, "heads"),
        layer.vector("linear_attn.dt_bias", heads, "heads"),
        Norm(layer.vector("linear_attn.norm.weight", dim), config.rms_norm_eps, dim),  # the one norm with no offset
        layer.back("linear_attn.out_proj", heads * dim, "heads"),
        config.linear_num_key_heads,
        heads,
        config.linear_key_head_dim,
        dim,
    )


def with_shared_expert(layer: Layer, experts: Experts) -> Experts:
    shared = layer.mlp("mlp.shared_expert", layer.config.shared_expert_intermediate_size)
    gate = layer.linear("mlp.shared_expert_gate", 1, layer.hidden, "router")
    return replace(experts, shared=shared, shared_gate=gate)


def _layer(layer: Layer) -> Halves:
    feed_forward = qwen3_moe.feed_forward(layer)
    if isinstance(feed_forward, Experts):
        feed_forward = with_shared_expert(layer, feed_forward)
    return layer.pre_norm(_delta_net(layer) if layer.type == "linear_attention" else attention(layer), feed_forward)


def _delta_net(layer: Layer) -> DeltaNet:
    config = layer.config
    heads, group = config.linear_num_key_heads, config.linear_num_value_heads // config.linear_num_key_heads
    keys, values = config.linear_key_head_dim, group * config.linear_value_head_dim
    qkvz = layer.interleaved("linear_attn.in_proj_qkvz", heads, keys, keys, values, values)
    return delta_net(layer, qkvz, layer.interleaved("linear_attn.in_proj_ba", heads, group, group))
