"""Putting quantized layers into a transformers model, one at a time, so that its weights are never all held wide."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tokenport_server.fallback.quantized.experts import (
    EXPERT_LAYER,
    Expert,
    QuantizedExperts,
    are_plain_experts,
    sort_experts,
)
from tokenport_server.fallback.quantized.linear import QuantizedLinear
from tokenport_server.kernels.quantized import Quantized
from tokenport_server.weights.quantized.quantization import Quantization, Saved
from tokenport_server.weights.quantized.table import round_head
from tokenport_server.weights.saved import by_module, saved_tensors
from tokenport_server.weights.source import ALL


def weight_bytes(
    outline: PreTrainedModel, quantization: Quantization, device: torch.device, dtype: torch.dtype, *, fused: bool
) -> int:
    """About what the loaded model takes, allowing half a bit for each weight's share of the scales."""
    head = outline.get_output_embeddings()
    packed = sum(layer.weight.numel() for _, layer in _linear_layers(outline) if layer is not head)
    # Off the fused decoder, transformers gathers all unquantized experts in the host's memory before they are rounded.
    if fused:
        packed += sum(weight.numel() for weight in outline.parameters() if weight.ndim == 3)
    elif quantization.read or (quantization.round and device.type != "cpu"):
        packed += sum(weight.numel() for _, experts in _mixtures(outline) for weight in experts.parameters())
    return int(packed * (quantization.bits + 0.5) / 8) + (outline.num_parameters() - packed) * dtype.itemsize


def round_layers(model: PreTrainedModel, quantization: Quantization, device: torch.device) -> None:
    """Replace the linear layers by quantized ones on `device`."""
    assert quantization.round
    head = model.get_output_embeddings()
    for name in [name for name, _ in _linear_layers(model)]:  # by name, so that each is freed as it is replaced
        layer = model.get_submodule(name)
        weight = (layer.weight.T if isinstance(layer, Conv1D) else layer.weight).detach().to(device)
        if rounded := round_head(weight, quantization) if layer is head else quantization.round(weight):
            model.set_submodule(name, QuantizedLinear(rounded, layer.bias))
    for name, plain in _mixtures(model):
        experts = []
        for gate_up, down in zip(plain.gate_up_proj.detach(), plain.down_proj.detach(), strict=True):
            weights = (quantization.round(weight.to(device)) for weight in (*gate_up.chunk(2), down))
            experts.append([QuantizedLinear(weight) for weight in weights if weight])
        if all(len(expert) == 3 for expert in experts):
            model.set_submodule(name, QuantizedExperts(plain, experts))


def spread(model: PreTrainedModel) -> PreTrainedModel:
    """Share a model on the CPU out over the GPUs, as transformers would have at load."""
    from accelerate import dispatch_model, infer_auto_device_map
    from accelerate.utils import get_balanced_memory

    whole = list(model._no_split_modules or ())
    memory = get_balanced_memory(model, no_split_module_classes=whole)
    device_map = infer_auto_device_map(model, memory, no_split_module_classes=whole, offload_buffers=True)
    return dispatch_model(model, device_map, offload_buffers=True, skip_keys=model._skip_keys_device_placement)


class PackedFiles:
    """A checkpoint whose quantized layers tokenport reads, while transformers loads the rest from `tensors`.

    There, each quantized weight has a stand-in of its shape that takes no memory. Its address shows which module
    transformers gave it to, however that renamed it.
    """

    def __init__(
        self,
        folder: Path,
        read: Callable[[Saved], Quantized | None],
        outline: PreTrainedModel,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        transposed = any(isinstance(layer, Conv1D) for layer in outline.modules())  # GPT-2's are [inputs, outputs]
        self.tensors: dict[str, Tensor] = {}
        self._layers: dict[int, tuple[str, QuantizedLinear]] = {}
        self._experts: dict[int, tuple[str, list[Expert]]] = {}
        mixtures: dict[str, dict[str, QuantizedLinear]] = defaultdict(dict)
        gathers_experts = bool(_mixtures(outline))
        for module, stored in by_module(saved_tensors(folder)).items():
            saved = {name: each.widen(ALL) for name, each in stored.items()}
            try:
                weight = read(saved)
            except KeyError as error:
                raise ValueError(f"{module} lacks its {error.args[0]}") from error
            if weight is None:
                if any(tensor.is_floating_point() and tensor.itemsize == 1 for tensor in saved.values()):
                    raise ValueError(f"{module} has FP8 weights, and is not a linear layer")
            elif gathers_experts and (expert := EXPERT_LAYER.fullmatch(module)):
                mixtures[expert[1]][expert[2]] = QuantizedLinear(weight).to(device)
                continue
            else:
                stand_in = _stand_in(dtype).expand(weight.shape)
                layer = QuantizedLinear(weight)
                self._layers[stand_in.data_ptr()] = module, layer.to(device)
                bias = {"bias": saved["bias"]} if "bias" in saved else {}
                saved = {"weight": stand_in.T if transposed else stand_in, **bias}
            self.tensors |= {f"{module}.{name}".removeprefix("."): tensor for name, tensor in saved.items()}
        for module, layers in mixtures.items():
            self._add_experts(module, sort_experts(module, layers), dtype)

    def _add_experts(self, module: str, experts: list[Expert], dtype: torch.dtype) -> None:
        stand_in, gate = _stand_in(dtype), experts[0][0]
        self.tensors[f"{module}.gate_up_proj"] = stand_in.expand(len(experts), 2 * gate.out_features, gate.in_features)
        self.tensors[f"{module}.down_proj"] = stand_in.expand(len(experts), gate.in_features, gate.out_features)
        self._experts[stand_in.data_ptr()] = module, experts

    def place_layers(self, model: PreTrainedModel) -> None:
        for name, old in _linear_layers(model, exactly=False):
            if found := self._layers.pop(old.weight.data_ptr(), None):
                found[1].bias = None if old.bias is None else old.bias.detach()
                model.set_submodule(name, found[1])
        for name, plain in _mixtures(model):
            if mixture := self._experts.pop(plain.down_proj.data_ptr(), None):
                model.set_submodule(name, QuantizedExperts(plain, mixture[1]))
        # A stand-in that is still there, or that transformers copied as it converted it, would give wrong answers.
        # The other layers belong to parts that are never run, such as a vision tower or a head that drafts tokens.
        if self._layers or self._experts:
            for name, weight in model.named_parameters():
                if weight.numel() and weight[(0,) * weight.ndim].isnan():
                    raise ValueError(f"{name} is quantized, and is not the weight of a plain linear layer")


def _stand_in(dtype: torch.dtype) -> Tensor:
    """Not a number, so that it shows wherever it is left."""
    return torch.full((), torch.nan, dtype=dtype)


def _mixtures(model: nn.Module) -> list[tuple[str, Any]]:
    return [(name, module) for name, module in model.named_modules() if are_plain_experts(module)]


def _linear_layers(model: nn.Module, exactly: bool = True) -> list[tuple[str, Any]]:
    """With `exactly`, no subclasses: some, such as routers, do more than multiply."""
    kinds = (nn.Linear, Conv1D)
    layers = model.named_modules()
    return [(name, each) for name, each in layers if (type(each) in kinds if exactly else isinstance(each, kinds))]
