"""Each operation of a description, as calls to a device's kernels.

An operation takes the residual stream with its last update still to be added, and its half's norm. It returns its own
output and the stream's sum, so that the sum, the norm and the first product can be one kernel.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import astuple
from torch import Tensor

from tokenport_server.decoder.description import (
    Attention,
    DeltaNet,
    Experts,
    Half,
    LayerInputGate,
    Mlp,
    Parallel,
    Rope,
    ShortConv,
)
from tokenport_server.decoder.device_cache import DeviceCache
from tokenport_server.decoder.device_weights import Product, Weights
from tokenport_server.kernels.device_batch import DeviceBatch
from tokenport_server.kernels.operands import Activation, DeltaRule, Heads, Norm, Router, Stream
from tokenport_server.kernels.select import Kernels

Reduce = Callable[[Tensor], None]  # sums a tensor over all ranks, in place


@dataclass(slots=True)
class Step:
    """What the layers of one step share."""

    kernels: Kernels
    reduce: Reduce | None
    batch: DeviceBatch
    cache: DeviceCache
    rotations: Mapping[Rope, Tensor]
    by_adapter: Any  # the rows, as `Kernels.group` gives them; None if no row has an adapter
    layer_inputs: Tensor | None = None  # [rows, layers, width]
    last_seen: Tensor | None = None  # as in `ImageRows`

    def adapts(self, *products: Product) -> bool:
        return self.by_adapter is not None and any(product.terms for product in products)

    def multiply(self, x: Tensor, product: Product, dtype: torch.dtype | None = None) -> Tensor:
        out = self.kernels.linear(x, *product.matrix, dtype)
        if product.terms and self.adapts(product):
            self.kernels.add_terms(out, x, product.terms, self.by_adapter)
        return out

    def norm_multiply(self, stream: Stream, norm: Norm | None, product: Product) -> tuple[Tensor, Tensor]:
        if not self.adapts(product):  # an adapter needs the norm itself, which the joined kernels never write
            return self.kernels.add_norm_linear(stream, norm, product.matrix)
        normed, summed = self.kernels.add_norm(stream, norm)
        return self.multiply(normed, product), summed


class DeviceHalf:
    def __init__(self, half: Half, weights: Weights) -> None:
        self._half = half
        self._norm, self._post_norm = weights.norm(half.norm), weights.norm(half.post_norm)
        self._stream_scale = weights.vector(half.stream_scale)
        self._operation = _OPERATIONS[type(half.operation)](half.operation, weights)

    def __call__(self, stream: Stream, step: Step) -> Stream:
        delta, summed = self._operation(stream, self._norm, step)
        if self._half.partial and step.reduce:
            step.reduce(delta)
        return Stream(delta, summed, self._half.residual_scale, self._post_norm, self._stream_scale)


class _Attention:
    def __init__(self, attention: Attention, weights: Weights) -> None:
        self._attention = attention
        self._qkv, self._out = weights.product(attention.qkv), weights.product(attention.out)
        self._gate = weights.product(attention.gate) if attention.gate else None
        self._sinks = weights.vector(attention.sinks)
        self._heads = Heads(
            attention.heads,
            attention.borrows,
            weights.norm(attention.query_norm),
            weights.norm(attention.key_norm),
            weights.norm(attention.value_norm),
            attention.clip,
            attention.query_growth,
            attention.growth_period,
        )

    def __call__(self, stream: Stream, norm: Norm | None, step: Step) -> tuple[Tensor, Tensor]:
        attention, kernels, squares = self._attention, step.kernels, None
        if self._gate:
            x, summed = kernels.add_norm(stream, norm)
            qkv, gates = step.multiply(x, self._qkv), step.multiply(x, self._gate)
        else:
            (qkv, summed), gates = step.norm_multiply(stream, norm, self._qkv), None
        if attention.norms_span_heads:
            keys = 0 if attention.borrows else attention.kv_heads * attention.head_dim
            # Each rank divides before the sum, since not every KV head is held by as many ranks.
            query_width, key_width = (each.width if each else 1 for each in (attention.query_norm, attention.key_norm))
            squares = kernels.mean_squares(qkv, (attention.heads * attention.head_dim, keys), (query_width, key_width))
            if step.reduce:
                step.reduce(squares)
        key_cache, value_cache, kind = step.cache.layers[attention.cache]
        cache, rotations = (key_cache, value_cache), step.rotations[attention.rope] if attention.rope else None
        queries = kernels.rope_store(qkv, self._heads, squares, rotations, *cache, step.batch, kind)
        options = attention.scale, attention.window, attention.softcap, self._sinks
        last_seen = step.last_seen if attention.both_ways else None
        mixed = kernels.attend(queries, key_cache, value_cache, step.batch, *options, kind, last_seen).flatten(1)
        return step.multiply(mixed if gates is None else kernels.apply_gate(mixed, gates), self._out), summed


class _DeltaNet:
    def __init__(self, net: DeltaNet, weights: Weights) -> None:
        self._qkvz, self._ba, self._out = (weights.product(each) for each in (net.qkvz, net.ba, net.out))
        self._convolution, self._norm = weights.convolution(net.convolution, gated=False), weights.norm(net.norm)
        self._history = weights.state(self._convolution.weights[1:].numel())
        self._state = weights.state(net.value_heads * net.key_dim * net.value_dim)
        log_rates, step_bias = weights.vector(net.log_rates), weights.vector(net.step_bias)
        assert log_rates is not None
        assert step_bias is not None
        self._rule = DeltaRule(net.key_heads, net.value_heads, net.key_dim, net.value_dim, log_rates, step_bias)

    def __call__(self, stream: Stream, norm: Norm | None, step: Step) -> tuple[Tensor, Tensor]:
        kernels, states = step.kernels, step.cache.states
        x, summed = kernels.add_norm(stream, norm)
        qkvz, ba = step.multiply(x, self._qkvz), step.multiply(x, self._ba, torch.float32)
        qkv = kernels.convolve(qkvz, self._convolution, states[:, self._history], step.batch)
        mixed = kernels.delta_rule(qkv, ba, self._rule, states[:, self._state], step.batch)
        return step.multiply(kernels.apply_gate(mixed, qkvz[:, qkv.shape[1] :], self._norm), self._out), summed


class _ShortConv:
    def __init__(self, conv: ShortConv, weights: Weights) -> None:
        self._bcx, self._out = weights.product(conv.bcx), weights.product(conv.out)
        self._convolution = weights.convolution(conv.convolution, gated=True)
        self._history = weights.state(self._convolution.weights[1:].numel())

    def __call__(self, stream: Stream, norm: Norm | None, step: Step) -> tuple[Tensor, Tensor]:
        bcx, summed = step.norm_multiply(stream, norm, self._bcx)
        mixed = step.kernels.convolve(bcx, self._convolution, step.cache.states[:, self._history], step.batch)
        return step.multiply(mixed, self._out), summed


class _Mlp:
    def __init__(self, mlp: Mlp, weights: Weights) -> None:
        self._gate_up, self._down = weights.product(mlp.gate_up), weights.product(mlp.down)
        self._activation = Activation(*astuple(mlp.activation))

    def __call__(self, stream: Stream, norm: Norm | None, step: Step) -> tuple[Tensor, Tensor]:
        if not step.adapts(self._gate_up, self._down):
            return step.kernels.add_norm_mlp(stream, norm, self._gate_up.matrix, self._down.matrix, self._activation)
        product, summed = step.norm_multiply(stream, norm, self._gate_up)
        return step.multiply(step.kernels.activate(product, self._activation), self._down), summed


class _Experts:
    def __init__(self, experts: Experts, weights: Weights) -> None:
        router, routed = experts.router, experts.routed
        self._scorer, self._router_norm = weights.product(router.linear), weights.norm(router.norm)
        self._router = Router(
            router.top_k,
            router.scoring == "sigmoid",
            weights.vector(router.choice_bias),
            router.groups,
            router.top_groups,
            router.normalize,
            router.scale,
            weights.vector(router.expert_scales),
        )
        self._gate_up, self._down = weights.stack(routed.gate_up), weights.stack(routed.down)
        self._activation = Activation(*astuple(routed.activation))
        self._shared = _Mlp(experts.shared, weights) if experts.shared else None
        self._shared_gate = weights.product(experts.shared_gate) if experts.shared_gate else None

    def __call__(self, stream: Stream, norm: Norm | None, step: Step) -> tuple[Tensor, Tensor]:
        kernels = step.kernels
        x, summed = kernels.add_norm(stream, norm)
        scored = kernels.add_norm(Stream(summed), self._router_norm)[0] if self._router_norm else x
        routes = kernels.route(step.multiply(scored, self._scorer, torch.float32), self._router)
        shared = self._shared(Stream(x), None, step)[0] if self._shared else None
        if shared is not None and self._shared_gate:
            shared = kernels.apply_gate(shared, step.multiply(x, self._shared_gate, torch.float32))
        return kernels.mix_experts(x, routes, self._gate_up, self._down, self._activation, shared), summed


class _LayerInputGate:
    def __init__(self, gate: LayerInputGate, weights: Weights) -> None:
        self._gate, self._out = weights.product(gate.gate), weights.product(gate.out)
        self._activation, self._layer = Activation(*astuple(gate.activation)), gate.layer

    def __call__(self, stream: Stream, norm: Norm | None, step: Step) -> tuple[Tensor, Tensor]:
        assert step.layer_inputs is not None
        gate, summed = step.norm_multiply(stream, norm, self._gate)
        gate_up = torch.cat([gate, step.layer_inputs[:, self._layer]], dim=1)
        return step.multiply(step.kernels.activate(gate_up, self._activation), self._out), summed


class _Parallel:
    def __init__(self, parallel: Parallel, weights: Weights) -> None:
        self._halves = [DeviceHalf(half, weights) for half in parallel.halves]

    def __call__(self, stream: Stream, norm: Norm | None, step: Step) -> tuple[Tensor, Tensor]:
        (x, summed), total = step.kernels.add_norm(stream, norm), None
        for half in self._halves:
            _, total = step.kernels.add_norm(half(Stream(x), step)._replace(residual=total), None)
        assert total is not None
        return total, summed


_OPERATIONS: dict[type, Callable[[Any, Weights], Callable[[Stream, Norm | None, Step], tuple[Tensor, Tensor]]]] = {
    Attention: _Attention,
    DeltaNet: _DeltaNet,
    ShortConv: _ShortConv,
    Mlp: _Mlp,
    Experts: _Experts,
    LayerInputGate: _LayerInputGate,
    Parallel: _Parallel,
}
