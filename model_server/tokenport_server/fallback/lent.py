"""A model that its owner has already loaded, and wants back as it was."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from tokenport_server.fallback.checkpoint import Checkpoint
from tokenport_server.fallback.peft_checkpoint import merge_check
from tokenport_server.weights.source import Source, held_source

# Where torch.compile, DistributedDataParallel, and wrappers such as PEFT's and GPTQModel's keep their model.
_INNER = ("_orig_mod", "module", "model")
_MOST_WRAPPERS = 8


def unwrap(holder: Any) -> PreTrainedModel:
    """The transformers model in `holder`. PEFT's layers are inside it. Raises TypeError."""
    model = holder
    for _ in range(_MOST_WRAPPERS):
        settings = getattr(model, "active_peft_config", None)
        if getattr(settings, "is_prompt_learning", False) or getattr(settings, "alora_invocation_tokens", None):
            raise TypeError("This kind of PEFT adapter changes the prompt, so it cannot be served. Use a LoRA.")
        if isinstance(model, PreTrainedModel):
            if not model.can_generate() or model.config.is_encoder_decoder:
                raise TypeError(f"A {type(model).__name__} cannot be served: give a decoder-only language model.")
            return model
        model = next((getattr(model, name) for name in _INNER if hasattr(model, name)), None)
    raise TypeError(f"A {type(holder).__name__} is not a loaded transformers model, and holds none as `.model`.")


class LentCheckpoint(Checkpoint):
    """Gives the engine the model itself, or with `copied` a copy of its weights. Use it only inside `loan`."""

    def __init__(self, model: PreTrainedModel, *, copied: bool) -> None:
        self.outline = model
        self.config = model.config
        self.parameters = model.num_parameters()
        self.copied = copied
        self._undo = ExitStack()

    @contextmanager
    def loan(self) -> Iterator[None]:
        threads = torch.get_num_threads()
        try:
            with self._undo:
                yield
        finally:
            torch.set_num_threads(threads)

    def source(self, device: torch.device, dtype: torch.dtype) -> Source:
        if hasattr(self.outline, "peft_config"):
            return self._merged_source(self.load(device, dtype))
        return held_source(self.outline.state_dict())

    def load(self, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
        self._undo.close()  # a runner that was tried before has swapped the attention
        if self.copied:
            with suppress(AttributeError, NotImplementedError, ValueError):  # how a merge goes wrong
                return _merged(self._copy(dtype))
            return self._copy(dtype)
        self._undo.enter_context(_for_inference(self.outline))
        return self.outline

    def _copy(self, dtype: torch.dtype) -> PreTrainedModel:
        model = copy.deepcopy(self.outline).eval().requires_grad_(False)
        return model.float() if dtype == torch.float32 else model


@contextmanager
def _for_inference(model: PreTrainedModel) -> Iterator[None]:
    """Afterwards every module and config has the attributes that it had."""
    modules = list(model.modules())
    configs = {id(c): c for module in modules if isinstance(c := getattr(module, "config", None), PreTrainedConfig)}
    attributes = [(part, dict(vars(part))) for part in (*modules, *configs.values())]
    tables = [(table, dict(table)) for module in modules for table in (module._buffers, module._parameters)]
    try:
        model.eval()
        for module in modules:
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = False  # or bitsandbytes repacks weights in a form that cannot train
        if "_original_forward" in vars(model):
            model.forward = model._original_forward  # without the mixed precision that a Trainer leaves on
        yield
    finally:
        for table, saved in (*((vars(part), saved) for part, saved in attributes), *tables):
            table.update(saved)
            for added in table.keys() - saved.keys():
                del table[added]


def _merged(model: PreTrainedModel) -> PreTrainedModel:
    """Fold PEFT's layers into plain ones, which are all that the fused decoder reads."""
    if not hasattr(model, "peft_config"):
        return model
    merged_well = merge_check(model)
    for name, module in reversed(list(model.named_modules())):
        if hasattr(module, "get_base_layer") and hasattr(module, "merge"):
            if not module.disable_adapters:
                module.merge()
            model.set_submodule(name, module.get_base_layer())
        elif hasattr(module, "original_module") and hasattr(module, "unload_and_optionally_merge_module"):
            model.set_submodule(name, module.unload_and_optionally_merge_module(True, False, None))
    del model.peft_config
    if not merged_well(model):
        raise ValueError("merging its adapter changes its logits")
    return model
