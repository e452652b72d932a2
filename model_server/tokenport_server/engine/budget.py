"""Shares one step's rows between the running sequences.

An answer takes one row, and always gets it. Prompts take the rest, shortest first, and the oldest is sure of a few.

A step full of a long prompt takes as long as dozens of steps without it, and every answer waits for it. So long prompts
are read in small slices while any answer is young. A short answer then ends soon, and a long one holds no prompt back
for more than its first tokens.

No chunk ends inside an image whose tokens see each other both ways. A step has spare rows to finish one such span.
"""

from collections.abc import Mapping
from math import inf

from tokenport_server.engine.sequence import Job, Sequence
from tokenport_server.engine.step import Chunk

SCORED_ROWS = 256  # the most prompt rows with logits in one step: each is as wide as the vocabulary
YOUNG = 32  # the slices double each time that the youngest answer has made this many tokens
_DOUBLINGS = 4  # after so many, a long prompt may fill the step again
_CHEAP_ROWS = 256  # a smaller step is cut as if it had this many
_DEPTH = 2048  # attention over this many tokens costs a row about as much as a small model's weights do

Begun = Mapping[Sequence, int]  # where the chunks of a step that is not yet recorded end


def gap(sequence: Sequence, begun: Begun) -> int:
    """The rows that a running sequence needs before its next draw."""
    return len(sequence.tokens) - begun.get(sequence, sequence.computed) or 1


def gets_rows(needed: int, scored: bool, running: Mapping[Sequence, Job], begun: Begun, rows: int) -> bool:
    """Whether a prompt with this gap should start now.

    It passes only prompts with twice as much left. One of about its own length may be the same text, and by waiting it
    finds that in the prefix cache.
    """
    scored_rows = SCORED_ROWS
    for sequence, job in running.items():
        if (left := gap(sequence, begun)) < 2 * needed:
            rows -= left
            if scored and job.scores is not None:
                scored_rows -= left
    return min(rows, scored_rows) > 0


def share_rows(running: Mapping[Sequence, Job], begun: Begun, rows: int, spare_rows: int = 0) -> list[Chunk]:
    """`running` is oldest first, and has no more sequences than there are rows."""
    answers, prompts = [], []
    for sequence, job in running.items():
        start, length = begun.get(sequence, sequence.computed), len(sequence.tokens)
        if length - start > 1 or job.scores is not None:
            prompts.append((sequence, start, job))
        elif start < length or sequence.made + 1 < sequence.request.max_tokens:  # else its last token is being drawn
            answers.append(Chunk(sequence, start, start + 1, 1))
    if not prompts:
        return answers
    chunks = _read_prompts(prompts, answers, rows)
    return answers + (_with_whole_spans(chunks, running, spare_rows) if spare_rows else chunks)


def _read_prompts(prompts: list[tuple[Sequence, int, Job]], answers: list[Chunk], step_rows: int) -> list[Chunk]:
    full = max(step_rows, _CHEAP_ROWS)
    long = {sequence for sequence, start, _ in prompts if (len(sequence.tokens) - start) * _row_cost(start) > full}
    ages = [chunk.sequence.made for chunk in answers] + [each.made for each, _, _ in prompts if each not in long]
    # What long prompts may cost together, and the fewest rows that the oldest prompt gets however deep it is.
    doublings = min(ages) // YOUNG if ages else _DOUBLINGS
    allowance, least = (full / 8 * 2**doublings, full // 32 * 2**doublings) if doublings < _DOUBLINGS else (inf, full)

    rows, scored_rows, chunks = step_rows - len(answers), SCORED_ROWS, []
    oldest, reserved = prompts[0][0], min(max(rows // 16, 1), SCORED_ROWS // 2)
    for sequence, start, job in sorted(prompts, key=lambda prompt: len(prompt[0].tokens) - prompt[1]):
        if sequence is oldest:
            reserved = 0
        most = rows - reserved
        if sequence in long:
            most = int(min(most, max(allowance / _row_cost(start), least if sequence is oldest else 0)))
        chunk = _chunk(sequence, job, start, most, scored_rows - reserved)
        if chunk.end > start:
            chunks.append(chunk)
            rows -= chunk.end - start
            scored_rows -= chunk.logit_rows if _is_scoring(sequence, job) else 0
            allowance -= (chunk.end - start) * _row_cost(start) if sequence in long else 0
    return sorted(chunks, key=lambda chunk: chunk.sequence.id)


def _with_whole_spans(chunks: list[Chunk], running: Mapping[Sequence, Job], spare_rows: int) -> list[Chunk]:
    """The oldest come first, so each prompt gets the spare rows in the end."""
    whole = []
    for chunk in chunks:
        sequence, start = chunk.sequence, chunk.start
        if span := sequence.span_around(chunk.end):
            end = span[1] if span[1] - chunk.end <= spare_rows else span[0]
            spare_rows -= max(end - chunk.end, 0)
            chunk = _chunk(sequence, running[sequence], start, end - start, end)
        if chunk.end > start:
            whole.append(chunk)
    return whole


def _row_cost(position: int) -> float:
    return 1 + position / _DEPTH


def _is_scoring(sequence: Sequence, job: Job) -> bool:
    return job.scores is not None and len(job.scores) < len(sequence.request.prompt) - 1


def _chunk(sequence: Sequence, job: Job, start: int, rows: int, scored_rows: int) -> Chunk:
    length = len(sequence.tokens)
    end = min(length, start + rows)
    if not _is_scoring(sequence, job):
        return Chunk(sequence, start, end, int(end == length))
    # Row p scores token p + 1. A resumed choice's own tokens are not scored again.
    scored, last = len(job.scores or ()), len(sequence.request.prompt) - 1 if sequence.made else length
    end = min(end, last, scored + scored_rows)
    return Chunk(sequence, start, end, max(0, end - scored))
