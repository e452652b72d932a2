"""Any transformers model, run one sequence at a time on its own forward pass and its own cache."""

import inspect
from collections.abc import Hashable
from enum import Enum
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tokenport_server.decoder.low_rank import LayerHooks
from tokenport_server.fallback.dynamic_rope import DynamicRope
from tokenport_server.fallback.own_memory import copy_mapped_weights

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Continuation(Enum):
    """How a model goes on from the tokens that it has read, fastest first."""

    CHUNKS = "takes several tokens at once"
    TOKENS = "takes one token at a time after its first chunk"
    REREAD = "reads the whole sequence again for each token"


class OwnCacheModel:
    def __init__(self, model: "PreTrainedModel", continuation: Continuation) -> None:
        copy_mapped_weights(model)
        self._model = model
        self.adapters = LayerHooks(model)
        self._continuation = continuation
        self._accepted = inspect.signature(model.forward).parameters
        # RWKV has its own name for a cache, and a checkpoint's own code may have the older ones.
        names = ("past_key_values", "cache_params", "state")
        self._cache_name = next((name for name in names if name in self._accepted), "cache")
        rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
        self._rope_switch = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else 0
        self._dynamic_rope = DynamicRope(model)
        self._caches: dict[Hashable, tuple[int, Any]] = {}  # how many tokens each holds, and the cache

    def measure_cache(self) -> tuple[int, int]:
        """A sequence's bytes for each token, and those that it holds whatever its length, such as a recurrent state."""
        _, cache = self._call([0], 0, 1, None, 1, 0)
        layers = getattr(cache, "layers", ())
        parts = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
        token_bytes = sum(part.nbytes for part in parts if part is not None)
        held = tree_leaves([getattr(holder, "__dict__", holder) for holder in (cache, *layers)])
        total = sum(each.nbytes for each in held if isinstance(each, Tensor) and each.numel() > 1)  # not its counters
        return token_bytes, total - token_bytes

    def extend(self, key: Hashable, tokens: list[int], start: int, end: int, logit_rows: int, prompt: int) -> Tensor:
        """Read `tokens[start:end]` into the cache that `key` names. Returns float32 logits, [logit_rows, vocab].

        The first `prompt` tokens are the prompt, and the others were drawn.
        """
        held, cache = self._caches.pop(key, (0, None))
        # A cache cannot be wound back when a step is run again. And past its switch, longrope turns the
        # earlier keys by other frequencies too.
        if cache is None or held != start or start <= self._rope_switch < end:
            logits, cache = self._call(tokens, 0, end, None, logit_rows, prompt)
        elif self._continuation is Continuation.CHUNKS:
            logits, cache = self._call(tokens, start, end, cache, logit_rows, prompt)
        else:
            rows = []
            for position in range(start, end):
                wanted = int(position >= end - logit_rows)
                logits, cache = self._call(tokens, position, position + 1, cache, wanted, prompt)
                rows.append(logits)
            logits = torch.cat(rows)
        self._caches[key] = (end, cache)
        return logits

    def forget(self, key: Hashable) -> None:
        self._caches.pop(key, None)

    @torch.no_grad()
    def _call(
        self, tokens: list[int], start: int, end: int, cache: Any, logit_rows: int, prompt: int
    ) -> tuple[Tensor, Any]:
        device = self._model.device
        keeps_cache = self._continuation is not Continuation.REREAD
        inputs = {"input_ids": torch.tensor([tokens[start:end]], device=device), "use_cache": keeps_cache}
        if cache is not None:
            inputs[self._cache_name] = cache
            if "position_ids" in self._accepted:  # some hybrids would count from 0 again
                inputs["position_ids"] = torch.arange(start, end, device=device)[None]
        if "logits_to_keep" in self._accepted:
            inputs["logits_to_keep"] = max(logit_rows, 1)  # 0 would keep all
        with self._dynamic_rope.for_prompt(prompt):
            output = self._model(**inputs)
        if keeps_cache and output.get(self._cache_name) is None:
            raise ValueError("it returns no cache")
        logits = output.logits[0]
        return logits[len(logits) - logit_rows :].float(), output[self._cache_name] if keeps_cache else None
