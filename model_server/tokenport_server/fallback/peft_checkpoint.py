"""A base checkpoint under one PEFT adapter of any kind, which peft merges or runs."""

import gc
import re
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tokenport_server.errors import StartupError, is_out_of_memory, one_line
from tokenport_server.fallback.checkpoint import Checkpoint
from tokenport_server.fallback.quantized.linear import QuantizedLinear
from tokenport_server.files.locating import ADAPTER_WEIGHTS
from tokenport_server.files.peft_adapter import adapter_settings
from tokenport_server.files.wrapper_names import WrapperNames
from tokenport_server.hardware import choose_device, free_memory
from tokenport_server.options import EngineOptions
from tokenport_server.weights.lora import another_base, read_tensors
from tokenport_server.weights.source import Source

_PROBE_TOKENS = 8  # enough to show a merge that went wrong
_MERGE_ERROR = 1e-4  # of the logits: more than float32's rounding, and less than what light training changes
_WEIGHTS_SHARE = 0.7  # of the free memory, which float32 weights may take


class PeftCheckpoint(Checkpoint):
    """Light training moves a weight by less than a 16-bit float's step, so an adapter is merged only in float32."""

    def __init__(self, base: Checkpoint, folder: Path, options: EngineOptions) -> None:
        self._base, self._folder = base, folder
        self.config, self.outline, self.parameters = base.config, base.outline, base.parameters
        self.quantization = base.quantization
        config = _read_config(folder)
        self.served_dtype = options.dtype or ("float32" if _can_widen(base, options) else None)
        self._virtual_tokens = config.num_virtual_tokens if config.is_prompt_learning else 0
        # These work on a call's whole input. The others only replace layers.
        self._wraps = bool(self._virtual_tokens or getattr(config, "alora_invocation_tokens", None))
        exact = self.served_dtype == "float32" and not self.quantization
        # Replicated layers share their weights.
        self._merges = exact and not (self._wraps or getattr(config, "layer_replication", None))
        self.fastest_runner = "per-sequence" if self._wraps else "fused" if self._merges else "paged"

    @property
    def max_positions(self) -> int | None:
        limit = self._base.max_positions
        return limit and limit - self._virtual_tokens

    def check_room(self, device: torch.device, dtype: torch.dtype, *, fused: bool = False) -> None:
        self._base.check_room(device, dtype, fused=fused)

    def source(self, device: torch.device, dtype: torch.dtype) -> Source:
        return self._merged_source(self.load(torch.device("cpu"), dtype))

    def load(self, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
        base = self._base.load(device, dtype)
        with warnings.catch_warnings(action="ignore"), torch.no_grad():  # peft's advice is about training
            tuned = self._attach(base).eval().requires_grad_(False)
            if self._wraps:
                return _WholeInput(tuned, keeps_cache=bool(self._virtual_tokens))
            if not self._merges:
                return base
            merged_well = merge_check(base)
            with suppress(AttributeError, NotImplementedError, TypeError, ValueError):  # how peft refuses, or errs
                _untie(base)
                base = tuned.merge_and_unload().requires_grad_(False)
                if merged_well(base):
                    return base
        self._merges = False
        del base, tuned
        gc.collect()
        return self.load(device, dtype)

    def _attach(self, base: PreTrainedModel) -> Any:
        from peft import MODEL_TYPE_TO_PEFT_MODEL_MAPPING, NoMatchingPeftModuleError

        config = _read_config(self._folder)  # peft writes to it
        tensors = _fit_names(base, config, read_tensors(self._folder)[0])
        _resize(base, config, tensors)
        _teach_packed_layers(base, config)
        try:
            tuned = MODEL_TYPE_TO_PEFT_MODEL_MAPPING["CAUSAL_LM"](base, config)
            _widen_trained_modules(tuned)
            with TemporaryDirectory() as folder:  # peft checks an adapter's keys only as it reads a folder
                torch.save(tensors, Path(folder, ADAPTER_WEIGHTS[1]))
                report = tuned.load_adapter(folder, "default", torch_device="cpu", strict_adapter_check="ignore")
        except Exception as error:
            if is_out_of_memory(error):
                raise
            if isinstance(error, NoMatchingPeftModuleError):
                raise another_base(self._folder, "this one has none of the layers that it targets") from error
            if "size mismatch for " in str(error):
                key = str(error).partition("size mismatch for ")[2].partition(":")[0]
                raise another_base(self._folder, f"its {key} has another shape") from error
            raise StartupError(f"peft cannot load the adapter in {self._folder}: {one_line(error)}") from error
        if unused := _unused(report.unexpected_keys, tensors):
            raise another_base(self._folder, f"this one has no place for its {unused[0]}")
        if report.missing_keys:
            raise another_base(self._folder, f"it has nothing for this one's {report.missing_keys[0]}")
        return tuned


def merge_check(model: PreTrainedModel) -> Callable[[PreTrainedModel], bool]:
    """Says whether a model in float32 still gives the logits that this one gives now, before its adapter is merged."""
    # Tokens from all parts of the vocabulary, and the last one, which may have been added.
    tokens = torch.linspace(0, model.config.get_text_config().vocab_size - 1, _PROBE_TOKENS, device=model.device)

    @torch.no_grad()
    def logits(of: PreTrainedModel) -> Tensor:
        values = of(input_ids=tokens.long()[None], use_cache=False).logits.clamp(min=-1e3)  # some rule tokens out
        return values - values.mean(-1, keepdim=True)

    expected = logits(model)
    return lambda merged: bool((logits(merged) - expected).norm() <= _MERGE_ERROR * expected.norm())


def _can_widen(base: Checkpoint, options: EngineOptions) -> bool:
    if base.quantization or options.device_map:
        return False
    # Ranks run only a merged adapter.
    return options.tensor_parallel > 1 or base.parameters * 4 < _WEIGHTS_SHARE * free_memory(
        choose_device(options.device)
    )


def _unused(unread: list[str], tensors: dict[str, Tensor]) -> list[str]:
    """With added tokens, peft saves a trained embedding or head twice, and reads only one of the copies."""
    read = [tensor for key, tensor in tensors.items() if key not in unread]
    return [key for key in unread if key not in tensors or not any(map(tensors[key].equal, read))]


def _fit_names(base: nn.Module, config: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Give an adapter that was trained on another class of the same model the base's names, in `config` too."""
    from peft.tuners.tuners_utils import check_target_module_exists
    from peft.utils.other import get_pattern_key

    modules = [name for name, _ in base.named_modules()]
    wrapper = WrapperNames(tensors, modules)
    if config.is_prompt_learning or not wrapper.differ:
        return tensors
    trained_as = {name: theirs for name in modules if (theirs := wrapper.in_adapter(name))}

    def matching(endings: Iterable[str] | str) -> list[str]:
        patterns = [endings] if isinstance(endings, str) else [f".*{re.escape(ending)}" for ending in endings]
        return [name for name, theirs in trained_as.items() if any(re.fullmatch(each, theirs) for each in patterns)]

    # Each field may hold patterns over the other names, so each becomes a list of the modules that it chose.
    fields: dict[str, Any] = {}
    if getattr(config, "target_modules", None):
        targets = {name for name, theirs in trained_as.items() if check_target_module_exists(config, theirs)}
        fields |= {"target_modules": targets, "exclude_modules": None, "layers_to_transform": None}
        if forward := getattr(config, "feedforward_modules", None):
            fields["feedforward_modules"] = targets.intersection(matching(forward))
    if saved := getattr(config, "modules_to_save", None):
        fields["modules_to_save"] = matching(saved)
    for field in "rank_pattern", "alpha_pattern":
        if values := getattr(config, field, None):
            keys = {name: get_pattern_key(values, theirs) for name, theirs in trained_as.items()}
            fields[field] = {name: values[key] for name, key in keys.items() if key in values}
    vars(config).update({field: value for field, value in fields.items() if hasattr(config, field)})
    return {renamed: tensor for key, tensor in tensors.items() if (renamed := wrapper.key_in_base(key))}


def _resize(base: PreTrainedModel, config: Any, tensors: dict[str, Tensor]) -> None:
    """An adapter with added tokens holds an embedding or a head of the new size, or only the rows that it trained."""
    ends = base.get_input_embeddings(), base.get_output_embeddings()
    names = "|".join(re.escape(name) for name, module in base.named_modules() if module in ends)
    whole = re.compile(rf"base_model\.model\.({names})\.(token_adapter\.)?(base_layer\.)?weight")
    trained = getattr(config, "trainable_token_indices", None) or getattr(config, "token_indices", None) or []
    trained = [token for tokens in trained.values() for token in tokens] if isinstance(trained, dict) else trained
    before = ends[0].num_embeddings
    needed = max(before, max(trained, default=0) + 1)
    rows = next((len(tensor) for key, tensor in tensors.items() if whole.fullmatch(key)), needed)
    if rows != before:
        base.resize_token_embeddings(rows, mean_resizing=False)
        for end in base.get_input_embeddings(), base.get_output_embeddings():
            end.weight[before:] = end.weight[:before].mean(0)  # not random, in case only one of them was saved


def _widen_trained_modules(tuned: nn.Module) -> None:
    """peft keeps its own layers in float32, but would round a saved module or a trained bias to the base's dtype."""
    from peft import get_peft_model_state_dict

    trained = {tensor.data_ptr() for tensor in get_peft_model_state_dict(tuned, save_embedding_layers=False).values()}
    for module in tuned.modules():
        own = list(module.parameters(recurse=False))
        narrow = [weight for weight in own if weight.data_ptr() in trained and weight.dtype.itemsize == 2]
        is_plain = not (next(module.children(), None) or isinstance(module, QuantizedLinear | nn.ParameterDict))
        if narrow and is_plain and all(weight.is_floating_point() for weight in own):
            module.register_forward_pre_hook(_widen_inputs)
            module.register_forward_hook(partial(_narrow_output, narrow[0].dtype))
            module.float()


def _widen_inputs(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(part.float() if isinstance(part, Tensor) and part.is_floating_point() else part for part in inputs)


def _narrow_output(dtype: torch.dtype, _: nn.Module, __: Any, output: Any) -> Any:
    return output.to(dtype) if isinstance(output, Tensor) else output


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
    """A plain model to the per-sequence runner. Virtual tokens go in with the first chunk, and stay cached."""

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
