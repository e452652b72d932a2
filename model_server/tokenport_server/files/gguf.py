"""A GGUF file's metadata, and where its tensors lie.

The `gguf` package's reader makes two arrays of every token and merge, which takes up to half a minute.
"""

import math
import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType
from numpy.typing import NDArray

from tokenport_server.errors import StartupError
from tokenport_server.files.locating import gguf_parts

_FORMATS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # for `struct`, by GGUFValueType
_END_ROLES = ("eos", "eot", "eom")
# A file seldom lists all the tokens that end an answer, so llama.cpp also goes by their names.
_END_NAME = re.compile(r"<\|(endoftext|end_of_text|im_end|eot_id|eom_id|eot)\|>|<(end_of_turn|eos|turn\|)>")
_SAMPLING_NAMES = {
    **{"temp": "temperature", "penalty_repeat": "repetition_penalty", "penalty_last_n": "penalty_window"},
    **{name: name for name in ("top_k", "top_p", "min_p", "mirostat", "xtc_probability")},
}


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    start: int
    shape: tuple[int, ...]  # in torch's order
    type_id: int  # a GGMLQuantizationType, unless it is newer than the `gguf` package

    @property
    def type(self) -> GGMLQuantizationType:
        return GGMLQuantizationType(self.type_id)

    @property
    def nbytes(self) -> int:
        weights, size = GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // weights * size

    def read(self) -> NDArray[np.uint8]:
        """Each row's bytes."""
        return np.fromfile(self.path, np.uint8, self.nbytes, offset=self.start).reshape(*self.shape[:-1], -1)


@dataclass(frozen=True)
class GgufFile:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]  # of all parts, if the file is split

    @property
    def architecture(self) -> str:
        return self.require("general.architecture")

    @property
    def end_tokens(self) -> list[int]:
        listed = [self.metadata.get(f"tokenizer.ggml.{role}_token_id") for role in _END_ROLES]
        named = [at for at, name in enumerate(self.require("tokenizer.ggml.tokens")) if _END_NAME.fullmatch(name)]
        return sorted({*named, *(token for token in listed if token is not None)})

    @property
    def sampling(self) -> dict[str, Any]:
        """What its maker recommends, named as in a generation_config.json."""
        values = {name: self.metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING_NAMES.items()}
        sampling = {name: round(value, 6) for name, value in values.items() if value is not None}
        suppressed = self.metadata.get("tokenizer.ggml.suppress_tokens")
        return sampling | ({"suppress_tokens": suppressed} if suppressed else {})

    @property
    def templates(self) -> dict[str, str]:
        """Its chat templates, by name."""
        keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
        templates = {name: self.metadata[key] for name, key in keys.items() if self.metadata.get(key)}
        # Unsloth's export cuts BOS out of a template where llama.cpp would add it, so it is put back.
        if self.metadata.get("general.quantized_by") == "Unsloth" and self.metadata.get("tokenizer.ggml.add_bos_token"):
            bos = self.require("tokenizer.ggml.tokens")[self.require("tokenizer.ggml.bos_token_id")]
            cut = [name for name, source in templates.items() if "bos_token" not in source and bos not in source]
            templates |= {name: "{{ bos_token }}" + templates[name] for name in cut}
        return templates

    def check_generates(self) -> None:
        """An embedder or a reranker may have the architecture and the template of a chat model."""
        for name, usual in ("pooling_type", 0), ("attention.causal", True):
            if (value := self.metadata.get(key := f"{self.architecture}.{name}", usual)) != usual:
                raise StartupError(
                    f"{self.path} sets {key} to {value}, as an embedding or reranking model does, and only models that "
                    "generate text are served from GGUF. Serve the model's transformers checkpoint instead."
                )

    def require(self, key: str) -> Any:
        if key not in self.metadata:
            raise StartupError(f"{self.path} is not a whole language model: its metadata has no {key}.")
        return self.metadata[key]


def read_gguf(path: Path) -> GgufFile:
    """Reads no weights, but checks that all are there. Raises StartupError."""
    parts = [_read_part(path.with_name(name)) for name in gguf_parts(path.name)]
    return GgufFile(parts[0].path, parts[0].metadata, {k: v for part in parts for k, v in part.tensors.items()})


def _read_part(path: Path) -> GgufFile:
    try:
        with open(path, "rb") as file:
            if file.read(4) != b"GGUF":
                in_folder = path.with_name("config.json").is_file()
                advice = "Name its folder" if in_folder else "Check that the download gave the model itself"
                raise StartupError(f"{path} is not a GGUF file. {advice}.")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                part, size = _Header(data).read(path), len(data)
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}. Check the name, or download it again.") from error
    except (struct.error, ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise StartupError(f"{path} is cut short or damaged. Download it again.") from error
    ends = (tensor.start + tensor.nbytes for tensor in part.tensors.values() if tensor.type_id in GGML_QUANT_SIZES)
    if (needed := max(ends, default=0)) > size:
        raise StartupError(f"{path} is cut short: it has {size:,} of {needed:,} bytes. Download it again.")
    return part


class _Header:
    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self._at = 4

    def read(self, path: Path) -> GgufFile:
        version, tensors, keys = self._numbers("IQQ")
        if version not in (2, 3):
            raise StartupError(f"{path} is not little-endian GGUF of version 2 or 3. Convert the model again.")
        metadata = {self._text(): self._value(*self._numbers("I")) for _ in range(keys)}
        table = [(self._text(), self._numbers(f"{self._numbers('I')[0]}QIQ")) for _ in range(tensors)]
        start = self._at + -self._at % metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        stored = {name: StoredTensor(path, start + at, (*sizes[::-1],), kind) for name, (*sizes, kind, at) in table}
        return GgufFile(path, metadata, stored)

    def _numbers(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from("<" + layout, self._data, self._at)
        self._at += struct.calcsize("<" + layout)
        return values

    def _text(self) -> str:
        start = self._at + 8
        self._at = start + struct.unpack_from("<Q", self._data, self._at)[0]
        if self._at > len(self._data):
            raise ValueError("a string runs past the end")
        return self._data[start : self._at].decode(errors="replace")

    def _value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self._text()
        if kind != GGUFValueType.ARRAY:
            return self._numbers(_FORMATS[kind])[0]
        kind, count = self._numbers("IQ")
        if kind in _FORMATS:
            return list(self._numbers(f"{count}{_FORMATS[kind]}"))
        return [self._value(kind) for _ in range(count)]
