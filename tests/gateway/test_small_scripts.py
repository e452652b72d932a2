import json
from http.client import IncompleteRead
from urllib.request import urlopen

import pytest

from tests.gateway.scripted import CRASH, HELLO, Failure


def chat(api, **body):
    return urlopen(f"{api.url}/chat", json.dumps(body).encode(), timeout=10)


def test_completion_is_v1_completions(api):
    short, long = (api.post(path, prompt=["a", "b"]).json for path in ("/completion", "/v1/completions"))
    assert [choice["text"] for choice in short["choices"]] == ["Hello", "Hello"]
    assert (short["choices"], short["usage"]) == (long["choices"], long["usage"])


def test_chat_streams_the_plain_text_of_a_raw_prompt(api, backend):
    with chat(api, input="Say <|hi|>", temperature=0, max_new_tokens=9) as reply:
        assert (reply.headers["content-type"], reply.chunked) == ("text/plain; charset=utf-8", True)
        assert reply.read() == b"Hello"
    (request,) = backend.requests
    assert (request.prompt, request.max_tokens, request.HasField("temperature")) == ("Say <|hi|>", 9, True)


def test_a_chat_that_fails_midway_does_not_look_whole(api, backend):
    backend.script = [HELLO[0], CRASH]
    with chat(api, input="a") as reply, pytest.raises(IncompleteRead) as caught:
        reply.read()
    assert caught.value.partial == b"Hel"


def test_chat_refusals_name_its_own_fields(api, backend):
    assert api.post("/chat").refusal == (400, "invalid_value", "input")
    assert api.post("/chat", input="a", n=2).refusal == (400, "unsupported", "n")
    assert api.post("/chat", input="a", max_new_tokens=0).refusal == (400, "invalid_value", "max_new_tokens")
    backend.refuse = lambda _: Failure(field="prompt")
    assert api.post("/chat", input="").refusal == (400, "invalid_value", "input")


def test_shutdown_is_off_without_an_admin_key(api):
    assert api.post("/shutdown").refusal == (403, "admin_off", None)
    assert api.get("/health").json == {"status": "ok"}
