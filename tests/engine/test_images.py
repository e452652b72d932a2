"""Sequences with images, under any schedule, beside a tower that takes its time."""

from concurrent.futures import Future
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.simulation import DraftingAndOverlapping, SimulatedRunner, drain, expected_events, made, rows_of
from tokenport_server.engine import budget, cache, images
from tokenport_server.engine.loop import Engine
from tokenport_server.engine.messages import PromptImage, TokenRequest
from tokenport_server.engine.scheduler import Limits

SPAN = 40
BROKEN = b"broken"


@dataclass
class Embeddings:
    digest: bytes
    nbytes: int = 100


class Tower:
    shares_cores = False

    def __init__(self, at_once=False):
        self.at_once, self.asked, self.open = at_once, [], []

    def encode(self, image, proceed):
        self.asked.append(image.digest)
        self.open.append((image.digest, result := Future(), proceed))
        if self.at_once:
            self.finish()
        return result

    def finish(self):
        while self.open:
            digest, result, _ = self.open.pop()
            result.set_exception(ValueError("no")) if digest == BROKEN else result.set_result(Embeddings(digest))


def asking(*digests, lead=40, tail=30, both_ways=True, choices=1, **fields):
    runs = [(lead + at * (SPAN + 1), lead + at * (SPAN + 1) + SPAN) for at in range(len(digests))]
    return TokenRequest(
        prompt=[1] * (lead + len(digests) * (SPAN + 1) + tail),
        images=tuple(
            PromptImage(digest=digest, data=b"", runs=(run,), both_ways=both_ways)
            for digest, run in zip(digests, runs, strict=True)
        ),
        choices={choice: [] for choice in range(choices)},
        **{"max_tokens": 8} | fields,
    )


def new_engine(tower, **limits):
    limits = Limits(**{"blocks": 64, "sequences": 4, "rows": 64, "spare_rows": SPAN} | limits)
    return Engine(SimulatedRunner(limits), limits, tower=tower)


def steps(engine, count):
    return [each for _ in range(count) for each in engine.step()]


def test_others_start_and_end_while_the_tower_works_however_many_wait_for_it():
    engine, text = new_engine(tower := Tower()), asking()
    for number in range(10):
        engine.add(number, asking(bytes([number])))
    engine.add(10, text)
    assert made([event for number, event in steps(engine, 12) if number == 10]) == expected_events(text, 0)
    assert len(tower.asked) == 1


def test_a_cached_prompt_needs_no_embeddings_and_a_kept_image_no_tower(monkeypatch):
    monkeypatch.setattr(images, "_KEPT_BYTES", 100)
    engine = new_engine(tower := Tower(at_once=True))
    cached = []
    for request in (asking(b"a"), asking(b"b"), asking(b"a"), asking(b"b", lead=3)):
        engine.add(0, request)
        cached.append(drain(engine)[0][0].cached_tokens)
    assert (cached, tower.asked) == ([0, 32, 96, 0], [b"a", b"b"])


def test_an_image_that_fails_leaves_the_prefix_that_its_prompt_shares():
    engine, endings = new_engine(Tower(at_once=True)), []
    for request in (asking(b"a", lead=70), asking(BROKEN, lead=70), asking(b"a", lead=70)):
        engine.add(0, request)
        endings.append(drain(engine)[0][0])
    assert "tower failed" in endings[1].error
    assert endings[2].cached_tokens == 128


def test_a_chat_with_many_images_does_not_hold_up_one_with_few():
    engine = new_engine(tower := Tower(at_once=True))
    engine.add(0, asking(b"1", b"2", b"3", b"4"))
    engine.add(1, asking(b"x"))
    drain(engine)
    assert tower.asked.index(b"x") < 2


def test_the_tower_is_told_when_nobody_waits_for_it():
    engine = new_engine(tower := Tower())
    engine.add(0, asking(b"a"))
    steps(engine, 2)
    ((_, _, proceed),) = tower.open
    assert proceed()
    engine.cancel(0)
    steps(engine, 1)
    assert not proceed()


requests = st.builds(
    lambda digests, scored, **fields: asking(*digests, score_prompt=scored, logprobs=0 if scored else None, **fields),
    st.lists(st.sampled_from([b"a", b"a", b"b", b"c", b"d", BROKEN]), max_size=3),
    st.booleans(),
    lead=st.sampled_from([1, 31, 32, 50]),
    tail=st.sampled_from([0, 30]),
    both_ways=st.sampled_from([True, True, False]),
    choices=st.sampled_from([1, 1, 3]),
    max_tokens=st.sampled_from([1, 20]),
    tenant=st.sampled_from([b"", b"other"]),
)


@pytest.mark.parametrize("kind", [SimulatedRunner, DraftingAndOverlapping])
@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    st.lists(st.tuples(requests, st.integers(0, 6), st.none() | st.integers(0, 5)), min_size=1, max_size=6),
    st.sampled_from([7, 9, 40]),
    st.sampled_from([1, 7, 64]),
    st.sampled_from([0, 20]),
)
def test_every_request_ends_and_no_chunk_parts_a_span_or_lacks_its_embeddings(kind, script, blocks, rows, window):
    class Checking(kind):
        def forward(self, chunks):
            for chunk in chunks:
                for image in chunk.sequence.request.images:
                    ((start, end),) = image.runs
                    if image.both_ways and start < chunk.end < end:
                        faults.append("parted")
                    if start < chunk.end and chunk.start < end and image.digest not in chunk.sequence.embeddings:
                        faults.append("lacking")
            super().forward(chunks)

    with pytest.MonkeyPatch.context() as patch:
        for module, name, value in (
            *((images, "_KEPT_BYTES", 100), (images, "_MOST_READY", 1), (images, "_IDLE_SECONDS", 0)),
            *((cache, "_STRIDE", SPAN), (budget, "_CHEAP_ROWS", 32)),
        ):
            patch.setattr(module, name, value)
        window_blocks = window and cache.window_blocks_needed(window, rows + SPAN)
        limits = Limits(blocks, 3, rows, window=window, window_blocks=window_blocks, spare_rows=SPAN)
        runner, tower, faults, events, cancelled = Checking(limits), Tower(), [], [], set()
        engine = Engine(runner, limits, tower=tower)
        for number, (request, count, cancel) in enumerate(script):
            engine.add(number, request)
            events += steps(engine, count)
            tower.finish()
            if cancel is not None and cancel <= number:
                engine.cancel(cancel)
                cancelled.add(cancel)
        tower.at_once = True
        events += [(number, event) for number, rest in drain(engine).items() for event in rest]

    assert not faults
    assert not any(pool.used for pool in engine.scheduler.cache.pools.values())
    assert all(rows_of(step) <= rows + SPAN for step in runner.steps)
    for number, (request, _, _) in enumerate(script):
        for choice in () if number in cancelled else request.choices:
            got = made([event for owner, event in events if owner == number], choice)
            if any(image.digest == BROKEN for image in request.images):
                assert [event.error[:23] for event in got] == ["Could not process image"]
            else:
                assert got == expected_events(request, choice)
