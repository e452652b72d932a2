"""Each limit lets its own value through, and refuses one more before the model sees anything."""

import json
import threading
from contextlib import closing

import pytest

from tokenport.v1 import inference_pb2 as pb
from tokenport_gateway.core import routes
from tokenport_gateway.limits import HttpLimits
from tokenport_server.errors import RequestError
from tokenport_server.limits import RequestLimits
from tokenport_server.rpc.sizes import check_sizes
from tokenport_server.text.request import Chat, Message

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HTTP = HttpLimits(
    max_body_size=200_000, max_json_depth=10, max_json_values=500, max_json_objects=50, max_json_keys=90, max_prompts=5
)
RPC = RequestLimits(
    max_rpc_size=150_000,
    max_messages=3,
    max_tools=2,
    max_stops=4,
    max_stop_length=6,
    max_choices=7,
    max_inputs=2,
    max_schema_length=100,
    max_schema_keys=3,
)


@pytest.fixture(scope="module")
def api(module_stack):
    with module_stack.tiers(rpc_limits=RPC, limits=HTTP) as tiers:
        yield tiers.http


def tools(count):
    return [{"type": "function", "function": {"name": f"f{i}"}} for i in range(count)]


@pytest.mark.parametrize(
    ("most", "fields", "status", "param"),
    [
        (3, lambda n: {"messages": [{"role": "user", "content": "a"}] * n}, 400, "messages"),
        (12, lambda n: {"messages": [{"role": "user", "content": [{"text": "a"}] * n}]}, 400, "messages"),
        (2, lambda n: {"tools": tools(n), "tool_choice": "none"}, 400, "tools"),
        (4, lambda n: {"stop": ["x"] * n}, 400, "stop"),
        (6, lambda n: {"stop": "x" * n}, 400, "stop"),
        (7, lambda n: {"n": n}, 400, "n"),
        (100, lambda n: {"regex": "a" * n}, 400, "regex"),
        (3, lambda n: {"json_schema": {f"x-{i}": 1 for i in range(n)}}, 400, "json_schema"),
        (9, lambda n: {"other": json.loads("[" * n + "]" * n)}, 400, "other"),
        (499, lambda n: {"other": [1] * n}, 413, None),
        (48, lambda n: {"other": [{}] * n, "pad": "a" * 100}, 413, None),
        (88, lambda n: {"other": dict.fromkeys(range(n))}, 413, None),
    ],
)
def test_a_limit_is_exact(api, stack, most, fields, status, param):
    refused = api.chat(**fields(most + 1))
    assert (refused.status, refused.refusal[2]) == (status, param)
    assert stack.backend.streams.empty()
    assert api.chat(**fields(most)).status == 200


def test_batches_are_bounded(api, stack):
    assert api.complete(prompt=["a"] * 6).refusal == (400, "invalid_value", "prompt")
    assert api.complete(prompt=["a"] * 5, suffix="a" * 190_000).refusal == (413, "request_too_large", None)
    assert api.post("/v1/embeddings", input=["a"] * 3).refusal == (400, "invalid_value", "input")
    assert api.post("/v1/rerank", query="a", documents=["a"] * 3).refusal == (400, "invalid_value", "documents")
    assert api.complete(prompt="a" * 160_000).refusal == (413, "request_too_large", None)
    assert stack.backend.streams.empty()
    assert api.complete(prompt=["a"] * 5).status == 200


@pytest.mark.parametrize(
    "build",
    [
        lambda ids: pb.GenerateRequest(token_ids={"ids": ids}),
        lambda ids: pb.GenerateRequest(resume={"prompt_token_ids": ids[:2], "choices": [{"token_ids": ids[2:]}]}),
        lambda ids: pb.DetokenizeRequest(token_ids=ids),
    ],
    ids=["prompt", "resume", "detokenize"],
)
def test_token_ids_are_counted_before_they_are_read(build):
    check_sizes(build([1] * 5), RequestLimits(max_token_ids=5))
    with pytest.raises(RequestError, match="has 6 ids; the limit is 5"):
        check_sizes(build([1] * 6), RequestLimits(max_token_ids=5))


def test_a_vast_earlier_thought_is_not_tokenized(stack):
    chat = Chat((Message("assistant", "a", reasoning="a" * 3_000_000), Message("user", "b")))
    with pytest.raises(RequestError, match="the limit is 2,000,000"):
        stack.model.tokenize(chat)


def test_punctuation_inside_a_string_is_not_counted(api):
    assert api.chat(other=['\\",[{' * 2000 + "\\", "[," * 2000]).status == 200


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(("path", "status"), [(COMPLETIONS, 413), ("/nothing", 404)])
def test_a_client_that_sends_everything_before_it_reads_gets_its_refusal(api, chunked, path, status):
    chunks = [b" " * 2**20] * 20
    assert (
        api.send("POST", path, iter(chunks) if chunked else b"".join(chunks), {"Connection": "close"}).status == status
    )


@pytest.mark.parametrize(
    ("headers", "start"),
    [
        ({"Content-Length": str(10**12)}, b"{"),
        ({"Content-Length": str(10**12), "Expect": "100-continue"}, b""),
        ({"Transfer-Encoding": "chunked"}, b"fffffff\r\n" + b" " * 300_000),
    ],
    ids=["declared", "asking first", "chunked"],
)
def test_the_refusal_does_not_wait_for_the_end_of_the_body(api, headers, start):
    with closing(api.open("POST", COMPLETIONS, start, headers)) as connection, connection.getresponse() as response:
        assert (response.status, json.load(response)["error"]["code"]) == (413, "request_too_large")


def test_others_are_served_while_a_large_body_is_parsed(api, monkeypatch):
    parse, parsing, go_on = routes.parse, threading.Event(), threading.Event()

    def slow_parse(raw, *rest):
        if len(raw) > 100_000:
            parsing.set()
            assert go_on.wait(5)
        return parse(raw, *rest)

    monkeypatch.setattr(routes, "parse", slow_parse)
    with closing(api.open("POST", CHAT, {"messages": "a", "other": "a" * 100_000})) as large:
        assert parsing.wait(5)
        assert api.chat().status == 200
        go_on.set()
        assert large.getresponse().status == 200
