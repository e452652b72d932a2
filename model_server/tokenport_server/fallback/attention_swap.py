"""Any transformers model whose attention can be swapped, run over a packed batch and a paged KV cache.

The model sees a step as one long sequence with the positions that we give it. Only attention mixes
tokens, and ours knows where each sequence starts.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from tokenport_server.decoder.contract import CacheLayout, Capacity
from tokenport_server.decoder.device_cache import CachedLayer, DeviceCache
from tokenport_server.decoder.low_rank import LayerHooks, runs_of
from tokenport_server.engine.blocks import Kind
from tokenport_server.fallback.own_memory import copy_mapped_weights
from tokenport_server.kernels.batch import PackedBatch
from tokenport_server.kernels.device_batch import DeviceBatch
from tokenport_server.kernels.select import Kernels

_IMPLEMENTATION = "tokenport"
# The other scalings change their frequencies with the length of the sequence.
_STATIC_ROPES = frozenset({"default", "linear", "llama3", "yarn", "proportional"})


@dataclass(frozen=True)
class _Call:
    """One layer's call for attention. The tensors are [rows, heads, head_dim]."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    scale: float
    window: int
    softcap: float


def can_page(model: PreTrainedModel) -> bool:
    """As far as its class and config show. The model needs no weights."""
    config = model.config.get_text_config()
    return (
        model.is_backend_compatible()
        and "logits_to_keep" in inspect.signature(model.forward).parameters
        and set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
        and _rope_types(config) <= _STATIC_ROPES
        and not getattr(config, "alibi", False)
        and not any(name.endswith(".sinks") for name, _ in model.named_parameters())
    )


class PagedAdapter:
    """A PagedModel. It swaps the model's attention, and raises ValueError if that does more than ours can."""

    def __init__(self, model: PreTrainedModel, kernels: Kernels) -> None:
        AttentionInterface.register(_IMPLEMENTATION, _attention)
        model.set_attn_implementation(_IMPLEMENTATION)
        copy_mapped_weights(model)
        self._model = model
        self.adapters = LayerHooks(model)
        self._kernels = kernels
        layers = (
            CachedLayer(call.window, call.keys.shape[1], call.keys.shape[2], call.keys.dtype) for call in self._survey()
        )
        self._cache = DeviceCache(dict(enumerate(layers)), model.device)

    def cache_layout(self, eight_bit: bool = False) -> CacheLayout:
        return self._cache.layout(eight_bit)

    def allocate(self, capacity: Capacity) -> None:
        self._cache.allocate(capacity)

    def cache_tensors(self, kind: Kind) -> list[Tensor]:
        return self._cache.tensors(kind)

    def forward(self, batch: PackedBatch) -> Tensor:
        step = DeviceBatch.of(batch, self._model.device)
        caches = iter(self._cache.layers.values())  # in the order of the calls, as `_survey` met them

        def attend(call: _Call) -> Tensor:
            keys, values, kind = next(caches)
            self._kernels.store(call.keys, call.values, keys, values, step, kind)
            scores = call.scale, call.window, call.softcap
            return self._kernels.attend(call.queries, keys, values, step, *scores, None, kind)

        with self.adapters.applied(runs_of(batch)):
            return self._run(step.tokens, step.positions, step.logit_rows, attend)

    @torch.no_grad()
    def _run(self, tokens: Tensor, positions: Tensor, logit_rows: Tensor, attend: Callable[[_Call], Tensor]) -> Tensor:
        output = self._model(
            input_ids=tokens.long()[None],
            position_ids=positions.long()[None],
            logits_to_keep=logit_rows.long(),
            use_cache=False,
            paged_attend=attend,  # transformers hands the keywords that it does not know to `_attention`
        )
        return output.logits[0].float()

    def _survey(self) -> list[_Call]:
        """Run one token, to learn what each layer caches."""
        calls = []

        def note(call: _Call) -> Tensor:
            calls.append(call)
            return call.queries

        zero = torch.zeros(1, device=self._model.device)
        self._run(zero, zero, zero, note)
        if not calls:
            raise ValueError("its attention cannot be swapped")
        # Some models put their window only in a mask. The comparison at load is too short to see it missing.
        if {call.window for call in calls} != _windows(self._model.config.get_text_config()):
            raise ValueError("its attention is not told of the sliding window in its config")
        return calls


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    paged_attend: Callable[[_Call], Tensor],
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    position_ids: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface: [1, heads, rows, head_dim] in, and [1, rows, heads, head_dim] out."""
    # Whatever else would change the scores, such as sinks or a position bias, arrives as a tensor.
    if extras := [name for name, given in {"mask": attention_mask, **others}.items() if isinstance(given, Tensor)]:
        raise ValueError(f"its attention takes {', '.join(extras)}")
    head_dim, value_dim = query.shape[-1], value.shape[-1]
    if value_dim < head_dim:  # latent attention; the kernels take one size
        value = nn.functional.pad(value, (0, head_dim - value_dim))
    queries, keys, values = (part[0].transpose(0, 1).contiguous() for part in (query, key, value))
    scale = head_dim**-0.5 if scaling is None else scaling
    mixed = paged_attend(_Call(queries, keys, values, scale, sliding_window or 0, softcap or 0.0))
    return mixed[None, :, :, :value_dim].contiguous(), None


def _windows(config: PreTrainedConfig) -> set[int]:
    window = getattr(config, "sliding_window", None) or 0
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    return {window if kind == "sliding_attention" else 0 for kind in kinds}


def _rope_types(config: PreTrainedConfig) -> set[str]:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and rope["long_factor"] == rope["short_factor"]:  # Llama 3's, from GGUF
        return set()
    by_layer_type = [entry for entry in rope.values() if isinstance(entry, dict)]
    return {entry.get("rope_type", "default") for entry in by_layer_type or [rope]}
