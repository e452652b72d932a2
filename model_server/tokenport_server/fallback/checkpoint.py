"""A model's folder: what its config says, and its weights as a source or as a transformers model."""

import copy
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)

from tokenport_server.decoder.families.table import WRAPPERS
from tokenport_server.errors import MemoryShortage, StartupError, is_out_of_memory, one_line
from tokenport_server.fallback.filling import empty_model, fill
from tokenport_server.fallback.quantized.placing import PackedFiles, round_layers, spread, weight_bytes
from tokenport_server.hardware import format_bytes, free_memory, total_memory
from tokenport_server.options import RunnerName
from tokenport_server.weights.quantized import mxfp4
from tokenport_server.weights.quantized.bitsandbytes import configure, keep_odd_layers_plain
from tokenport_server.weights.quantized.quantization import Quantization
from tokenport_server.weights.quantized.table import check_device, choose_quantization, take_settings
from tokenport_server.weights.saved import saved_source
from tokenport_server.weights.source import Source, held_source, random_source

_log = logging.getLogger(__name__)


class Checkpoint:
    """Opening one reads only its config. Whatever is wrong with the folder is a StartupError."""

    quantization: Quantization | None = None
    fastest_runner: RunnerName = "fused"
    _path = "The model"
    _attn_implementation: str | None = None
    _device_map: str | None = None
    _has_odd_experts = False

    def __init__(
        self,
        path: str,
        *,
        trust_remote_code: bool = False,
        random_weights: bool = False,
        quantize: str | None = None,
        attn_implementation: str | None = None,
        device_map: str | None = None,
    ) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._path = path
        self._trust_remote_code = trust_remote_code
        self._random_weights = random_weights
        self._device_map = device_map
        try:
            self.config = self._read_config()
            saved = take_settings(self.config, Path(path))
            self.quantization = choose_quantization(None if random_weights else saved, quantize, path)
            # The modules without their weights: enough to size the model and to see how it can run.
            self.outline = self._build(torch.device("meta"), torch.float32)
        except StartupError:
            raise
        except Exception as error:
            raise StartupError(f"The config.json in {path} cannot be used: {one_line(error)}") from error
        self.parameters = self.outline.num_parameters()
        self._has_odd_experts = _has_odd_experts(self.outline)
        if random_weights and self.quantization and self.quantization.bitsandbytes:
            raise StartupError("--random-weights goes with --quantize q8, q4 or fp8 only.")
        if attn_implementation:
            self._choose_attention(attn_implementation)

    @property
    def dtype(self) -> torch.dtype:
        saved = self.config.dtype or self.config.get_text_config().dtype
        return saved if saved in (torch.bfloat16, torch.float16) else torch.float32

    @property
    def max_positions(self) -> int | None:
        """None where the architecture has no limit, as with ALiBi and state-space models."""
        text = self.config.get_text_config()
        limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
        rope = getattr(text, "rope_parameters", None) or {}
        if limit and rope.get("rope_type") == "yarn" and rope.get("factor"):
            # Qwen has its users add this scaling to a config and leave the old limit in place.
            return max(limit, int(rope["factor"] * rope["original_max_position_embeddings"]))
        if limit and rope.get("rope_type") == "dynamic":  # there, the limit is the length at which scaling starts
            return int(limit * max(rope.get("factor") or 1, 1))
        return limit if limit and limit > 0 else None

    def source(self, device: torch.device, dtype: torch.dtype) -> Source:
        """The text model's tensors, for the fused decoder. Those that no file has are made on `device`."""
        if self._random_weights:
            tied = self.outline.all_tied_weights_keys  # a published checkpoint has such a tensor once
            shapes = {name: each for name, each in self.outline.state_dict().items() if name not in tied}
            return random_source(shapes, device, dtype)
        with self._reading():
            return saved_source(Path(self._path), self.quantization)

    def load(self, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
        quantization = self.quantization
        self.check_room(device, dtype)
        # Where we place the layers ourselves, the weights wait in their mapped files, and go over as they are packed.
        ours = quantization is not None and not quantization.bitsandbytes
        if self._random_weights:
            torch.manual_seed(0)
            model = self._build(device, dtype).eval()
        elif quantization and quantization.name == mxfp4.NAME:
            model = self._filled(torch.device("cpu") if self._device_map else device, dtype)
        else:
            model = self._read_weights(device, dtype)
        if quantization and quantization.round:
            round_layers(model, quantization, torch.device("cpu") if self._device_map else device)
        if quantization and quantization.bitsandbytes:
            keep_odd_layers_plain(model)
        if ours:
            model = spread(model) if self._device_map else model.to(device)
        return model.requires_grad_(False)

    def lacks(self, absent: list[str]) -> StartupError:
        return StartupError(
            f"{self._path} lacks {len(absent)} of the weights that its config describes, such as {absent[0]}. "
            "Check that it is a whole model that generates text."
        )

    def check_room(self, device: torch.device, dtype: torch.dtype, *, fused: bool = False) -> None:
        """Raises StartupError unless the device can hold the weights."""
        needed, free = self.parameters * dtype.itemsize, free_memory(device)
        if self.quantization:
            check_device(self.quantization, device)
            needed = weight_bytes(self.outline, self.quantization, device, dtype, fused=fused)
        if self._device_map:  # every GPU, and then the host
            gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
            free = sum(map(free_memory, [*gpus, torch.device("cpu")]))
        if needed > free:
            holder = "this machine" if self._device_map else device
            advice = "or serve a smaller model" if self.quantization else "give --quantize q4, or serve a smaller model"
            could_fit = self._device_map or needed <= total_memory(device)  # or no other model need make way
            raise (MemoryShortage if could_fit else StartupError)(
                f"Too little memory: the weights take {format_bytes(needed)}, and {holder} has {format_bytes(free)} "
                f"free. Free some, {advice}."
            )

    def _choose_attention(self, name: str) -> None:
        self._attn_implementation = name
        try:
            if name == "sdpa" and self._caps_scores:
                raise ValueError("it would leave out this model's cap on attention scores")
            self._build(torch.device("meta"), self.dtype)
        except Exception as error:
            raise StartupError(f"--attn-implementation {name} cannot be used: {one_line(error)}") from error

    @property
    def _caps_scores(self) -> bool:
        """torch's fused attention, the default, leaves out such a cap without a word."""
        return bool(getattr(self.config.get_text_config(), "attn_logit_softcapping", None))

    def _read_config(self) -> PreTrainedConfig:
        file = Path(self._path) / "config.json"
        if not file.is_file():
            raise StartupError(f"{self._path} is not a model's folder: it has no config.json.")
        fields = json.loads(file.read_bytes())
        kind = fields.get("model_type")
        known = kind in transformers.CONFIG_MAPPING
        if "AutoModelForCausalLM" in fields.get("auto_map", {}):
            if self._trust_remote_code:
                return AutoConfig.from_pretrained(self._path, trust_remote_code=True)
            if not known:
                raise StartupError(f"{self._path} runs code of its own. If you trust it, give --trust-remote-code.")
        if not known:
            raise StartupError(
                f"The architecture {kind!r} is unknown to transformers {transformers.__version__}. "
                "A newer transformers may have it."
            )
        # transformers reads a config only from a file, and refuses one that an editor gave a byte order mark.
        with TemporaryDirectory() as folder:
            Path(folder, file.name).write_text(json.dumps(fields))
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if config.is_encoder_decoder or not (
            kind in WRAPPERS or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        ):
            raise StartupError(f"The architecture {kind!r} is not supported: serve a decoder-only language model.")
        return config

    def _settings(self, dtype: torch.dtype) -> dict[str, Any]:
        return {
            "config": copy.deepcopy(self.config),  # a model writes to its config
            "dtype": dtype,
            "trust_remote_code": self._trust_remote_code,
            "attn_implementation": self._attn_implementation or ("eager" if self._caps_scores else None),
            **({"experts_implementation": "eager"} if self._has_odd_experts else {}),
        }

    @property
    def _model_class(self) -> Any:
        """Some vision wrappers are not listed as language models, though they take text alone."""
        unlisted = (
            self.config.model_type in WRAPPERS and type(self.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        )
        return AutoModelForImageTextToText if unlisted else AutoModelForCausalLM

    def _merged_source(self, model: PreTrainedModel) -> Source:
        """Of a model that peft has merged an adapter into, and may have given more tokens."""
        if hasattr(model, "peft_config"):
            raise ValueError("its adapter is not merged")
        self.config = model.config
        return held_source(model.state_dict())

    def _filled(self, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
        model = empty_model(**self._settings(dtype))
        fill(model, self.source(device, dtype), device, dtype, packed=True)
        return model

    def _build(self, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
        with device:
            return self._model_class.from_config(**self._settings(dtype))

    def _from_pretrained(self, device: torch.device, dtype: torch.dtype) -> tuple[PreTrainedModel, dict[str, Any]]:
        quantization = self.quantization
        settings = self._settings(dtype) | {
            "generation_config": GenerationConfig(),  # the engine has no use for the folder's
            "output_loading_info": True,
            "ignore_mismatched_sizes": True,  # the caller names them
            "use_kernels": False,  # transformers would fetch code from the hub for a GPU, and run it
        }
        if quantization is None:
            settings["device_map"] = self._device_map or (None if device.type == "cpu" else device)
        elif quantization.bitsandbytes:
            configure(settings, quantization.bitsandbytes, dtype)
            settings["device_map"] = self._device_map or device
        elif quantization.read:
            target = torch.device("cpu") if self._device_map else device
            files = PackedFiles(Path(self._path), quantization.read, self.outline, target, dtype)
            settings["config"] = copy.deepcopy(self.outline.config)  # only the text's, where the model is only that
            model, report = type(self.outline).from_pretrained(None, state_dict=files.tensors, **settings)
            if not report["mismatched_keys"]:
                files.place_layers(model)
            return model, report
        return self._model_class.from_pretrained(self._path, **settings)

    def _read_weights(self, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
        with self._reading():
            model, report = self._from_pretrained(device, dtype)
        # transformers fills these with random numbers, and carries on.
        if absent := sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]):
            raise self.lacks(absent)
        if unused := sorted(report["unexpected_keys"]):
            _log.warning(
                f"{len(unused)} of the tensors in {self._path} have no place in its model, such as {unused[0]}."
            )
        return model

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                raise
            damaged = isinstance(error, SafetensorError | FileNotFoundError)
            advice = " A file is missing or cut short: download the model again." if damaged else ""
            raise StartupError(f"The weights in {self._path} cannot be loaded: {one_line(error)}{advice}") from error


def _has_odd_experts(outline: PreTrainedModel) -> bool:
    """transformers multiplies experts with torch's grouped_mm, which takes only rows that are multiples of 16 bytes."""
    stacks = (weight for name, weight in outline.named_parameters() if ".experts." in name and weight.ndim == 3)
    return any(size % 8 for stack in stacks for size in stack.shape[1:])
