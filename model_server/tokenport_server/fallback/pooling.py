"""From the states of a text's tokens to its vector: pooling, and the layers that follow it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from tokenport_server.errors import StartupError
from tokenport_server.files.recipe import Layer


def pool(name: str, states: Tensor, mask: Tensor) -> Tensor:
    """`states` is [texts, tokens, width], and `mask` [texts, tokens] is true for the tokens that count."""
    places = torch.arange(1, mask.shape[1] + 1, device=mask.device) * mask  # from 1, and 0 where masked
    if name in ("cls", "lasttoken"):
        chosen = (mask.int() if name == "cls" else places).argmax(1)
        return states[torch.arange(len(states), device=mask.device), chosen]
    if name == "max":
        return states.where(mask[..., None], -torch.inf).amax(1)
    weights = (places if name == "weightedmean" else mask).to(states.dtype)[..., None]
    total = weights.sum(1)
    summed = (states.where(mask[..., None], 0) * weights).sum(1)
    return summed / (total.sqrt() if name == "mean_sqrt_len_tokens" else total)


class _Dense(nn.Module):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        sizes = settings["in_features"], settings["out_features"]
        self.linear = nn.Linear(*sizes, bias=settings.get("bias", True))
        self.activation_function = activation(settings.get("activation_function", "torch.nn.Tanh"))
        self.residual: nn.Module | None = None
        if settings.get("use_residual"):
            self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)

    def forward(self, vectors: Tensor) -> Tensor:
        result = self.activation_function(self.linear(vectors))
        return result if self.residual is None else result + self.residual(vectors)


class _LayerNorm(nn.Module):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(settings["dimension"])

    def forward(self, vectors: Tensor) -> Tensor:
        return self.norm(vectors)


def load_layer(layer: Layer, folder: Path, device: torch.device) -> Callable[[Tensor], Tensor]:
    if layer.name == "Normalize":
        return nn.functional.normalize
    module = _Dense(layer.settings) if layer.name == "Dense" else _LayerNorm(layer.settings)
    safe, pickled = folder / layer.path / "model.safetensors", folder / layer.path / "pytorch_model.bin"
    module.load_state_dict(load_file(safe) if safe.exists() else torch.load(pickled, "cpu", weights_only=True))
    return module.to(device).eval()


def activation(path: str) -> nn.Module:
    """A checkpoint names a class by its import path. Nothing is imported on its word."""
    name = path.rpartition(".")[2]
    if not path.startswith("torch.") or name not in ("Identity", *nn.modules.activation.__all__):
        raise StartupError(f"The activation {path} is not supported: only those of torch.nn are.")
    return getattr(nn, name)()
