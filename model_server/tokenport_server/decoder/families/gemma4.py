"""Gemma 4: head sizes by layer, borrowed keys and values, an input for each layer, and optional experts."""

from msgspec.structs import replace

from tokenport_server.decoder.description import (
    Attention,
    Decoder,
    Experts,
    Half,
    LayerInputGate,
    LayerInputs,
    Parallel,
)
from tokenport_server.decoder.families import gemma
from tokenport_server.decoder.families.builder import Halves, Layer, Model, Unsupported


def describe(model: Model) -> Decoder:
    if model.config.use_bidirectional_attention == "all":  # with "vision", text is still causal
        raise Unsupported("its use_bidirectional_attention is 'all'")
    return gemma.decoder(model, _layer, layer_inputs=_layer_inputs(model))


def _layer_inputs(model: Model) -> LayerInputs | None:
    config = model.config
    if not (size := config.hidden_size_per_layer_input):
        return None
    table = model.linear(
        "embed_tokens_per_layer", config.vocab_size_per_layer_input, size * config.num_hidden_layers, "table"
    )
    projection = model.linear("per_layer_model_projection", table.inputs, model.hidden)
    norm = model.norm("per_layer_projection_norm", size)
    return LayerInputs(table, size**0.5, projection, model.hidden**-0.5, norm, 0.5**0.5)


def _layer(layer: Layer) -> Halves:
    config, attention = layer.config, _attention(layer)
    mlp = layer.mlp(width=config.intermediate_size * (2 if config.use_double_wide_mlp and attention.borrows else 1))
    first, second = gemma.halves(layer, attention, mlp)
    if config.enable_moe_block:
        dense = replace(second, post_norm=layer.norm("post_feedforward_layernorm_1"))
        sparse = Half(
            layer.norm("pre_feedforward_layernorm_2"), _experts(layer), layer.norm("post_feedforward_layernorm_2")
        )
        second = Half(None, Parallel((dense, sparse)), second.post_norm)
    halves = [first, second]
    if size := config.hidden_size_per_layer_input:
        gate = layer.linear("per_layer_input_gate", size, layer.hidden)
        out = layer.linear("per_layer_projection", layer.hidden, size)
        operation = LayerInputGate(gate, out, layer.activation, layer.index)
        halves.append(Half(None, operation, layer.norm("post_per_layer_input_norm")))
    return *halves[:-1], replace(halves[-1], stream_scale=layer.vector("layer_scalar", 1))


def _attention(layer: Layer) -> Attention:
    config = layer.config
    own, lenders = config.per_layer_config[layer.index], config.num_hidden_layers - config.num_kv_shared_layers
    config.read |= {"head_dim", "num_key_value_heads"}  # through `own`
    fields = {"head_dim": own.head_dim, "kv_heads": own.num_key_value_heads, "scale": 1.0, "window": layer.window}
    fields |= {"bias": config.attention_bias, "qk_norm": "head"}
    fields["both_ways"] = config.use_bidirectional_attention == "vision" and bool(layer.window)
    if layer.index >= lenders:
        lender = max(index for index in range(lenders) if config.layer_types[index] == layer.type)
        return layer.attention(names=("q_proj",), cache=lender, borrows=True, **fields)
    attention = layer.attention(value_norm=layer.norm(None, own.head_dim), **fields)
    if config.attention_k_eq_v and not attention.window:
        queries, keys, _ = attention.qkv.parts
        return replace(attention, qkv=replace(attention.qkv, parts=(queries, keys, keys)))
    return attention


def _experts(layer: Layer) -> Experts:
    config = layer.config
    router = layer.router(
        config.num_experts,
        "router.proj",
        top_k=config.top_k_experts,
        norm=replace(layer.norm(None), weight=layer.vector("router.scale", layer.hidden, scale=layer.hidden**-0.5)),
        expert_scales=layer.vector("router.per_expert_scale", config.num_experts),
    )
    return layer.experts(router, config.moe_intermediate_size, "experts")
