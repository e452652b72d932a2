"""Reading a LoRA that is to share a batch with its base and with others."""

import hashlib
import io
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.torch
import torch
from torch import Tensor, nn

from tokenport_server.errors import StartupError, one_line
from tokenport_server.files.peft_adapter import adapter_settings, adapter_weights_file
from tokenport_server.files.wrapper_names import WrapperNames

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Shapes = Mapping[str, tuple[int, int]]  # the outputs and inputs of a model's linear layers, by their names

# Fields of adapter_config.json that make an adapter more than a low-rank term on each of some linear layers.
_UNBATCHABLE = (
    "use_dora",
    "modules_to_save",
    "trainable_token_indices",
    "lora_bias",
    "target_parameters",
    "layer_replication",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
)
_BASE_CHANGING_INITS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")


@dataclass(frozen=True)
class LowRank:
    """Adds x @ a.T @ b.T to a linear layer's outputs. The adapter's scaling is already in `b`."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank], in the dtype of `a`


@dataclass(frozen=True)
class Lora:
    digest: str  # of the very bytes that were read, so a file that changes meanwhile cannot borrow a cached prefix
    terms: dict[str, LowRank]  # by the name of their layer, in float32


def linear_shapes(model: "PreTrainedModel") -> Shapes:
    """The layers that a batched LoRA can change: all linear ones but the head."""
    from transformers.pytorch_utils import Conv1D

    shapes = {}
    for name, module in model.named_modules():
        if isinstance(module, Conv1D):
            shapes[name] = module.nf, module.nx
        elif isinstance(module, nn.Linear) and module is not model.get_output_embeddings():
            shapes[name] = module.out_features, module.in_features
    return shapes


def read_tensors(folder: Path) -> tuple[dict[str, Tensor], str]:
    """An adapter's tensors, and the digest of their file."""
    file = adapter_weights_file(folder)
    try:
        data = file.read_bytes()
        if file.suffix == ".safetensors":
            tensors = safetensors.torch.load(data)
        else:
            tensors = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception as error:  # each format fails in its own ways
        raise StartupError(f"{file} is damaged or cut short: {one_line(error)} Save or download it again.") from error
    return tensors, hashlib.sha256(data).hexdigest()


def read_lora(folder: Path, shapes: Shapes) -> Lora:
    """Raises StartupError unless the adapter is a plain LoRA for a base with these layers."""
    settings = adapter_settings(folder)
    _check_settings(folder, settings)
    tensors, file_digest = read_tensors(folder)
    wrapper = WrapperNames(tensors, shapes)
    names = _layer_names(folder, [key for key in tensors if wrapper.key_in_base(key)])
    try:
        expected = _targets(settings, filter(None, map(wrapper.in_adapter, shapes)))
        scalings = [_scaling(settings, name) for name in names]
    except (ArithmeticError, KeyError, TypeError, ValueError, re.error) as error:
        raise StartupError(f"The adapter_config.json in {folder} cannot be used: {one_line(error)}") from error

    terms = {}
    for name, (rank, scaling) in zip(names, scalings, strict=True):
        a, b = (tensors.get(f"base_model.model.{name}.lora_{factor}.weight") for factor in "AB")
        if a is None or b is None or a.shape[:1] != (rank,) or b.shape[1:] != (rank,):
            raise StartupError(f"The adapter in {folder} lacks the factors of rank {rank} that {name} should have.")
        if (layer := wrapper.in_base(name)) is None or layer not in shapes:
            raise another_base(folder, f"this one has no linear layer {name}")
        if (size := (len(b), *a.shape[1:])) != shapes[layer]:
            raise another_base(folder, f"its {name} has the shape {size}, and this one's has {shapes[layer]}")
        if not (a.isfinite().all() and b.isfinite().all()):
            raise StartupError(f"The adapter in {folder} has weights that are NaN or infinite, in {name}.")
        terms[layer] = LowRank(a.float(), b.float() * scaling)
    if missing := [name for name in expected if name not in names]:
        raise another_base(folder, f"it has nothing for this one's {missing[0]}")
    return Lora(hashlib.sha256(f"{file_digest}{scalings}".encode()).hexdigest(), terms)


def another_base(folder: Path, evidence: str) -> StartupError:
    named = adapter_settings(folder).get("base_model_name_or_path")
    advice = f"Serve it over the one that it was trained on{f', {named}' if named else ''}."
    return StartupError(f"The adapter in {folder} is for another base model: {evidence}. {advice}")


def _unbatchable(folder: Path, cause: str) -> StartupError:
    return StartupError(f"The adapter in {folder} cannot share a batch, since {cause}. Serve its folder as the model.")


def _check_settings(folder: Path, settings: Mapping[str, Any]) -> None:
    if settings["peft_type"] != "LORA":
        raise _unbatchable(folder, f"it is {settings['peft_type']} and not LORA")
    if settings.get("task_type") not in (None, "CAUSAL_LM"):
        raise StartupError(f"The adapter in {folder} is for {settings['task_type']}. Only CAUSAL_LM ones are served.")
    for field in _UNBATCHABLE:
        if settings.get(field):
            raise _unbatchable(folder, f"it has {field}")
    if settings.get("bias", "none") != "none":
        raise _unbatchable(folder, "it has a trained bias")
    if (init := str(settings.get("init_lora_weights"))).lower().startswith(_BASE_CHANGING_INITS):
        raise _unbatchable(folder, f"its init_lora_weights, {init}, changes the base's weights")


def _layer_names(folder: Path, keys: Iterable[str]) -> list[str]:
    names = set()
    for key in keys:
        if "lm_head" in key or "embed_out" in key or "lora_embedding" in key:
            raise _unbatchable(folder, f"it changes the embedding or the head ({key})")
        if not (match := _FACTOR.fullmatch(key)):
            raise _unbatchable(folder, f"it holds {key}, which is no LoRA factor")
        names.add(match[1])
    if not names:
        raise StartupError(f"The adapter in {folder} holds no weights. Save it again.")
    return sorted(names)


def _scaling(settings: Mapping[str, Any], name: str) -> tuple[int, float]:
    """A layer's rank, and what its term is multiplied by."""

    def setting(field: str, patterns: str) -> Any:
        own = (value for key, value in (settings.get(patterns) or {}).items() if re.fullmatch(rf"(.*\.)?({key})", name))
        return next(own, settings[field])

    rank = setting("r", "rank_pattern")
    return rank, setting("lora_alpha", "alpha_pattern") / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def _targets(settings: Mapping[str, Any], layers: Iterable[str]) -> list[str]:
    """Layers that the adapter must have, which shows a base of the same width with more layers."""
    targets = settings.get("target_modules") or []
    if settings.get("exclude_modules") or settings.get("layers_to_transform") not in (None, []):
        return []
    pattern = targets if isinstance(targets, str) else rf"(.*\.)?({'|'.join(map(re.escape, targets))})"
    return [name for name in layers if re.fullmatch(pattern, name)]
