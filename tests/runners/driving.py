"""Start a runner, and read a text's logprobs through it in the kinds of step that an engine plans."""

import random
from itertools import chain, repeat

import torch
from msgspec.structs import replace

from tests.tiny_models import VOCAB
from tokenport_server.decoder.description import Rope, rewrite
from tokenport_server.decoder.families.table import describe
from tokenport_server.engine.blocks import BLOCK_SIZE
from tokenport_server.engine.messages import TokenRequest, Vocabulary
from tokenport_server.engine.sequence import Sequence
from tokenport_server.engine.step import Chunk
from tokenport_server.options import EngineOptions
from tokenport_server.startup import plan
from tokenport_server.startup.start import start_runner


def start(folder, vocab=VOCAB, **options):
    defaults = {"device": "cpu", "threads": 1}  # threads that wait for each other crawl on a busy machine
    return start_runner(EngineOptions(path=str(folder), **defaults | options), lambda: Vocabulary(vocab))


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(3, VOCAB), k=count)


def new_sequence(tokens, number=0, blocks=()):
    request = TokenRequest(prompt=tokens, max_tokens=1, choices={0: []}, logprobs=0, score_prompt=True)
    return Sequence(number, request, 0, list(tokens), blocks=list(blocks))


def run_step(runner, chunks):
    runner.forward(chunks)
    return [[score.logprob for score in outcome.scores] for outcome in runner.sample({})]


def served_logprobs(started, texts, prefill=(45, 5, 30)):
    """Of each text's second token onward. The texts share steps: chunks of `prefill`, then a token at a time."""
    capacity = started.capacity
    free = list(range(capacity.window_blocks or capacity.blocks))
    sequences = [
        new_sequence(text, number, [free.pop() for _ in range(0, len(text), BLOCK_SIZE)])
        for number, text in enumerate(texts)
    ]
    for sequence in sequences if capacity.window_blocks else ():
        sequence.window_blocks = [capacity.window_blocks - 1 - block for block in sequence.blocks]
    logprobs = {sequence: [] for sequence in sequences}
    for size in chain(prefill, repeat(1)):
        gaps = [(each, each.computed, min(each.computed + size, len(each.tokens) - 1)) for each in sequences]
        chunks = [Chunk(each, first, end, end - first) for each, first, end in gaps if first < end]
        if not chunks:
            break
        for each, first, end in gaps if capacity.states else ():  # it writes to two slots in turn
            slot = each.states.get(first, 0)
            each.states = {end: 1 + 2 * each.id + slot % 2, first: slot}
        for chunk, scores in zip(chunks, run_step(started.runner, chunks), strict=True):
            logprobs[chunk.sequence] += scores
            chunk.sequence.computed = chunk.end
    for sequence in sequences:
        started.runner.release(sequence)
    return torch.tensor(list(chain.from_iterable(logprobs.values())))


@torch.no_grad()
def own_logprobs(model, texts):
    def of(text):
        ids = torch.tensor(text)
        logits = model(input_ids=ids[None, :-1], use_cache=False).logits[0]
        return logits.float().log_softmax(-1).gather(1, ids[1:, None])[:, 0]

    return torch.cat([of(text) for text in texts])


def describe_wrongly(monkeypatch, kind, **changes):
    """From now on, these fields of each node of a kind are changed: to a value, or by a function of the right one."""

    def change(node):
        new = {name: to(getattr(node, name)) if callable(to) else to for name, to in changes.items()}
        return replace(node, **new)

    monkeypatch.setattr(plan, "describe", lambda *given, **named: rewrite(kind, change, describe(*given, **named)))


def with_another_rope(monkeypatch):
    describe_wrongly(monkeypatch, Rope, frequencies=lambda right: tuple(each**0.8 for each in right))
