"""GPTQ checkpoints, from AutoGPTQ, GPTQModel or optimum."""

from functools import partial

import torch

from tokenport_server.kernels.quantized import Quantized
from tokenport_server.weights.quantized.integers import even_groups, from_zero_points, unpack
from tokenport_server.weights.quantized.quantization import Quantization, Saved, Settings, require


def describe(settings: Settings) -> Quantization:
    bits = require(settings, "bits", 4, 8)
    require(settings, "pack_dtype", "int32")
    require(settings, "is_marlin_format", False)
    require(settings, "rotation", None)
    version = require(settings, "checkpoint_format" if "checkpoint_format" in settings else "format", "gptq", "gptq_v2")
    return Quantization(f"gptq-{bits}bit", bits, read=partial(_read, settings, version == "gptq"))


def _read(settings: Settings, first_version: bool, saved: Saved) -> Quantized | None:
    """qweight is [inputs in words, outputs], qzeros [groups, outputs in words] and scales [groups, outputs]."""
    if "qweight" not in saved:
        return None
    scales, words = saved["scales"].T, saved["qzeros"]
    bits = 32 * words.shape[1] // len(scales)  # it may differ from layer to layer
    # The first version saves zero points less one. GPTQModel subtracts from whole words, so a zero of 0 borrows.
    if not first_version:
        zeros = unpack(words, bits)
    elif "gptqmodel" in str(settings.get("meta")):
        zeros = unpack(words + (0x11111111 if bits == 4 else 0x01010101), bits)
    else:
        zeros = unpack(words, bits) + 1 & (1 << bits) - 1
    codes = unpack(saved["qweight"].T, bits)
    inputs, size = codes.shape[1], settings.get("group_size", -1)
    if "g_idx" in saved:
        groups = saved["g_idx"].long()
    else:
        groups = torch.arange(inputs) // size if size > 0 else even_groups(inputs, scales.shape[1])
    return from_zero_points(codes, bits, scales, zeros.T, groups)
