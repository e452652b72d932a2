"""The check at load: a runner must give the model's own logits."""

import random
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tokenport_server.decoder.contract import Capacity, PagedModel
from tokenport_server.engine.blocks import BLOCK_SIZE
from tokenport_server.fallback.own_cache import OwnCacheModel
from tokenport_server.kernels.batch import PackedBatch

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Each step's chunk lengths, by sequence. Long chunks cross blocks, short ones show a state that was
# dropped between chunks, and single tokens decode.
_STEPS = [{0: 37}, {1: 13, 0: 28}, {0: 3, 1: 3}, {1: 2, 0: 2}, *[{0: 1, 1: 1}] * 5]
_LENGTHS = [sum(step.get(sequence, 0) for step in _STEPS) for sequence in (0, 1)]
_BLOCK_TABLES = np.array([[3, 1, 4], [2, 0, 0]], dtype=np.int32)  # out of order, as in a used cache
_CAPACITY = Capacity(blocks=5, context_length=3 * BLOCK_SIZE, sequences=2, rows=2 * BLOCK_SIZE)
LENGTH = max(_LENGTHS)
_FIRST_TOKENS = 6
_NOT_FINITE = "its logits are NaN or infinite. Its weights are damaged, or they overflow: try another --dtype."

# The error that rounding explains, as a share of the logits' spread, by the dtype of the arithmetic.
# On SmolLM2, bfloat16 rounding gives up to 0.04, and a wrong rope or one lost norm about 0.3.
# In the last layer alone, on SmolLM2 and Granite, 8-bit activations give up to 0.024, and a wrong rope 0.19 or more.
# On a small random Qwen3.5 mixture, they give 0.084.
_TOLERANCES = {torch.float32: 0.02, torch.float16: 0.04, torch.int8: 0.12, torch.bfloat16: 0.15}
_INT8_TOLERANCE = 0.25  # bitsandbytes rounds activations by what else is in the step, which gives 0.09 on SmolLM2


class Disagreement(Exception):
    """A runner gave other logits than the model's own."""


@dataclass(frozen=True)
class Span:
    """Compute `tokens[start:end]`, the next of sequence number `sequence`."""

    sequence: int
    tokens: list[int]
    start: int
    end: int


class Probe:
    """Two sequences, and the logits that the model gave them before anything was done to it.

    With `arithmetic`, those are computed in float32 whatever the weights' dtype, and the check allows for the
    rounding of that dtype alone.
    """

    def __init__(
        self, model: "PreTrainedModel", max_positions: int | None, arithmetic: torch.dtype | None = None
    ) -> None:
        vocab = model.config.get_text_config().vocab_size
        # A repeated phrase makes a trained model look back, so that attention and positions count.
        phrases = [random.Random(length).choices(range(vocab), k=length // 3 + 1) for length in _LENGTHS]
        self._tokens = [(phrase * 3)[:length][:max_positions] for phrase, length in zip(phrases, _LENGTHS, strict=True)]
        self._tolerance = _TOLERANCES[arithmetic or model.dtype]
        if getattr(model, "is_quantized", False):  # by transformers, whose libraries choose their own arithmetic
            int8 = getattr(model, "is_loaded_in_8bit", False)
            self._tolerance = _INT8_TOLERANCE if int8 else _TOLERANCES[torch.bfloat16]
        inputs = [torch.tensor([tokens], device=model.device) for tokens in self._tokens]
        with torch.no_grad(), _WidenedWeights() if arithmetic else nullcontext():
            self._expected = [_centred(model(input_ids=ids, use_cache=False).logits[0]) for ids in inputs]
        if not all(logits.isfinite().all() for logits in self._expected):
            raise Disagreement(_NOT_FINITE)
        self.vocab_size = self._expected[0].shape[-1]

    def check_paged(self, model: PagedModel) -> None:
        self._check(_stepper(model))

    def check_own_cache(self, model: OwnCacheModel) -> None:
        def extend(span: Span) -> Tensor:
            return model.extend(
                span.sequence, span.tokens, span.start, span.end, span.end - span.start, len(span.tokens)
            )

        self._check(lambda spans: torch.cat([extend(span) for span in spans]))

    def _check(self, forward: Callable[[list[Span]], Tensor]) -> None:
        """`forward` runs a step, and returns the logits of all its tokens."""
        errors: dict[tuple[int, int], list[Tensor]] = defaultdict(list)
        for spans in self._steps():
            logits = _centred(forward(spans)).split([span.end - span.start for span in spans])
            for span, got in zip(spans, logits, strict=True):
                expected = self._expected[span.sequence][span.start : span.end]
                kind = min(len(got), 2) if len(got) <= 3 else len(got)  # decoded, short, or one of the long
                errors[span.sequence, kind].append((got - expected).norm(dim=-1) / expected.norm(dim=-1))
        # Medians, since rounding may send the odd token to another expert. A NaN anywhere fails.
        worst = torch.stack([torch.cat(rows).median() for rows in errors.values()]).max().item()
        if not worst <= self._tolerance:
            raise Disagreement(f"its logits differ from the model's own by {worst:.1%}")

    def _steps(self) -> list[list[Span]]:
        steps, done = [], [0, 0]
        for lengths in _STEPS:
            spans = []
            for sequence, length in lengths.items():
                tokens, start = self._tokens[sequence], done[sequence]
                done[sequence] = min(start + length, len(tokens))
                if done[sequence] > start:
                    spans.append(Span(sequence, tokens, start, done[sequence]))
            steps.append(spans)
        return [spans for spans in steps if spans]


def check_finite(model: PagedModel, vocab_size: int) -> None:
    """The logits of a short prompt and of one token after it. This replaces the model's KV cache."""
    tokens = random.Random(0).choices(range(vocab_size), k=_FIRST_TOKENS)
    forward = _stepper(model)
    spans = Span(0, tokens, 0, _FIRST_TOKENS - 1), Span(0, tokens, _FIRST_TOKENS - 1, _FIRST_TOKENS)
    if not all(forward([span]).isfinite().all() for span in spans):
        raise Disagreement(_NOT_FINITE)


class _WidenedWeights(TorchFunctionMode):
    """Turn each weight to float32 as it is used, so that the whole model is never held that wide."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and isinstance(args[0], torch.nn.Parameter):  # one expert of a stack
            return func(*args).float()
        return func(*(arg.float() if isinstance(arg, torch.nn.Parameter) else arg for arg in args), **kwargs or {})


def _centred(logits: Tensor) -> Tensor:
    """Without the offset that softmax ignores, and with a floor under tokens that the model rules out."""
    logprobs = logits.float().cpu().log_softmax(dim=-1).clamp_(min=-100)
    return logprobs.sub_(logprobs.mean(dim=-1, keepdim=True))


def _stepper(model: PagedModel) -> Callable[[list[Span]], Tensor]:
    """Give a model an empty cache, and return what runs a step on it."""
    has_states = bool(model.cache_layout().state_bytes)
    model.allocate(replace(_CAPACITY, states=5 if has_states else 0))
    slots = [0, 0]  # each sequence writes to two in turn

    def forward(spans: list[Span]) -> Tensor:
        batch = _pack(spans)
        if has_states:
            reads, writes = np.array([slots[span.sequence] for span in spans], np.int32), np.zeros_like(batch.tokens)
            for span, end in zip(spans, batch.row_starts[1:], strict=True):
                writes[end - 1] = slots[span.sequence] = 1 + 2 * span.sequence + slots[span.sequence] % 2
            batch = replace(batch, state_reads=reads, state_writes=writes)
        return model.forward(batch)

    return forward


def _pack(spans: list[Span]) -> PackedBatch:
    positions = np.concatenate([np.arange(span.start, span.end, dtype=np.int32) for span in spans])
    counts = [span.end - span.start for span in spans]
    sequences = [span.sequence for span in spans]
    blocks = _BLOCK_TABLES[np.repeat(sequences, counts), positions // BLOCK_SIZE]
    return PackedBatch(
        tokens=np.array([token for span in spans for token in span.tokens[span.start : span.end]], dtype=np.int32),
        positions=positions,
        slots=(blocks * BLOCK_SIZE + positions % BLOCK_SIZE)[None],
        row_starts=np.cumsum([0, *counts], dtype=np.int32),
        lengths=np.array([span.end for span in spans], dtype=np.int32),
        blocks=_BLOCK_TABLES.ravel(),
        table_starts=np.array([sequences], dtype=np.int32) * _BLOCK_TABLES.shape[1],
        logit_rows=np.arange(len(positions), dtype=np.int32),
    )
