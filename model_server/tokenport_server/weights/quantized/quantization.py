"""What is known of a model's quantization before its weights are read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tokenport_server.kernels.quantized import Quantized

Settings = Mapping[str, Any]  # a checkpoint's `quantization_config`
Saved = Mapping[str, Tensor]  # one module's tensors, by the last part of their names


@dataclass(frozen=True)
class Quantization:
    name: str
    bits: int
    fp8: bool = False
    # Where tokenport reads the checkpoint: a module's weights, or None if it was left as it was.
    read: Callable[[Saved], Quantized | None] | None = None
    # Where tokenport rounds at load: a linear layer's weights, or None to leave them.
    round: Callable[[Tensor], Quantized | None] | None = None
    # Where bitsandbytes does either: the fields of its config.
    bitsandbytes: Settings | None = None

    def fuses(self, device: torch.device) -> bool:
        """Whether the fused decoder has kernels for it there."""
        return not self.bitsandbytes and not (self.fp8 and device.type == "cpu")


def require(settings: Settings, key: str, *allowed: object) -> Any:
    """A setting's value, which is the first that is allowed if it is absent."""
    value = settings.get(key)
    if value is not None and value not in allowed:
        raise ValueError(f"its {key} is {value!r}, where tokenport reads {' or '.join(map(repr, allowed))}")
    return allowed[0] if value is None else value
