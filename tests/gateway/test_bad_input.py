import json

import grpc
import pytest

from tests.gateway.scripted import Failure

CHAT = "/v1/chat/completions"


def user(content, **fields):
    return [{"role": "user", "content": content, **fields}]


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_a_body_reads_alike_however_it_was_saved_and_labelled(api, backend, encoding):
    body = '{\r\n"messages": "h\u00e9 🦩"\r\n}'.encode(encoding)
    assert api.send("POST", CHAT, body, {"Content-Type": "application/x-www-form-urlencoded"}).status == 200
    assert backend.requests[0].chat.messages[0].content[0].text == "h\u00e9 🦩"


@pytest.mark.parametrize("body", [b"", b'{"messages": [', b"[]", b"7", b"null", b"\xff\x01", b"[" * 100_000])
def test_a_body_that_is_no_json_object_is_refused(api, body):
    assert api.send("POST", CHAT, body).refusal == (400, "invalid_json", None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("depth", [128, 5000, 100_000])
def test_too_deep_a_field_is_refused_alike_at_any_depth(api, depth, encoding):
    deep = "[" * depth + "]" * depth
    body = '{"messages": "[\u2222\\"", "a": {"b": 1}, "deep": {"c": ' + deep + '}, "z": "z"}'
    reply = api.send("POST", CHAT, body.encode(encoding))
    assert reply.refusal == (400, "invalid_value", "deep")
    assert "128 levels" in reply.text


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": float("inf")}, "top_p"),
        ({"top_p": 10**400}, "top_p"),
        ({"temperature": "hot"}, "temperature"),
        ({"n": True}, "n"),
        ({"n": 1.5}, "n"),
        ({"max_tokens": 2**31}, "max_tokens"),
        ({"seed": 2**63}, "seed"),
        ({"seed": -(10**30)}, "seed"),
        ({"stop": [1]}, "stop[0]"),
        ({"stop_token_ids": [1, 2**40]}, "stop_token_ids[1]"),
        ({"logit_bias": {"the": 1}}, "logit_bias"),
        ({"logit_bias": {"9" * 12: 1}}, "logit_bias"),
        ({"logit_bias": {"1": "much"}}, "logit_bias"),
        ({"messages": None}, "messages"),
        ({"messages": [7]}, "messages[0]"),
        ({"messages": [{"content": "Hi"}]}, "messages[0].role"),
        ({"messages": user("Hi", role="robot")}, "messages[0].role"),
        ({"messages": user("cut \ud83e")}, "messages[0].content"),
        ({"messages": user([{"type": "text"}])}, "messages[0].content[0].text"),
        ({"chat_template_kwargs": {"\ud83e": 1}}, "chat_template_kwargs.?"),
        ({"chat_template_kwargs": {"a": nested(200)}}, "chat_template_kwargs"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"tool_choice": "maybe"}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
    ],
)
def test_a_value_that_cannot_be_sent_is_named(api, backend, fields, param):
    assert api.chat(**fields).refusal == (400, "invalid_value", param)
    assert not backend.requests


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"best_of": 2}, "best_of"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"tools": [{"type": "custom"}]}, "tools[0].type"),
        ({"messages": user([{"type": "input_audio"}])}, "messages[0].content[0]"),
    ],
)
def test_what_would_change_the_answer_is_refused_by_name(api, fields, param):
    assert api.chat(**fields).refusal == (400, "unsupported", param)


def test_null_hints_and_unknown_fields_change_nothing(api, backend):
    schema = api.get("/openapi.json").json["components"]["schemas"]["ChatBody"]
    nulls = dict.fromkeys(schema["properties"].keys() - {"messages"})
    assert {"temperature", "tools", "model"} < nulls.keys()
    for fields in ({}, nulls, {"user": "u", "store": True, "next_year": [1], "best_of": 1, "modalities": ["text"]}):
        assert api.chat(**fields).status == 200
        backend.requests[-1].ClearField("request_id")
        assert backend.requests[-1] == backend.requests[0]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("field", "fields", "param"),
    [
        ("temperature", {}, "temperature"),
        ("chat", {}, "messages"),
        ("chat.messages[2].role", {}, "messages[2].role"),
        ("chat.tools[1].parameters", {}, "tools[1].function.parameters"),
        ("chat.tool_name", {}, "tool_choice"),
        ("logprobs", {}, "top_logprobs"),
        ("max_tokens", {"max_completion_tokens": 1}, "max_completion_tokens"),
        ("output_format.json_schema", {"response_format": {"type": "json_object"}}, "response_format"),
        ("output_format.regex", {"guided_regex": "("}, "guided_regex"),
        ("", {}, None),
    ],
)
def test_the_model_servers_refusal_names_the_callers_field(api, backend, stream, field, fields, param):
    backend.refuse = lambda _: Failure(field=field)
    assert api.chat(stream=stream, **fields).refusal == (400, "invalid_value", param)


@pytest.mark.parametrize(
    ("code", "reason", "expected"),
    [
        ("INVALID_ARGUMENT", "CONTEXT_LENGTH_EXCEEDED", (400, "context_length_exceeded", "prompt")),
        ("NOT_FOUND", "MODEL_NOT_FOUND", (404, "model_not_found", "model")),
        ("UNAVAILABLE", "UNAVAILABLE", (503, "unavailable", None)),
        ("INTERNAL", "INTERNAL", (500, "internal", None)),
    ],
)
def test_reasons_become_statuses_and_codes(api, backend, code, reason, expected):
    backend.refuse = lambda _: Failure(grpc.StatusCode[code], reason, "token_ids")
    assert api.complete().refusal == expected


@pytest.mark.parametrize("mebibytes", [5, 33], ids=["grpc's cap", "the gateway's cap"])
def test_a_request_that_is_too_large_gets_413(api, mebibytes):
    assert api.complete(prompt="a" * (mebibytes << 20)).refusal == (413, "request_too_large", None)


def test_a_batch_is_of_one_kind_and_bounded(api):
    assert api.complete(prompt=["a", 1]).refusal == (400, "invalid_value", "prompt")
    assert api.complete(prompt=["a"] * 2049).refusal == (400, "invalid_value", "prompt")
