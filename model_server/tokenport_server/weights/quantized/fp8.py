"""FP8 weights with a scale for each tensor, output or block: as Qwen and DeepSeek save them, or rounded at load."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from tokenport_server.kernels.quantized import Quantized
from tokenport_server.weights.quantized.quantization import Quantization, Saved, Settings, require

_FP8 = torch.float8_e4m3fn


def describe(settings: Settings) -> Quantization:
    require(settings, "fmt", "e4m3")
    return Quantization("fp8", 8, fp8=True, read=partial(read, settings.get("weight_block_size")))


def read(block: Sequence[int] | None, saved: Saved) -> Quantized | None:
    """`block` is the outputs and inputs that share a scale, where the checkpoint has blocks."""
    codes = saved.get("weight")
    if codes is None or codes.itemsize > 1:
        return None
    if codes.dtype != _FP8:
        raise ValueError(f"it has {codes.dtype} weights, where tokenport reads {_FP8}")
    # Under either name, a code times its scale is the weight.
    scales = saved["weight_scale_inv" if "weight_scale_inv" in saved else "weight_scale"].float()
    outputs, inputs = codes.shape
    if block and scales.numel() > 1 and len(scales) < outputs:
        runs = torch.arange(0, inputs, math.gcd(inputs, block[1])) // block[1]  # the last blocks may be short
        return Quantized(codes, 8, scales[torch.arange(outputs) // block[0]][:, runs])
    return Quantized(codes, 8, scales.reshape(outputs if scales.numel() > 1 else 1, -1).expand(outputs, -1))


def round_to_fp8(weight: Tensor) -> Quantized:
    scales = weight.abs().amax(dim=1, keepdim=True).float().clamp_(min=1e-12) / torch.finfo(_FP8).max
    return Quantized((weight / scales).to(_FP8), 8, scales)
