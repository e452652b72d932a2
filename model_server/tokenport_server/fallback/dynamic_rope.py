"""Dynamic NTK scaling, as `generate` applies it to a sequence that runs alone.

There, a prompt is turned by the frequencies of its whole length, and each later token by those of the length that it
makes. Left to itself, transformers' module would scale each chunk by where it ends, and keep the longest sequence's
frequencies for the next one.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


class DynamicRope:
    def __init__(self, model: nn.Module) -> None:
        self._modules = [
            module
            for module in model.modules()
            if "dynamic" in str(getattr(module, "rope_type", "")) and hasattr(module, "original_max_seq_len")
        ]

    @contextmanager
    def for_prompt(self, length: int) -> Iterator[None]:
        with ExitStack() as hooks:
            for module in self._modules:
                hooks.enter_context(module.register_forward_hook(partial(_turn, length), with_kwargs=True))
            yield


def _turn(prompt: int, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], _: Any) -> tuple[Tensor, ...]:
    """The cosines and sines, [1, positions, head_dim], in place of the module's own."""
    given = dict(zip(("x", "position_ids", "layer_type"), args, strict=False)) | kwargs
    positions = given.pop("position_ids")
    together = max(prompt, module.original_max_seq_len)  # up to here, all positions have the same frequencies
    groups = [positions[:, positions[0] < together], *positions[0, positions[0] >= together].view(-1, 1, 1)]
    tables = []
    for group in groups:
        # The module takes its length from the largest position, and recomputes when that passes the one it has seen.
        vars(module).update({name: 0 for name in vars(module) if name.endswith("max_seq_len_cached")})
        padded = torch.cat([group, group.new_full((1, 1), together - 1)], dim=1)
        tables.append([table[:, :-1] for table in module.forward(position_ids=padded, **given)])
    return tuple(torch.cat(parts, dim=1) for parts in zip(*tables, strict=True))
