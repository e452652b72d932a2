from collections import Counter

from tokenport._pool.routing import Candidate, choose, conversation_key, serving
from tokenport.v1 import inference_pb2 as pb


def key(*turns):
    roles = [pb.ROLE_SYSTEM, *[pb.ROLE_USER, pb.ROLE_ASSISTANT] * len(turns)]
    messages = [{"role": role, "content": [{"text": text}]} for role, text in zip(roles, turns, strict=False)]
    return conversation_key(pb.GenerateRequest(chat={"messages": messages}))


def fleet(count):
    return [Candidate(f"10.0.0.{number}:1", ready=True) for number in range(count)]


def test_a_conversation_keeps_its_key_and_a_shared_system_prompt_does_not_share_one():
    assert key("Be brief.", "Hi") == key("Be brief.", "Hi", "Hello", "Why?") != key("Be brief.", "Ho")


def test_conversations_spread_evenly_and_only_a_lost_replicas_move():
    replicas, keys = fleet(5), [key("", str(number)) for number in range(2000)]
    homes = [choose(replicas, each) for each in keys]
    assert all(330 < count < 470 for count in Counter(homes).values())
    others = replicas[:0:-1]  # without the first, and in another gateway's order
    assert all(choose(others, each) is home for each, home in zip(keys, homes, strict=True) if home in others)


def test_a_much_busier_replica_is_passed_over():
    replicas, popular = fleet(4), key("", "Hi")
    home = choose(replicas, popular)
    for call in range(400):
        chosen = choose(replicas, popular)
        assert chosen is home or call >= 9
        chosen.calls.add(call)
    assert 100 < len(home.calls) <= 131


def test_a_model_whose_replica_is_down_is_not_sent_to_the_others():
    a, b = fleet(2)
    a.models, b.models, a.ready = [pb.Model(name="x")], [pb.Model(name="y")], False
    assert (serving([a, b], "x"), serving([a, b], ""), serving([a, b], "z")) == ([a], [b], [a, b])
