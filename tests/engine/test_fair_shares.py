"""Whose turn it is: between tenants, and by priority within one."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.simulation import SimulatedRunner, drain, expected_events, made
from tokenport_server.engine import scheduler
from tokenport_server.engine.loop import Engine
from tokenport_server.engine.messages import TokenRequest
from tokenport_server.engine.scheduler import Limits

examples = settings(derandomize=True, deadline=None, max_examples=40, database=None)


def start(blocks=64, sequences=8, rows=64):
    limits = Limits(blocks, sequences, rows)
    return Engine(SimulatedRunner(limits), limits)


def request(tenant, length=5, max_tokens=1, n=1, priority=0):
    choices = {i: [] for i in range(n)}
    return TokenRequest(prompt=[1] * length, max_tokens=max_tokens, choices=choices, tenant=tenant, priority=priority)


def ended(events):
    return [owner for owner, event in events if getattr(event, "finish", None)]


@examples
@given(st.sampled_from([8, 12, 64]), st.integers(2, 8), st.sampled_from([8, 64]), st.integers(1, 70), st.integers(1, 3))
def test_a_light_tenant_is_served_at_once_while_a_flood_holds_every_place(blocks, sequences, rows, length, n):
    engine, flood = start(blocks, sequences, rows), request(b"flood", max_tokens=150, n=n, priority=-100)
    for request_id in range(1, 12):
        engine.add(request_id, flood)
    events = [event for _ in range(40) for event in engine.step()]
    assert engine.scheduler.waiting
    engine.add(0, request(b"light", length, max_tokens=3))
    for _ in range(2 + length // max(1, rows - sequences + 1) + 3):  # to get in, to read its prompt, to answer
        events += engine.step()
    assert ended(events) == [0]
    for request_id in range(3, 12):
        engine.cancel(request_id)
    answer = [event for owner, event in events if owner == 2] + drain(engine)[2]
    assert made(answer) == expected_events(flood, 0)


@examples
@given(st.sampled_from([5, 6, 64]), st.integers(1, 4), st.integers(1, 3), st.sampled_from([b"0", b"alone"]))
def test_no_request_starves_however_many_more_keep_coming(blocks, sequences, tenants, tenant):
    engine = start(blocks, sequences)
    for request_id in range(1, 300):
        engine.add(request_id, request(b"%d" % (request_id % tenants), 40, max_tokens=4))
        if request_id == 8:
            engine.add(0, request(tenant, 130, max_tokens=20))  # it needs five blocks
        if 0 in ended(engine.step()):
            return
    raise AssertionError("the long request never ended")


def test_two_floods_share_the_places_evenly():
    engine = start()
    for request_id in range(40):
        engine.add(request_id, request(b"first" if request_id < 20 else b"second", max_tokens=100))
        engine.step()
    assert sorted(each.request.tenant for each in engine.scheduler.running) == [b"first"] * 4 + [b"second"] * 4


def test_with_one_place_tenants_take_turns():
    engine = start(sequences=1)
    for request_id, tenant in enumerate([b"a", b"a", b"a", b"b", b"b"]):
        engine.add(request_id, request(tenant))
    assert list(drain(engine)) == [0, 3, 1, 4, 2]


def test_a_lower_priority_number_goes_first():
    engine = start(sequences=1)
    for request_id, priority in enumerate([0, 5, 0, -1]):
        engine.add(request_id, request(b"", priority=priority))
    assert list(drain(engine)) == [3, 0, 2, 1]


def test_a_request_is_overtaken_only_so_often(monkeypatch):
    monkeypatch.setattr(scheduler, "OVERTAKES", 5)
    engine = start(sequences=1)
    for request_id in range(20):
        engine.add(request_id, request(b"", priority=-1 if request_id else 0))
    assert list(drain(engine)).index(0) == 4
