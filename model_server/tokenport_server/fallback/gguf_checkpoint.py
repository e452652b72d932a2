"""A GGUF file as a checkpoint."""

import logging
import math
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from gguf import GGML_QUANT_SIZES
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from tokenport_server.errors import MemoryShortage, StartupError, one_line
from tokenport_server.fallback.checkpoint import Checkpoint
from tokenport_server.files.gguf import StoredTensor, read_gguf
from tokenport_server.hardware import format_bytes, free_memory
from tokenport_server.weights.gguf.blocks import FLOATS, has_codes, held_bits
from tokenport_server.weights.gguf.config import ARCHITECTURES, read_config
from tokenport_server.weights.gguf.source import gguf_source
from tokenport_server.weights.quantized.quantization import Quantization
from tokenport_server.weights.source import Source

_log = logging.getLogger(__name__)

_OTHER_ENGINE = "--engine llama.cpp"


class GgufCheckpoint(Checkpoint):
    """The fused decoder's families keep their weights packed. transformers reads the others, and widens them."""

    def __init__(self, path: str, *, trust_remote_code: bool = False, **settings: Any) -> None:
        for name in ("quantize", "device_map", "random_weights"):
            if settings.get(name):
                raise StartupError(f"--{name.replace('_', '-')} does not go with a GGUF file. Leave it out.")
        self._file = read_gguf(Path(path))
        self._is_ours = self._file.architecture in ARCHITECTURES
        super().__init__(path, **settings)
        try:
            if self._is_ours:
                self._source = gguf_source(self._file, self.outline)
        except ValueError as error:
            raise self._refusal(error) from error
        kinds = Counter[Any]()
        for tensor in self._file.tensors.values():
            kinds[tensor.type] += math.prod(tensor.shape)
        kind = kinds.most_common(1)[0][0]
        self.config.dtype = FLOATS.get(kind, torch.bfloat16)
        if self._is_ours and kind not in FLOATS:
            weights, size = GGML_QUANT_SIZES[kind]
            self.quantization = Quantization(kind.name, 8 * size // weights)
        if not self._is_ours:
            self.fastest_runner = "paged"

    def source(self, device: torch.device, dtype: torch.dtype) -> Source:
        return self._source

    def load(self, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
        self.check_room(device, dtype)
        return (self._filled if self._is_ours else self._read_weights)(device, dtype).requires_grad_(False)

    def check_room(self, device: torch.device, dtype: torch.dtype, *, fused: bool = False) -> None:
        tensors = self._file.tensors.values()
        stored, held = (
            sum(tensor.nbytes for tensor in tensors),
            sum(self._held(t, device, dtype, fused) for t in tensors),
        )
        sizes = f"{format_bytes(held)}, {held / stored:.2f} times their {format_bytes(stored)} in the file"
        if held > (free := free_memory(device)):
            raise MemoryShortage(
                f"Too little memory: the weights take {sizes}, and {device} has {format_bytes(free)} free. "
                f"Free some, serve a smaller file, or give {_OTHER_ENGINE}."
            )
        if held > 1.01 * stored:
            _log.warning(f"The weights are widened to {sizes}. {_OTHER_ENGINE} runs them as they are.")

    def _held(self, tensor: StoredTensor, device: torch.device, dtype: torch.dtype, fused: bool) -> int:
        """A tensor's bytes in memory. Only the fused decoder keeps a stack of experts packed."""
        packed = self._is_ours and has_codes(tensor) and (fused or len(tensor.shape) == 2)
        bits = held_bits(tensor.type, fused and device.type == "cpu") if packed else 8 * dtype.itemsize
        return int(math.prod(tensor.shape) * bits / 8)

    def _read_config(self) -> PreTrainedConfig:
        file = self._file
        file.require("tokenizer.ggml.tokens")
        try:
            if unknown := {tensor.type_id for tensor in file.tensors.values()} - set(GGML_QUANT_SIZES):
                raise ValueError(f"it has the unknown quantization type {min(unknown)}")
            return read_config(file)
        except ValueError as error:
            raise self._refusal(error) from error

    def _from_pretrained(self, device: torch.device, dtype: torch.dtype) -> tuple[PreTrainedModel, dict[str, Any]]:
        path = self._file.path
        return AutoModelForCausalLM.from_pretrained(
            path.parent,
            gguf_file=str(path),
            device_map=device,
            output_loading_info=True,
            use_kernels=False,
            **self._settings(dtype),
        )

    def _refusal(self, error: ValueError) -> StartupError:
        return StartupError(f"tokenport's engine cannot run {self._file.path}: {one_line(error)} Try {_OTHER_ENGINE}.")
