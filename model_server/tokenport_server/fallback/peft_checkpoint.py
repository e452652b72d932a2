"""A base checkpoint under one PEFT adapter of any kind, which peft merges or runs."""

import gc
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tokenport_server.errors import StartupError, one_line
from tokenport_server.fallback.checkpoint import Checkpoint
from tokenport_server.fallback.own_cache import Continuation, OwnCacheModel
from tokenport_server.fallback.quantized.linear import QuantizedLinear
from tokenport_server.files.peft_adapter import adapter_settings
from tokenport_server.hardware import is_out_of_memory
from tokenport_server.startup.probe import Disagreement, Probe
from tokenport_server.weights.lora import another_base, read_tensors

_PROBE_TOKENS = 8  # enough to show a merge that went wrong


class TunedCheckpoint(Checkpoint):
    def __init__(self, base: Checkpoint, folder: Path) -> None:
        self._base, self._folder = base, folder
        self.config, self.outline, self.parameters = base.config, base.outline, base.parameters
        self.quantization = base.quantization
        config = _read_config(folder)
        self._shapes = {key: tensor.shape for key, tensor in read_tensors(self._folder)[0].items()}
        self._virtual_tokens = config.num_virtual_tokens if config.is_prompt_learning else 0
        # These work on a call's whole input. The others only replace layers.
        self._wraps = bool(self._virtual_tokens or getattr(config, "alora_invocation_tokens", None))
        # Merging into rounded weights would round the adapter away, and replicated layers share their weights.
        self._merges = not (self._wraps or self.quantization or getattr(config, "layer_replication", None))
        self.fastest_way = "per-sequence" if self._wraps else "fused" if self._merges else "paged"

    @property
    def max_positions(self) -> int | None:
        limit = self._base.max_positions
        return limit and limit - self._virtual_tokens

    def load(self, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
        self._base.sliced_onto = self.sliced_onto
        base = self._base.load(device, dtype)
        with warnings.catch_warnings(action="ignore"), torch.no_grad():  # peft's advice is about training
            tuned = self._attach(base).eval().requires_grad_(False)
            if self._wraps:
                return _WholeInput(tuned, keeps_cache=bool(self._virtual_tokens))
            if not self._merges:
                return base
            probe = Probe(base, _PROBE_TOKENS)
            try:
                _untie(base)
                base = tuned.merge_and_unload().requires_grad_(False)
                probe.check(OwnCacheModel(base, Continuation.REREAD).run_spans)
                return base
            except (
                AttributeError,
                NotImplementedError,
                TypeError,
                ValueError,
                Disagreement,
            ):  # how peft refuses, or errs
                self._merges = False
        del base, tuned
        gc.collect()
        return self.load(device, dtype)

    def _attach(self, base: PreTrainedModel) -> Any:
        from peft import MODEL_TYPE_TO_PEFT_MODEL_MAPPING, NoMatchingPeftModuleError

        self._resize(base)
        config = _read_config(self._folder)  # peft writes to it
        _teach_packed_layers(base, config)
        try:
            tuned = MODEL_TYPE_TO_PEFT_MODEL_MAPPING["CAUSAL_LM"](base, config)
            report = tuned.load_adapter(str(self._folder), "default", torch_device="cpu", strict_adapter_check="ignore")
        except Exception as error:
            if is_out_of_memory(error):
                raise
            if isinstance(error, NoMatchingPeftModuleError):
                raise another_base(self._folder, "this one has none of the layers that it targets") from error
            if "size mismatch for " in str(error):
                key = str(error).partition("size mismatch for ")[2].partition(":")[0]
                raise another_base(self._folder, f"its {key} has another shape") from error
            raise StartupError(f"peft cannot load the adapter in {self._folder}: {one_line(error)}") from error
        if report.unexpected_keys:
            raise another_base(self._folder, f"this one has no place for its {report.unexpected_keys[0]}")
        if report.missing_keys:
            raise another_base(self._folder, f"it has nothing for this one's {report.missing_keys[0]}")
        return tuned

    def _resize(self, base: PreTrainedModel) -> None:
        """An adapter with added tokens holds an embedding or a head of the new size."""
        ends = base.get_input_embeddings(), base.get_output_embeddings()
        names = [name for name, module in base.named_modules() if module in ends]
        endings = tuple(f"{name}.{part}" for name in names for part in ("weight", "base_layer.weight"))
        before = ends[0].num_embeddings
        rows = next((shape[0] for key, shape in self._shapes.items() if key.endswith(endings)), before)
        if rows != before:
            base.resize_token_embeddings(rows, mean_resizing=False)
            for end in base.get_input_embeddings(), base.get_output_embeddings():
                end.weight[before:] = end.weight[:before].mean(0)  # not random, in case only one of them was saved


def _read_config(folder: Path) -> Any:
    from peft import PeftConfig, PeftType

    settings = adapter_settings(folder)
    if settings["peft_type"] not in PeftType.__members__:
        raise StartupError(f"The adapter in {folder} is a {settings['peft_type']}. A newer peft may know that kind.")
    if settings.get("task_type") not in (None, "CAUSAL_LM"):
        raise StartupError(f"The adapter in {folder} is for {settings['task_type']}. Only CAUSAL_LM ones are served.")
    try:
        with warnings.catch_warnings(action="ignore"):
            return PeftConfig.from_peft_type(**settings | {"inference_mode": True})
    except Exception as error:
        raise StartupError(f"The adapter_config.json in {folder} cannot be used: {one_line(error)}") from error


def _teach_packed_layers(base: nn.Module, config: Any) -> None:
    from peft.tuners import lora

    for module in base.modules():
        if isinstance(module, QuantizedLinear) and isinstance(config, lora.LoraConfig):
            config._register_custom_module({QuantizedLinear: lora.Linear})
            module.qweight = torch.empty(0, device=module.codes.device)  # where peft looks for a layer's device


def _untie(base: PreTrainedModel) -> None:
    """Or merging into the embedding would change a tied head as well, and the other way round."""
    embedding, head = base.get_input_embeddings(), base.get_output_embeddings()
    if not (isinstance(embedding, nn.Embedding) and isinstance(head, nn.Linear)):
        shared = {weight.data_ptr() for weight in embedding.parameters()}
        for layer in head.modules():
            if isinstance(layer, nn.Linear) and layer.weight.data_ptr() in shared:
                layer.weight = nn.Parameter(layer.weight.clone(), requires_grad=False)


class _WholeInput(nn.Module):
    """Looks like a plain model to the per-sequence way. Virtual tokens go in with the first chunk, and stay cached."""

    def __init__(self, tuned: Any, keeps_cache: bool) -> None:
        super().__init__()
        self._tuned, self._keeps_cache = tuned, keeps_cache
        self.config, self.device, self.dtype = tuned.config, tuned.device, tuned.dtype

    def forward(self, input_ids: Tensor, use_cache: bool, cache: Any = None) -> Any:
        if cache is not None:
            return self._tuned.get_base_model()(input_ids=input_ids, use_cache=True, cache=cache)
        output = self._tuned(input_ids=input_ids, use_cache=use_cache and self._keeps_cache)
        output.logits = output.logits[:, -input_ids.shape[1] :]
        return output
