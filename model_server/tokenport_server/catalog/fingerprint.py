"""What goes into a model's fingerprint. A stream resumes only on a replica that has the same one."""

import asyncio
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from threading import Event
from typing import Any

from msgspec.structs import asdict

from tokenport_server.files.fingerprint import (
    changed_error,
    identity,
    saved_settings,
    settings_paths,
    short_digest,
    weight_paths,
    weights_digest,
)
from tokenport_server.files.locating import ADAPTER_CONFIG
from tokenport_server.files.peft_adapter import adapter_weights_file
from tokenport_server.options import SIZING_OPTIONS, EngineInfo, EngineOptions
from tokenport_server.text.template import ChatTemplate
from tokenport_server.text.tokenizer import Tokenizer

# Every option counts but these, so a new one does until it is listed here.
_LEFT_OUT = {
    # Places, whose contents count.
    *("path", "adapter", "trust_remote_code", "llama_url", "llama_key", "llama_args"),
    # Wishes, where what the engine made of them counts.
    *("device", "dtype", "quantize", "runner", "engine"),
    # How the work is divided, which changes at most the order of a sum.
    *("tensor_parallel", "device_map", *SIZING_OPTIONS),
}


class ModelFiles:
    """The files that an engine reads. Make it before anything reads them, and close it when the load has ended.

    They are hashed beside the load, and must be the same files when that is done.
    """

    def __init__(self, checkpoints: Iterable[Path], engine: EngineOptions) -> None:
        self._engine = engine
        self._settings: list[Path] = []
        self._others: list[Path] = []
        for checkpoint in checkpoints:
            self._settings += settings_paths(checkpoint)
            self._others += [] if engine.random_weights else weight_paths(checkpoint)
            self._others += sorted(checkpoint.glob("*.py")) if engine.trust_remote_code else []
        if engine.adapter:
            self._settings.append(Path(engine.adapter, ADAPTER_CONFIG))
            self._others.append(adapter_weights_file(Path(engine.adapter)))
        words = [word for argument in engine.llama_args for word in _words(argument)]
        self._llama_flags = [word for word in words if not _is_gguf_file(word)]
        self._others += [Path(word) for word in words if _is_gguf_file(word)]  # such as its --lora
        self._identities = {file: identity(file) for file in (*self._settings, *self._others)}
        self._abandoned = Event()
        self._digest = asyncio.ensure_future(asyncio.to_thread(weights_digest, self._others, self._abandoned))

    def close(self) -> None:
        self._abandoned.set()
        if not self._digest.cancel() and not self._digest.cancelled():
            self._digest.exception()  # or asyncio would log it

    async def fingerprint(self, info: EngineInfo, text: str, layout: object = None) -> str:
        """Once the engine has read all that it needs. `text` covers the text layer. Raises StartupError."""
        contents, text = await self._digest, short_digest(text, vars(layout)) if layout else text
        settings = await asyncio.to_thread(self._unchanged_settings)
        # The context that was asked for chooses a longrope's table.
        context = self._engine.context_length if "long_factor" in json.dumps(settings) else None
        return short_digest(contents, settings, _engine_settings(self._engine, info), self._llama_flags, context, text)

    def _unchanged_settings(self) -> list[dict[str, Any]]:
        settings = list(map(saved_settings, self._settings))
        for file, before in self._identities.items():
            if identity(file) != before:
                raise changed_error(file)
        return settings


def text_digest(
    tokenizer: Tokenizer, template: ChatTemplate, end_tokens: Iterable[int], defaults: Mapping[str, Any]
) -> str:
    """Of all that turns a request into tokens and settings, and tokens into an answer."""
    special = [tokenizer.pretrained.special_tokens_map, tokenizer.pretrained.chat_control_tokens]  # of templates
    return short_digest(
        tokenizer.to_json(), special, template.sources, repr(template.format), sorted(end_tokens), defaults
    )


def _engine_settings(options: EngineOptions, info: EngineInfo) -> list[Any]:
    """Only options that were given, so that a release with a new option keeps its fingerprints."""
    defaults = asdict(EngineOptions(path=""))
    given = {
        name: value for name, value in asdict(options).items() if name not in _LEFT_OUT and value != defaults[name]
    }
    return [given, info.device.partition(":")[0], info.dtype, info.quantization, info.runner]


def _words(argument: str) -> list[str]:
    """Each file is a word of its own, also in a list such as --lora-scaled=~/a.gguf:0.5,b.gguf:1."""
    halves = re.split("[ =]", argument, maxsplit=1)
    return [os.path.expanduser(word) for half in halves for word in re.split(r"(?i),|(?<=\.gguf):", half)]


def _is_gguf_file(word: str) -> bool:
    return word.lower().endswith(".gguf") and Path(word).is_file()
