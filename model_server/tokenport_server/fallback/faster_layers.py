"""Faster layers for an embedding or reranking model on a CPU: our kernels for a BERT's, or else oneDNN's products."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions as Output

from tokenport_server.decoder.reader import Reader
from tokenport_server.errors import one_line
from tokenport_server.fallback.packed_linear import PackedLinear
from tokenport_server.hardware import free_memory
from tokenport_server.weights.source import held_source

logger = logging.getLogger(__name__)

Swap = tuple[nn.Module, str, nn.Module]  # a parent, and the name of a child that it gets

_BERTS = ("bert", "camembert", "electra", "roberta", "xlm-roberta")  # whose layers are the same
_CHECKED_TOKENS = 40  # more than a block of the cache
_ROOM = 1.25  # free memory that a swap needs, in sizes of the old layers, which stay until the new ones pass the check


class _FusedLayers(nn.Module):
    """It takes `real` in place of a mask, and skips the padding. For a head, it gives only each text's first state."""

    def __init__(self, layers: Any, dtype: torch.dtype, threads: int) -> None:
        from tokenport_server.decoder.cpu_encoder import CpuEncoder  # which compiles kernels

        super().__init__()
        reader = Reader(held_source(layers.state_dict()), torch.device("cpu"), dtype)
        self._encoder = CpuEncoder(layers.config, reader, threads)

    def forward(self, embeddings: Tensor, *, real: Tensor, first_only: bool = False, **_: Any) -> Output:
        mask = real.numpy()
        found = self._encoder.forward(embeddings.float().numpy()[mask], mask.sum(1), first_only)
        states = found.new_zeros(len(mask), 1 if first_only else mask.shape[1], found.shape[1])
        states.numpy()[mask[:, : states.shape[1]]] = found.numpy()
        return Output(last_hidden_state=states.to(embeddings.dtype))


class _BucketedLinear(PackedLinear):
    """oneDNN compiles and keeps a megabyte of code for each number of rows, so they are padded to one of a few."""

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        missing = -len(rows) % max(1 << len(rows).bit_length() >> 3, 4)
        padded = nn.functional.pad(rows, (0, 0, 0, missing)) if missing else rows
        return super().forward(padded)[: len(rows)].unflatten(0, x.shape[:-1])


@torch.inference_mode()
def speed_up(model: Any, threads: int) -> bool:
    """Whether its layers are now fused. A checkpoint's own code, which may read weights directly, is left alone."""
    if model.device.type != "cpu" or not type(model).__module__.startswith("transformers.models."):
        return False
    base, config, dtype = model.base_model, model.config.get_text_config(), model.dtype
    limit = getattr(config, "max_position_embeddings", None) or 0  # XLNet's is -1
    length = min(_CHECKED_TOKENS, limit // 2) if limit > 0 else _CHECKED_TOKENS
    tokens = torch.arange(length)[None] * 97 % config.vocab_size
    if config.model_type in _BERTS and config.hidden_act == "gelu" and not config.is_decoder:
        fused = ((base, name, _FusedLayers(base.encoder, dtype, threads)) for name in ["encoder"])
        if _keeps(base, fused, tokens, "the CPU kernels", real=tokens >= 0):
            return True
    if dtype == torch.float32 and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
        _keeps(base, _packed_linears(base), tokens, "oneDNN")
    return False


def _packed_linears(model: nn.Module) -> Iterator[Swap]:
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if type(child) is nn.Linear:
                yield parent, name, _BucketedLinear(child)


def _keeps(model: Any, swaps: Iterable[Swap], tokens: Tensor, what: str, **arguments: Tensor) -> bool:
    """Makes the swaps, and undoes them unless the states of the tokens stay the same."""
    before: list[Swap] = []
    try:
        size = sum(each.weight.nbytes for each in model.modules() if isinstance(each, nn.Linear))
        if free_memory(model.device) < _ROOM * size:
            raise MemoryError("there is too little memory to copy its layers")
        expected = model(input_ids=tokens)[0].float()
        for parent, name, child in swaps:
            before.append((parent, name, getattr(parent, name)))
            setattr(parent, name, child)
        gap = (model(input_ids=tokens, **arguments)[0] - expected).norm() / expected.norm()
        if gap < (1e-3 if model.dtype == torch.float32 else 0.1):
            return True
        problem = f"its states differ from transformers' by {gap:.1%}"
    except Exception as error:
        problem = one_line(error)
    logger.warning("The model will be slower, since it does not run on %s: %s", what, problem)
    for swap in before:
        setattr(*swap)
    return False
