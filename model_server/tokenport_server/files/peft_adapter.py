"""A PEFT adapter's files, and the way from them to its base."""

import os
from pathlib import Path
from typing import Any

from tokenport_server.errors import StartupError
from tokenport_server.files.locating import ADAPTER_CONFIG, ADAPTER_WEIGHTS, locate, read_settings, weight_files


def is_adapter(folder: Path) -> bool:
    """A folder that also holds a whole model is that model."""
    return (folder / ADAPTER_CONFIG).is_file() and not weight_files(os.listdir(folder))


def adapter_settings(folder: Path) -> dict[str, Any]:
    settings = read_settings(folder / ADAPTER_CONFIG)
    if not isinstance(settings.get("peft_type"), str):
        raise StartupError(f"{folder} is not a PEFT adapter: it has no {ADAPTER_CONFIG} that gives a peft_type.")
    return settings


def adapter_weights_file(folder: Path) -> Path:
    for name in ADAPTER_WEIGHTS:
        if (folder / name).is_file():
            return folder / name
    raise StartupError(f"The adapter in {folder} has no {ADAPTER_WEIGHTS[0]}. Save or download it again.")


def locate_base(adapter: Path, base: str | None, with_code: bool) -> Path:
    """The folder of `base`, or else of the model that the adapter names."""
    settings = adapter_settings(adapter)
    adapter_weights_file(adapter)  # before a long download
    named = settings.get("base_model_name_or_path")
    if base:
        folder = locate(base, with_code=with_code)
    elif not (named and isinstance(named, str)):
        raise StartupError(f"The adapter in {adapter} does not name its base model. Give it with --base.")
    else:
        try:
            folder = locate(named, settings.get("revision"), with_code=with_code)
        except StartupError as error:
            raise StartupError(f"The adapter's base is not found. {error} Say where it is with --base.") from error
    if is_adapter(folder):
        raise StartupError(f"The adapter's base, {folder}, is an adapter too. Give a whole model with --base.")
    return folder


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json"))
