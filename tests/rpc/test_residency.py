"""The policy that decides which models are in memory, with a clock that the test turns."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tokenport_server.catalog.residency import Limits, Residency, State


def hosting(*loaded, **limits):
    """Each of `loaded` has answered one request, at its own position in seconds."""
    residency = Residency("abc", Limits(**limits))
    for now, name in enumerate(loaded):
        assert residency.plan([name], now).load == name
        residency.loaded(name, now)
        residency.admitted(name, now)
        residency.released(name, now)
    return residency


def test_the_least_recently_used_idle_model_makes_way():
    residency = hosting("b", "a", max_loaded=2)
    assert residency.plan(["c"], 5).unload == ["b"]
    assert residency.plan(["c"], 5).load is None  # its memory is not free yet
    residency.unloaded("b")
    assert residency.plan(["c"], 6).load == "c"


def test_a_busy_model_stays_while_an_idle_one_can_go():
    residency = hosting("b", "a", max_loaded=2)
    residency.admitted("b", 0.5)
    assert residency.plan(["c"], 5).unload == ["a"]


def test_a_busy_model_admits_nobody_once_another_waits_for_its_place():
    residency = hosting("a", max_loaded=1)
    residency.admitted("a", 1)
    plan = residency.plan(["b", "a"], 2)
    assert (plan.admit, plan.unload, plan.load) == ([], [], None)
    assert residency.plan(["a"], 3).admit == ["a"]  # the other caller has left


def test_idle_time_counts_from_the_end_of_the_last_request():
    residency = hosting("a", idle_seconds=10)
    residency.admitted("a", 1)
    assert residency.plan([], 100).unload == []
    residency.released("a", 100)
    assert residency.plan([], 105).wake_at == 110
    assert residency.plan([], 110).unload == ["a"]


def test_models_that_did_not_fit_together_are_not_tried_together_again():
    residency = hosting("a")
    assert residency.plan(["b"], 1).load == "b"
    assert not residency.failed("b", 2, for_memory=True)
    assert residency.plan(["b"], 2).unload == ["a"]
    residency.unloaded("a")
    assert residency.plan(["b"], 3).load == "b"
    residency.loaded("b", 4)
    assert residency.plan(["a"], 5).unload == ["b"]


def test_nothing_makes_way_for_a_model_that_does_not_fit_alone():
    residency = hosting()
    residency.plan(["c"], 0)
    assert residency.failed("c", 0, for_memory=True)
    residency.plan(["a"], 0)
    residency.loaded("a", 0)
    assert residency.plan(["c"], 9).load == "c"
    assert residency.failed("c", 9, for_memory=True)
    assert residency.slots["a"].state is State.LOADED


def test_an_engine_that_keeps_dying_is_restarted_ever_more_slowly():
    residency, now, pauses = hosting("a"), 0, []
    for lifetime in [0] * 8 + [60]:
        now += lifetime
        residency.lost("a", now)
        pauses.append(residency.plan([], now).wake_at - now)
        now += pauses[-1]
        assert residency.plan([], now).load == "a"
        residency.loaded("a", now)
    assert pauses == [1, 2, 4, 8, 16, 32, 60, 60, 1]


@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    traffic=st.lists(st.lists(st.tuples(st.sampled_from("abcd"), st.integers(1, 5)), max_size=3), min_size=1),
    max_loaded=st.integers(1, 4),
    memory=st.integers(1, 4),
)
def test_under_endless_traffic_limits_hold_and_nobody_starves(traffic, max_loaded, memory):
    residency = Residency("abcd", Limits(max_loaded, idle_seconds=7))
    slots, waiting, running = residency.slots, [], []
    for now in range(200):
        for slot in slots.values():
            if slot.state is State.UNLOADING:
                residency.unloaded(slot.name)
            elif slot.state is State.LOADING and sum(s.state is State.LOADED for s in slots.values()) >= memory:
                assert not residency.failed(slot.name, now, for_memory=True)
            elif slot.state is State.LOADING:
                residency.loaded(slot.name, now)
        for name in [name for name, end in running if end == now]:
            residency.released(name, now)
        waiting += [(name, length, now) for name, length in traffic[now % len(traffic)]]
        plan = residency.plan(list(dict.fromkeys(name for name, *_ in waiting)), now)
        for name, length, _ in [request for request in waiting if request[0] in plan.admit]:
            residency.admitted(name, now)
            running.append((name, now + length))
        waiting = [request for request in waiting if request[0] not in plan.admit]

        assert all(slots[name].state is State.LOADED for name, end in running if end > now)
        assert sum(slot.state is not State.UNLOADED for slot in slots.values()) <= max_loaded
        assert all(now - came < 50 for *_, came in waiting)
