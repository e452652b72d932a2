"""How the encoding engine fills its steps. The model is a stand-in that returns an input's first token."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tokenport_server.engine.encoding import EncodeRequest, EncodingEngine, Input

BUDGET = 256
RAISES, GIVES_NAN = -1, -2


class Bench:
    def __init__(self, step_inputs=BUDGET):
        self.engine = EncodingEngine(self._encode, BUDGET, step_inputs)
        self.steps = []  # each one's lengths
        self.events = []

    def _encode(self, inputs):
        self.steps.append([len(each.tokens) for each in inputs])
        if any(each.tokens[0] == RAISES for each in inputs):
            raise RuntimeError("no good")
        return [None if each.tokens[0] == GIVES_NAN else b"%d" % each.tokens[0] for each in inputs]

    def add(self, request_id, lengths, tokens=None):
        tokens = tokens or [request_id * 1000 + index for index in range(len(lengths))]
        inputs = [Input([token] * length, [0] * length) for token, length in zip(tokens, lengths, strict=True)]
        self.engine.add(request_id, EncodeRequest(inputs))

    def step(self):
        self.events += self.engine.step()

    def finish(self):
        while self.engine.busy:
            self.step()

    def done(self, request_id):
        return sum(owner == request_id for owner, _ in self.events)


def test_one_tenants_many_requests_do_not_hold_up_anothers():
    bench = Bench()
    for request_id in range(1, 100):
        bench.add(request_id, [20])
    bench.engine.add(0, EncodeRequest([Input([7] * 100, [0] * 100)], tenant=b"light"))
    bench.step()
    bench.step()
    assert bench.done(0) == 1


def test_callers_share_a_step():
    bench = Bench()
    for request_id in range(16):
        bench.add(request_id, [8 + request_id % 8])
    bench.finish()
    assert (len(bench.steps), len(bench.events)) == (1, 16)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.tuples(st.lists(st.integers(1, 300), min_size=1, max_size=30), st.integers(0, 3)), max_size=6))
def test_every_input_is_answered_once_within_the_budget_and_with_little_padding(arrivals):
    bench = Bench(step_inputs=12)
    for request_id, (lengths, steps) in enumerate(arrivals):
        bench.add(request_id, lengths)
        for _ in range(steps):
            bench.step()
    bench.finish()
    asked = [(r, i, r * 1000 + i) for r, (lengths, _) in enumerate(arrivals) for i in range(len(lengths))]
    assert sorted((owner, event.index, int(event.values)) for owner, event in bench.events) == asked
    for lengths in bench.steps:
        assert len(lengths) == 1 or (len(lengths) * max(lengths) <= BUDGET and len(lengths) <= 12)
        assert max(lengths) - min(lengths) <= max(8, max(lengths) / 4)


def test_a_small_request_passes_a_huge_one():
    bench = Bench()
    bench.add(0, [128] * 1000)
    for _ in range(50):
        bench.step()
    bench.add(1, [3, 20, 60])
    for _ in range(4):
        bench.step()
    assert bench.done(1) == 3


def test_a_huge_request_keeps_its_share_under_a_flood_of_small_ones():
    bench = Bench()
    bench.add(0, [128] * 1000)
    for request_id in range(1, 201):
        bench.add(request_id, [32])
        bench.step()
    assert bench.done(0) * 128 > 0.4 * 200 * 32
    assert sum(owner > 0 for owner, _ in bench.events) > 190


def test_cancelled_work_is_dropped():
    bench = Bench()
    bench.add(0, [128] * 1000)
    bench.add(1, [128] * 3)
    bench.step()
    bench.engine.cancel(0)
    bench.finish()
    assert (bench.done(0), bench.done(1), len(bench.steps)) == (1, 3, 2)


def test_a_failure_ends_only_its_own_request():
    bench = Bench()
    bench.add(0, [4, 10], tokens=[5, 6])
    bench.add(1, [10, 10], tokens=[7, RAISES])
    bench.add(2, [10] * 100, tokens=[8] * 99 + [GIVES_NAN])
    bench.finish()
    errors = {owner: event.error for owner, event in bench.events if event.error}
    assert errors == {1: "The model failed on the input at index 1.", 2: "The model gave NaN on the input at index 99."}
    assert {event.values for owner, event in bench.events if owner == 0} == {b"5", b"6"}
    assert bench.done(2) < 100
