"""The quantizations that can be served, and the choice of one for a checkpoint."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tokenport_server.errors import StartupError
from tokenport_server.files.locating import read_settings
from tokenport_server.kernels.quantized import GROUP, Quantized, quantize
from tokenport_server.weights.quantized import awq, bitsandbytes, compressed_tensors, fp8, gptq, mxfp4
from tokenport_server.weights.quantized.quantization import Quantization, Settings

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def round_to_integers(weight: Tensor, bits: int) -> Quantized | None:
    return None if weight.shape[1] % GROUP else quantize(weight, bits)


def round_head(weight: Tensor, quantization: Quantization) -> Quantized | None:
    """The head is the most sensitive layer, so it keeps more than the others."""
    return None if quantization.fp8 else round_to_integers(weight, 8)


# By a checkpoint's `quant_method`. Each raises ValueError for a variant that it does not read.
_SAVED: dict[str, Callable[[Settings], Quantization]] = {
    "awq": awq.describe,
    "bitsandbytes": bitsandbytes.describe,
    "compressed-tensors": compressed_tensors.describe,
    "fp8": fp8.describe,
    "gptq": gptq.describe,
    "mxfp4": mxfp4.describe,
}

# By the value of --quantize.
_AT_LOAD = {
    "q8": Quantization("q8", 8, round=partial(round_to_integers, bits=8)),
    "q4": Quantization("q4", 4, round=partial(round_to_integers, bits=4)),
    "fp8": Quantization("fp8", 8, fp8=True, round=fp8.round_to_fp8),
    **{name: bitsandbytes.at_load(name) for name in ("nf4", "fp4", "int8")},
}


def take_settings(config: "PreTrainedConfig", folder: Path) -> Settings | None:
    """How the checkpoint was quantized. That leaves its config, or transformers would ask for the format's library."""
    found = [vars(part).pop("quantization_config", None) for part in (config, config.get_text_config())]
    if settings := found[0] or found[1]:
        is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")  # older ones name no method
        return {"quant_method": "bitsandbytes" if is_bitsandbytes else None} | settings
    settings = read_settings(folder / "quantize_config.json")  # AutoGPTQ's own file
    return {"quant_method": "gptq"} | settings if settings else None


def choose_quantization(settings: Settings | None, asked: str | None, path: str) -> Quantization | None:
    if asked is not None and asked not in _AT_LOAD:
        raise StartupError(f"{asked!r} is not a quantization. Give --quantize {', '.join(_AT_LOAD)}.")
    if settings is None:
        return _AT_LOAD[asked] if asked else None
    method = settings["quant_method"]
    advice = "Serve the model that it was made from, with --quantize."
    if method not in _SAVED:
        raise StartupError(f"{path} has the unknown quantization {method!r}. Supported: {', '.join(_SAVED)}. {advice}")
    try:
        saved = _SAVED[method](settings)
    except ValueError as error:
        raise StartupError(f"The {method} checkpoint in {path} cannot be read: {error}. {advice}") from error
    if asked not in (None, saved.name):
        raise StartupError(f"{path} is already quantized, as {saved.name}. Leave out --quantize.")
    return saved


def check_device(quantization: Quantization, device: torch.device) -> None:
    has_fp8 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)
    if quantization.fp8 and quantization.round and not has_fp8:
        raise StartupError(
            f"--quantize fp8 needs an NVIDIA GPU of compute capability 8.9 or later, which {device} is not. "
            "Give --quantize q8, which takes as little memory."
        )
    if quantization.fp8 and device.type == "mps":
        raise StartupError("torch has no FP8 on mps. Give --device cpu, or serve the original with --quantize q8.")
