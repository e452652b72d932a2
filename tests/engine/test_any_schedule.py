"""Whatever arrives and however tight the limits, the engine loses nothing and changes no token."""

from collections import defaultdict
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.simulation import (
    COPIES,
    GIVES_NAN,
    RAISES,
    Drafting,
    DraftingAndOverlapping,
    Overlapping,
    SimulatedCopier,
    SimulatedRunner,
    drain,
    expected_events,
    expected_scores,
    made,
    rows_of,
)
from tokenport_server.engine import budget, cache, scheduler
from tokenport_server.engine.blocks import blocks_for
from tokenport_server.engine.loop import Engine
from tokenport_server.engine.messages import PromptRead, Sampling, TokenRequest
from tokenport_server.engine.scheduler import Limits
from tokenport_server.engine.stores import HostStore
from tokenport_server.engine.tiers import LowerTiers

LONGEST = 100 + 2 + 45
tokens = st.integers(0, 19)


@st.composite
def requests(draw):
    # Few stems, so that prefixes are often shared, and equal blocks follow different starts.
    stem = draw(st.sampled_from([[1] * 100, [2] + [1] * 99, [1] * 40 + [3] * 60]))
    length = draw(st.sampled_from([1, 5, 31, 32, 33, 60, 64, 65, 90, 100]))
    ending = draw(st.sampled_from([[], [], [], [4], [5, 6], [7], [8], [RAISES], [GIVES_NAN, 1]]))
    max_tokens = draw(st.sampled_from([0, 1, 3, 20, 45, 45]))
    logprobs = draw(st.sampled_from([None, 0]))
    so_far = st.just([]) | st.lists(tokens, max_size=max_tokens)
    return TokenRequest(
        prompt=stem[:length] + ending,
        max_tokens=max_tokens,
        sampling=Sampling(seed=draw(st.sampled_from([0, 1, COPIES, COPIES + 1]))),
        choices=draw(st.dictionaries(st.integers(0, 4), so_far, min_size=1)),
        stop_tokens=draw(st.frozensets(tokens, max_size=1)),
        logprobs=logprobs,
        score_prompt=logprobs is not None and draw(st.booleans()),
        tenant=(tenant := draw(st.sampled_from([b"", b"", b"other", b"third"]))),
        cache_salt=tenant,
        priority=draw(st.sampled_from([0, 0, -1, 2])),
    )


plain_limits = st.builds(
    Limits,
    blocks=st.sampled_from([0, 1, 2, 4, 20]).map(lambda extra: blocks_for(LONGEST) + extra),
    sequences=st.sampled_from([8, 4, 2, 1]),
    rows=st.sampled_from([64, 33, 7, 1, 512]),
    prefix_caching=st.sampled_from([True, True, False]),
)


@st.composite
def any_limits(draw):
    limits = replace(draw(plain_limits), states=draw(st.sampled_from([0, 0, 3, 4, 6, 9, 30])))
    if window := draw(st.sampled_from([0, 0, 1, 20, 33, 64])):
        blocks = cache.window_blocks_needed(window, limits.rows) + draw(st.sampled_from([0, 1, 3, 20]))
        limits = replace(limits, window=window, window_blocks=blocks)
    return limits


cancels = st.tuples(st.integers(0, 7), st.none() | st.integers(0, 4))
# A request arrives, some steps run, and perhaps something is cancelled.
scripts = st.lists(
    st.tuples(requests(), st.sampled_from([0, 0, 1, 2, 5, 30]), st.none() | cancels), min_size=2, max_size=8
)


@pytest.fixture(scope="module", autouse=True)
def small_thresholds():
    """So that requests of this size pass one another, give way and are read in slices."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler, "GUEST_RATIO", 2)
        patch.setattr(scheduler, "SURE_CHOICES", 2)
        patch.setattr(budget, "_CHEAP_ROWS", 32)
        patch.setattr(cache, "_STRIDE", 16)
        patch.setattr(cache, "_WINDOW_MARGIN", 0)
        yield


@pytest.mark.parametrize("kind", [SimulatedRunner, Drafting, Overlapping, DraftingAndOverlapping])
@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(any_limits(), scripts, st.sampled_from([0, 0, 10_000, 10**6]))
def test_every_request_ends_with_its_own_tokens_and_no_block_or_state_leaks(kind, limits, script, host_bytes):
    runner = kind(limits)
    tiers = LowerTiers(SimulatedCopier(runner), HostStore(host_bytes)) if host_bytes else None
    engine = Engine(runner, limits, tiers=tiers)
    events = defaultdict(list)
    cancelled = {}  # (request, choice) -> its events by then
    for request_id, (request, steps, cancel) in enumerate(script):
        engine.add(request_id, request)
        for _ in range(steps):
            for owner, event in engine.step():
                events[owner].append(event)
        if cancel and cancel[0] <= request_id:
            engine.cancel(*cancel)
            for choice in range(5) if cancel[1] is None else [cancel[1]]:
                cancelled.setdefault((cancel[0], choice), len(made(events[cancel[0]], choice)))
    for owner, rest in drain(engine).items():
        events[owner] += rest

    assert not any(pool.used for pool in engine.scheduler.cache.pools.values())
    assert not runner.known
    for step in runner.steps:
        assert len(step) <= limits.sequences
        assert all(chunk.logit_rows <= chunk.end - chunk.start for chunk in step)
        assert rows_of(step) <= limits.rows
    for request_id, (request, _, _) in enumerate(script):
        broken = max(request.prompt) >= RAISES
        for choice in request.choices:
            got, count = made(events[request_id], choice), cancelled.get((request_id, choice))
            if broken:
                assert [event.finish for event in got] == ["error"][:count]
            else:
                assert got == expected_events(request, choice)[:count]
        if events[request_id] and not broken:
            first, *rest = events[request_id]
            assert first.scores == expected_scores(request)
            assert first.cached_tokens <= (len(request.prompt) if limits.prefix_caching else 0)
            assert not any(isinstance(event, PromptRead) for event in rest)
