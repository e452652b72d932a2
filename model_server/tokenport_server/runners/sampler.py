"""Turns a step's logits into tokens and scores, with one wait for the device."""

import math
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from hashlib import blake2b
from itertools import starmap
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray

from tokenport_server.engine.messages import Score, Vocabulary
from tokenport_server.engine.sequence import Sequence
from tokenport_server.engine.step import NO_TOKEN, Chunk, Outcome
from tokenport_server.kernels.device_batch import upload
from tokenport_server.kernels.sampling import drawn_logprobs
from tokenport_server.runners.penalties import Penalties, apply_penalties, has_penalties

# Takes logits [rows, vocab], which it may overwrite, and for each row (temperature, top_k, top_p, min_p, uniform).
Draw = Callable[[torch.Tensor, NDArray[np.float64]], torch.Tensor]
# A faster way to the table of `Sampler._score`, from raw logits, their targets, a term that hides tokens, and how many
# alternatives are wanted.
Tabulate = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, int], torch.Tensor]

_MOST_TABULATED = 128  # alternatives; for more, a sort is faster
_KEY = struct.Struct("<qqq")


def uniforms(keys: Iterable[tuple[int, int, int]]) -> NDArray[np.float64]:
    """The number in [0, 1) of each draw, by its seed, choice and position.

    There is no generator, so batching, drafts, preemption and resuming cannot change it.
    """
    digests = b"".join([blake2b(key, digest_size=8).digest() for key in starmap(_KEY.pack, keys)])
    return (np.frombuffer(digests, "<u8") >> 11) / (1 << 53)


class _Scored(NamedTuple):
    """A row of logits whose next token gets a score."""

    row: int
    token: int  # unless it is yet to be drawn
    outcome: Outcome


class _Scoring(NamedTuple):
    """How some rows are scored. In this order, a chunk's drawn token comes after its prompt's."""

    processed: bool
    ranked: bool
    alternatives: int


class Draws:
    """A step's tokens and scores, on their way to the host."""

    def __init__(
        self,
        sequences: list[Sequence],
        tokens: torch.Tensor,
        outcomes: list[Outcome],
        drawing: list[Outcome],
        scored: list[tuple[list[_Scored], torch.Tensor]],
    ) -> None:
        self.sequences, self.tokens = sequences, tokens  # who draws what, on the device
        self._outcomes, self._drawing, self._scored = outcomes, drawing, scored
        # float32 holds ids up to 2**24 exactly, and lets all travel in one copy.
        joined = torch.cat([tokens.float(), *(table.flatten() for _, table in scored)]) if scored else tokens
        self._host = joined.to("cpu", non_blocking=joined.is_cuda)
        # The event comes right after the copy, so waiting for it does not wait for a step that is queued later.
        self._copied = torch.cuda.current_stream(joined.device).record_event() if joined.is_cuda else None

    def outcomes(self) -> list[Outcome]:
        """Waits for the device. It is called once."""
        if self._copied:
            self._copied.synchronize()
        host, start = self._host.numpy(), len(self._drawing)
        for outcome, token in zip(self._drawing, host[:start].astype(np.int64).tolist(), strict=True):
            outcome.token = token
        for group, table in self._scored:
            _add_scores(group, host[start : start + table.numel()].reshape(table.shape).tolist())
            start += table.numel()
        return self._outcomes


class Sampler:
    def __init__(self, vocabulary: Vocabulary, draw: Draw, tabulate: Tabulate | None = None) -> None:
        self._vocabulary = vocabulary
        self._draw, self._tabulate = draw, tabulate
        self._missing: torch.Tensor | None = None  # made once the device and the width are known
        self._penalties: WeakKeyDictionary[Sequence, Penalties] = WeakKeyDictionary()

    def sample(self, chunks: list[Chunk], logits: torch.Tensor, masks: Mapping[int, bytes]) -> list[Outcome]:
        """`logits` has each chunk's `logit_rows` in turn, and may be overwritten."""
        return self.start(chunks, logits, masks).outcomes()

    def start(self, chunks: list[Chunk], logits: torch.Tensor, masks: Mapping[int, bytes]) -> Draws:
        """`sample`, with no wait for the device."""
        outcomes = [Outcome(None, []) for _ in chunks]
        drawing: list[int] = []  # chunks
        drawn_rows: list[int] = []
        scored: dict[_Scoring, list[_Scored]] = defaultdict(list)
        row = 0
        for index, chunk in enumerate(chunks):
            if not chunk.logit_rows:
                continue
            sequence = chunk.sequence
            draws = chunk.end >= len(sequence.tokens)  # it is past them if its sequence ended after it was begun
            if (count := sequence.request.logprobs) is not None:
                following = sequence.tokens[chunk.end - chunk.logit_rows + 1 : chunk.end + 1] + [0] * draws
                rows = [_Scored(row + offset, token, outcomes[index]) for offset, token in enumerate(following)]
                if draws and sequence.request.processed_logprobs:
                    scored[_Scoring(True, False, count)].append(rows.pop())
                if rows:
                    scored[_Scoring(False, sequence.request.score_prompt, count)] += rows
            row += chunk.logit_rows
            if draws:
                drawing.append(index)
                drawn_rows.append(row - 1)

        sequences = [chunks[index].sequence for index in drawing]
        with torch.inference_mode():
            # Taken first, because scores are the model's own and drawing changes the logits.
            logprobs = {
                how: self._set_aside(select_rows(logits, [each.row for each in group]), how, len(drawn_rows))
                for how, group in scored.items()
                if not how.processed
            }
            logits = select_rows(logits, drawn_rows)
            by_place = {place: masks[index] for place, index in enumerate(drawing) if index in masks} if masks else {}
            settings = self._process(logits, sequences, by_place)
            kept = logits.clone() if len(logprobs) < len(scored) else logits
            drawn = self._draw(logits, settings) if sequences else logits.new_empty(0, dtype=torch.int64)
            for how in scored.keys() - logprobs.keys():
                places = np.searchsorted(drawn_rows, [each.row for each in scored[how]]).tolist()
                logprobs[how] = drawn_logprobs(select_rows(kept, places), settings[places], select_rows(drawn, places))
            tables = self._score(drawn, drawn_rows, scored, logprobs) if scored else []
            return Draws(sequences, drawn, outcomes, [outcomes[index] for index in drawing], tables)

    def _is_tabulated(self, how: _Scoring) -> bool:
        return self._tabulate is not None and not how.processed and how.alternatives <= _MOST_TABULATED

    def _set_aside(self, logits: torch.Tensor, how: _Scoring, draws: int) -> torch.Tensor:
        """Logprobs, or for `tabulate` the logits. Draws work in place only if they take all of a step's rows."""
        if not self._is_tabulated(how):
            return logits.log_softmax(-1)
        return logits.clone() if len(logits) == draws else logits

    def _process(self, logits: torch.Tensor, sequences: list[Sequence], masks: dict[int, bytes]) -> NDArray[np.float64]:
        """Apply the penalties and the masks in place, and return the settings of the draw."""
        if not sequences:
            return np.empty((0, 5))
        width = logits.shape[1]
        filters: list[float] = []
        keys = []
        tables = {}
        too_early: list[int] = []  # indices into the flattened logits
        for row, sequence in enumerate(sequences):
            request = sequence.request
            sampling = request.sampling
            keys.append((sampling.seed, sequence.choice, len(sequence.tokens)))
            filters += sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p
            if has_penalties(sampling):
                if sequence not in self._penalties:
                    self._penalties[sequence] = Penalties(sampling, width)
                tables[row] = self._penalties[sequence].table(sequence)
            if request.min_tokens and sequence.made < request.min_tokens and row not in masks:
                too_early += (row * width + token for token in request.stop_tokens if token < width)
            if sampling.never_first and not sequence.made:
                too_early += (row * width + token for token in sampling.never_first if token < width)

        if tables:
            apply_penalties(logits, tables)
        if too_early:
            logits.view(-1).index_fill_(0, _indices(too_early, logits.device), -math.inf)
        if masks:
            _apply_masks(logits, masks)
        self._hide_unknown(logits)
        return np.column_stack([np.array(filters, np.float64).reshape(-1, 4), uniforms(keys)])

    def _hide_unknown(self, values: torch.Tensor) -> None:
        """Rule out the model's rows that the tokenizer lacks."""
        size, width = self._vocabulary.size, values.shape[1]
        if size < width:
            values[:, size:].fill_(-math.inf)
        if self._vocabulary.missing:
            if self._missing is None:
                self._missing = _indices([token for token in self._vocabulary.missing if token < width], values.device)
            values.index_fill_(1, self._missing, -math.inf)

    def _score(
        self,
        drawn: torch.Tensor,
        drawn_rows: list[int],
        scored: dict[_Scoring, list[_Scored]],
        logprobs: dict[_Scoring, torch.Tensor],
    ) -> list[tuple[list[_Scored], torch.Tensor]]:
        """Each group of scored rows, with its table.

        A table's line is the token's logprob and rank, then its alternatives' ids, then their logprobs. Groups are
        ranked apart, since the order of ties depends on how many are asked for.
        """
        device = drawn.device
        following = [0] * (1 + max(drawn_rows[-1:] + [group[-1].row for group in scored.values()]))
        for group in scored.values():
            for each in group:
                following[each.row] = each.token
        targets = _indices(following, device).index_copy_(0, _indices(drawn_rows, device), drawn.clamp(min=0))
        tables = []
        for how in sorted(scored):
            group, values = scored[how], logprobs[how]
            wanted = select_rows(targets, [each.row for each in group])
            if self._tabulate and self._is_tabulated(how):
                self._hide_unknown(hidden := values.new_zeros(1, values.shape[1]))
                tables.append((group, self._tabulate(values, wanted, hidden[0], how.alternatives)))
                tables[-1][1][:, 1] *= how.ranked
                continue
            own = values.gather(1, wanted[:, None])
            self._hide_unknown(values)
            rank = (values > own).sum(1, keepdim=True).float() + 1 if how.ranked else torch.zeros_like(own)
            best = values.topk(min(how.alternatives, values.shape[1]))
            tables.append((group, torch.cat([own, rank, best.indices.float(), best.values], dim=1)))
        return tables


def _indices(values: list[int], device: torch.device) -> torch.Tensor:
    return upload(np.array(values, np.int64), device)


def select_rows(tensor: torch.Tensor, rows: list[int]) -> torch.Tensor:
    """Some ascending rows; all of them need no copy."""
    if len(rows) == tensor.shape[0]:
        return tensor.contiguous()
    return tensor.index_select(0, _indices(rows, tensor.device))


def _apply_masks(logits: torch.Tensor, masks: dict[int, bytes]) -> None:
    """Bit i of little-endian words is bit i % 8 of byte i // 8. Tokens past a mask's end are not allowed."""
    device, width = logits.device, logits.shape[1]
    size = -(-width // 8)
    joined = bytearray().join(mask[:size].ljust(size, b"\0") for mask in masks.values())
    packed = upload(np.frombuffer(joined, np.uint8), device)
    # Looking each byte up as eight terms is several times faster on a CPU than unpacking its bits.
    terms = _byte_terms(device).index_select(0, packed.int()).view(len(masks), -1)[:, :width]
    if len(masks) == len(logits):
        logits += terms
    else:
        logits.index_add_(0, _indices(list(masks), device), terms)


@cache
def _byte_terms(device: torch.device) -> torch.Tensor:
    return torch.tensor([[0 if byte >> bit & 1 else -math.inf for bit in range(8)] for byte in range(256)]).to(device)


def _add_scores(group: list[_Scored], table: list[list[float]]) -> None:
    for each, (logprob, rank, *best) in zip(group, table, strict=True):
        count = len(best) // 2
        pairs = zip(best[:count], best[count:], strict=True)
        alternatives = [(int(token), value) for token, value in pairs if value > -math.inf]
        each.outcome.scores.append(Score(logprob, alternatives, int(rank)))
        if math.isnan(logprob):
            each.outcome.token = NO_TOKEN
