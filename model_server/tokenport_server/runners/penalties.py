"""Logit bias, and the repetition, presence and frequency penalties."""

from collections import Counter

import numpy as np
import torch
from numpy.typing import NDArray

from tokenport_server.engine.messages import Sampling
from tokenport_server.engine.sequence import Sequence
from tokenport_server.kernels.device_batch import upload

_TOKEN, _BIAS, _SCALE, _PENALTY = range(4)


def has_penalties(sampling: Sampling) -> bool:
    return bool(
        sampling.logit_bias
        or sampling.presence_penalty
        or sampling.frequency_penalty
        or sampling.repetition_penalty != 1
    )


class Penalties:
    """One sequence's table, with a line for each token whose logit changes. It follows the window's two ends."""

    def __init__(self, sampling: Sampling, width: int) -> None:
        self._sampling = sampling
        self._scale = min(max(sampling.repetition_penalty, 1e-30), 1e30)  # keeps float32 logits finite
        self._table = np.empty((64, 4), np.float32)  # float32 holds ids up to 2**24 exactly
        self._lines: dict[int, int] = {}  # by token
        self._in_prompt: Counter[int] = Counter()
        self._in_answer: Counter[int] = Counter()
        self._start = self._end = 0  # of the tokens that are counted
        for token, bias in sampling.logit_bias.items():
            if token < width:
                self._line(token)[_BIAS] = bias

    def table(self, sequence: Sequence) -> NDArray[np.float32]:
        """Take in the sequence's new tokens, and return the lines."""
        sampling, tokens, prompt_size = self._sampling, sequence.tokens, len(sequence.request.prompt)
        start = 0 if sampling.penalty_window < 0 else max(len(tokens) - sampling.penalty_window, 0)
        if self._scale == 1:  # only that penalty counts the prompt
            start = max(start, prompt_size)
        first, changed = max(start, self._end), set[int]()
        if first < prompt_size:  # in bulk, since the whole batch waits
            self._in_prompt.update(tokens[first:prompt_size])
            first, changed = prompt_size, set(self._in_prompt)
        left, entered = range(self._start, min(start, self._end)), range(first, len(tokens))
        for positions, step in (left, -1), (entered, 1):
            for at in positions:
                (self._in_prompt if at < prompt_size else self._in_answer)[tokens[at]] += step
                changed.add(tokens[at])
        for token in changed:
            count = self._in_answer[token]
            self._line(token)[_SCALE:] = (
                self._scale if count or self._in_prompt[token] else 1,
                sampling.presence_penalty + count * sampling.frequency_penalty if count else 0,
            )
        self._start, self._end = start, len(tokens)
        return self._table[: len(self._lines)]

    def _line(self, token: int) -> NDArray[np.float32]:
        if token not in self._lines:
            line = self._lines[token] = len(self._lines)
            if line == len(self._table):
                self._table = np.concatenate([self._table, np.empty_like(self._table)])
            self._table[line] = token, 0, 1, 0
        return self._table[self._lines[token]]


def apply_penalties(logits: torch.Tensor, tables: dict[int, NDArray[np.float32]]) -> None:
    """Change each row's logits by its table, in place."""
    owners = np.repeat(list(tables), [len(table) for table in tables.values()])
    rows = upload(owners, logits.device)
    lines = upload(np.concatenate(list(tables.values())), logits.device)
    tokens, scale = lines[:, _TOKEN].long(), lines[:, _SCALE]
    biased = logits[rows, tokens] + lines[:, _BIAS]
    logits[rows, tokens] = torch.where(biased < 0, biased * scale, biased / scale) - lines[:, _PENALTY]
