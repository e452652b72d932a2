"""bitsandbytes, which transformers imports and runs: it rounds each tensor as it reaches the device."""

from typing import Any

import torch

from tokenport_server.hardware import dtype_name
from tokenport_server.weights.quantized.quantization import Quantization, Settings, require

_BLOCK = 64  # weights that share a scale


def describe(settings: Settings) -> Quantization:
    if settings.get("load_in_8bit"):
        return Quantization("int8", 8, bitsandbytes=settings)
    return Quantization(require(settings, "bnb_4bit_quant_type", "fp4", "nf4"), 4, bitsandbytes=settings)


def configure(loading: dict[str, Any], settings: Settings, dtype: torch.dtype) -> None:
    """Add to the keywords of `from_pretrained`."""
    from transformers import BitsAndBytesConfig

    fields = {**settings, "bnb_4bit_compute_dtype": dtype_name(dtype)}
    if "quant_method" in settings:  # a config that has them says that the weights were saved so
        loading["config"].quantization_config = fields
    else:
        loading["quantization_config"] = BitsAndBytesConfig(**fields)


def keep_odd_layers_plain(model: torch.nn.Module) -> None:
    """On a CPU with AVX-512 BF16, a 4-bit layer is repacked at its first use, which fails unless it is whole tiles."""
    layer: Any
    for layer in model.modules():
        if getattr(layer, "support_avx512bf16_for_cpu", False):
            layer.support_avx512bf16_for_cpu = not (layer.out_features % 32 or layer.in_features % _BLOCK)


def at_load(name: str) -> Quantization:
    return describe({"load_in_8bit": True} if name == "int8" else {"load_in_4bit": True, "bnb_4bit_quant_type": name})
