"""Whether an adapter is served over weights that are quantized as those it was trained on.

peft records no quantization, so this goes by the traces that one leaves.
"""

import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenport_server.files.locating import read_settings
from tokenport_server.files.peft_adapter import adapter_settings

log = logging.getLogger(__name__)

_BITSANDBYTES = ("nf4", "fp4", "int8")
# By how the names of published checkpoints say them.
_NAMED = {
    "bnb-4bit|nf4": "nf4",
    "bnb-8bit": "int8",
    "gptq": "gptq",
    "awq": "awq",
    "fp8": "fp8",
    r"w\da\d+": "compressed-tensors",
}


def warn_of_other_quantization(adapter: Path, served: str) -> None:
    """`served` is the engine's name for its quantization, such as `gptq-4bit`, and empty if it has none."""
    trained = _trained_on(adapter)
    if trained and trained not in served:
        named = adapter_settings(adapter).get("base_model_name_or_path")
        remedy = f"give --quantize {trained}" if trained in _BITSANDBYTES else f"serve it over {named}"
        log.warning(
            f"The adapter in {adapter} was trained on a base that was quantized as {trained}, and is served on "
            f"{served or 'unquantized'} weights, so its answers will differ. To match its training, {remedy}."
        )


def _trained_on(adapter: Path) -> str | None:
    settings = adapter_settings(adapter)
    named = str(settings.get("base_model_name_or_path") or "")
    config = _local_config(named, settings.get("revision"))
    if method := _method((config or {}).get("quantization_config") or {}) or _method(_model_card(adapter)):
        return method
    if settings.get("init_lora_weights") == "loftq":
        return "int8" if (settings.get("loftq_config") or {}).get("loftq_bits") == 8 else "nf4"
    if config is None:
        name = re.split(r"[/\\]", named.rstrip("/\\"))[-1].lower().replace("_", "-")
        return next((method for words, method in _NAMED.items() if re.search(rf"\b({words})\b", name)), None)
    return None


def _local_config(model: str, revision: str | None) -> dict[str, Any] | None:
    """None unless it is on this machine."""
    from huggingface_hub import errors, try_to_load_from_cache

    file: object
    try:
        if os.path.isabs(model) or os.path.isdir(model):
            file = os.path.join(model, "config.json")
        else:
            file = try_to_load_from_cache(model, "config.json", revision=revision)
    except errors.HFValidationError:
        return None
    return read_settings(Path(file)) if isinstance(file, str) and os.path.isfile(file) else None


def _model_card(adapter: Path) -> dict[str, Any]:
    """Older releases of peft list the base's quantization config in the README, as `- name: value`."""
    file = adapter / "README.md"
    text = file.read_text(encoding="utf-8", errors="replace") if file.is_file() else ""
    listed = text.partition("quantization config was used during training:")[2].lstrip().partition("\n\n")[0]
    return {name: value != "False" and value for name, value in re.findall(r"^- (\w+): (\S+)", listed, re.MULTILINE)}


def _method(quantization: Mapping[str, Any]) -> str | None:
    if quantization.get("load_in_8bit"):
        return "int8"
    if quantization.get("load_in_4bit"):
        return quantization.get("bnb_4bit_quant_type") or "fp4"
    return quantization.get("quant_method")
