"""GLM-4.5 and later: a sigmoid router with groups, a shared expert, and a partial rope."""

from tokenport_server.decoder.description import Decoder, Experts
from tokenport_server.decoder.families.builder import Halves, Layer, Model


def describe(model: Model) -> Decoder:
    return model.decoder(_layer)


def _layer(layer: Layer) -> Halves:
    config = layer.config
    attention = layer.attention(
        bias=config.attention_bias,
        out_bias=False,
        qk_norm="head" if config.use_qk_norm else None,
        rope=layer.rope(partial=True),
    )
    return layer.pre_norm(attention, layer.mlp() if layer.index < config.first_k_dense_replace else _experts(layer))


def _experts(layer: Layer) -> Experts:
    config = layer.config
    router = layer.router(
        config.n_routed_experts,
        scoring="sigmoid",
        choice_bias=layer.vector("mlp.gate.e_score_correction_bias", config.n_routed_experts),
        groups=config.n_group,
        top_groups=config.topk_group,
        normalize=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
    )
    shared = layer.mlp("mlp.shared_experts", config.moe_intermediate_size * config.n_shared_experts)
    return layer.experts(router, config.moe_intermediate_size, shared=shared)
