"""A model's folder: what its config says, and its weights as a transformers model."""

import copy
import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedConfig, PreTrainedModel

from tokenport_server.errors import StartupError
from tokenport_server.models.hardware import format_bytes, free_memory, is_out_of_memory


class Checkpoint:
    """Opening one reads only its config. Whatever is wrong with the folder is a StartupError."""

    def __init__(self, path: str, *, trust_remote_code: bool = False, random_weights: bool = False) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._path = path
        self._trust_remote_code = trust_remote_code
        self._random_weights = random_weights
        try:
            self.config = self._read_config()
            # The modules without their weights: enough to size the model and to see how it can run.
            self.outline = self._build(torch.device("meta"), torch.float32)
        except StartupError:
            raise
        except Exception as error:
            raise StartupError(f"The config.json in {path} cannot be used: {one_line(error)}") from error
        self.parameters = self.outline.num_parameters()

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
        return limit if limit and limit > 0 else None

    def load(self, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
        needed, free = self.parameters * dtype.itemsize, free_memory(device)
        if needed > free:
            raise StartupError(
                f"Too little memory: the weights take {format_bytes(needed)}, and {device} has {format_bytes(free)} "
                "free. Free some, or serve a smaller model."
            )
        if self._random_weights:
            torch.manual_seed(0)
            return self._build(device, dtype).eval().requires_grad_(False)
        return self._read_weights(device, dtype).requires_grad_(False)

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
        if config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise StartupError(f"The architecture {kind!r} is not supported: serve a decoder-only language model.")
        return config

    def _settings(self, dtype: torch.dtype) -> dict[str, Any]:
        # torch's fused attention, the default, leaves out the cap on scores without a word.
        caps_scores = getattr(self.config.get_text_config(), "attn_logit_softcapping", None)
        return {
            "config": copy.deepcopy(self.config),  # a model writes to its config
            "dtype": dtype,
            "trust_remote_code": self._trust_remote_code,
            "attn_implementation": "eager" if caps_scores else None,
        }

    def _build(self, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
        with device:
            return AutoModelForCausalLM.from_config(**self._settings(dtype))

    def _read_weights(self, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
        try:
            model, report = AutoModelForCausalLM.from_pretrained(
                self._path,
                device_map=None if device.type == "cpu" else device,
                generation_config=GenerationConfig(),  # the engine has no use for the folder's
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # they are named below
                **self._settings(dtype),
            )
        except Exception as error:
            if is_out_of_memory(error):
                raise
            damaged = isinstance(error, SafetensorError | FileNotFoundError)
            advice = " A file is missing or cut short: download the model again." if damaged else ""
            raise StartupError(f"The weights in {self._path} cannot be loaded: {one_line(error)}{advice}") from error
        # transformers fills these with random numbers, and carries on.
        if absent := sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]):
            raise StartupError(
                f"{self._path} lacks {len(absent)} of the weights that its config describes, such as {absent[0]}. "
                "Check that it is a whole model that generates text."
            )
        return model


def one_line(error: Exception) -> str:
    return (" ".join(str(error).split())[:300].rstrip(".") or type(error).__name__) + "."
