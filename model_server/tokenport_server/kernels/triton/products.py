"""Which kernel takes a matrix product, and how much of the work around it goes with it."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from tokenport_server.kernels.operands import Activation, Matrix, Norm, Routes, Stack, Stream, Weight
from tokenport_server.kernels.packed import Packed
from tokenport_server.kernels.triton import routing, rowwise, tiled, vector


class Products:
    """If `repeatable`, one kernel with one shape of tile takes every batch. Otherwise the fastest for its size does."""

    def __init__(self, repeatable: bool) -> None:
        self._repeatable = repeatable

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None, dtype: torch.dtype | None = None) -> Tensor:
        if isinstance(weight, Packed) and weight.order is not None:
            x, weight = x.index_select(1, weight.order), replace(weight, order=None)
        if self._suits_vector(x, weight):
            return vector.multiply(x, Stack(weight, bias, 1), dtype=dtype)
        if isinstance(weight, Tensor) and not dtype and not self._repeatable:
            return functional.linear(x, weight, bias)
        if not dtype and self._suits_fp8_cores(x, weight):
            return _fp8_linear(rowwise.round_rows(x), Matrix(weight, bias), x.dtype)
        tile = tiled.choose_tile(len(x), dtype or x.dtype, self._repeatable)
        return tiled.multiply(x, Stack(weight, bias, 1), tile, dtype=dtype)

    def add_norm_linear(self, stream: Stream, norm: Norm | None, matrix: Matrix) -> tuple[Tensor, Tensor]:
        if norm and vector.can_norm(stream, norm) and self._suits_vector(stream.delta, matrix.weight):
            return vector.norm_multiply(stream, norm, matrix)
        if norm and self._suits_fp8_cores(stream.delta, matrix.weight):
            rounded, summed = rowwise.add_norm_rounded(stream, norm)
            return _fp8_linear(rounded, matrix, summed.dtype), summed
        normed, summed = rowwise.add_norm(stream, norm)
        return self.linear(normed, *matrix), summed

    def add_norm_mlp(
        self, stream: Stream, norm: Norm | None, gate_up: Matrix, down: Matrix, activation: Activation
    ) -> tuple[Tensor, Tensor]:
        if self._suits_vector(stream.delta, gate_up.weight):
            if norm and vector.can_norm(stream, norm):
                activated, summed = vector.norm_multiply(stream, norm, gate_up, activation)
            else:
                normed, summed = rowwise.add_norm(stream, norm)
                activated = vector.multiply(normed, Stack(*gate_up, 1), activation)
            return self.linear(activated, *down), summed
        product, summed = self.add_norm_linear(stream, norm, gate_up)
        if self._suits_fp8_cores(product, down.weight):
            return _fp8_linear(rowwise.round_rows(product, activation), down, summed.dtype), summed
        return self.linear(rowwise.activate(product, activation), *down), summed

    def mix_experts(
        self, x: Tensor, routes: Routes, gate_up: Stack, down: Stack, activation: Activation, shared: Tensor | None
    ) -> Tensor:
        choices, top_k = routes.experts.flatten(), routes.experts.shape[1]
        if all(stack.orders is None and self._suits_vector(x, stack.weight) for stack in (gate_up, down)):
            activated = vector.multiply(x, gate_up, activation, choices)  # so few rows have few experts in common
            outputs = vector.multiply(activated, down, None, choices)
        else:
            tile = tiled.choose_tile(len(choices) // gate_up.matrices, x.dtype, self._repeatable)
            groups = routing.group(choices, gate_up.matrices, tile.rows)
            activated = rowwise.activate(tiled.multiply(x, gate_up, tile, groups, top_k), activation)
            outputs = tiled.multiply(activated, down, tile, groups)
        return routing.combine(outputs, routes.weights, shared)

    def _suits_vector(self, x: Tensor, weight: Weight) -> bool:
        return not self._repeatable and vector.suits(x, weight)

    def _suits_fp8_cores(self, x: Tensor, weight: Weight) -> bool:
        return (
            not self._repeatable
            and isinstance(weight, Packed)
            and weight.codes.is_floating_point()
            and weight.scales.shape[1] == 1
            and all(size % 16 == 0 for size in weight.codes.shape)
            and _has_fp8_cores(x)
        )


def _has_fp8_cores(x: Tensor) -> bool:
    """torch's product with a scale for each row gives only bfloat16."""
    return x.is_cuda and x.dtype == torch.bfloat16 and torch.cuda.get_device_capability(x.device) >= (8, 9)


def _fp8_linear(x: rowwise.Rounded, matrix: Matrix, dtype: torch.dtype) -> Tensor:
    weight, bias = matrix
    assert isinstance(weight, Packed)
    scales = weight.scales.float().view(1, -1)
    return torch._scaled_mm(x.codes, weight.codes.T, x.scales, scales, bias, out_dtype=dtype, use_fast_accum=True)
