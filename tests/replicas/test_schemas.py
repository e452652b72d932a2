"""Schemas that the grammar cannot enforce, through the real service over a stand-in for a model."""

import asyncio
import json

import grpc
import pytest

from tests.replicas.synthetic import Fleet
from tests.rpc.calls import chat, details
from tokenport.v1 import inference_pb2 as pb
from tokenport.v1.inference_pb2_grpc import InferenceServiceStub

BITS = {"type": "array", "items": {"enum": [0, 1]}, "minItems": 2, "maxItems": 2, "uniqueItems": True}


def streams(model, *requests):
    """Each request's events, and its error or None."""

    async def one(stub, request):
        events = []
        try:
            async for event in stub.GenerateStream(request):
                events.append(event)
        except grpc.RpcError as error:
            return events, error
        return events, None

    async def main():
        async with Fleet(model) as fleet, grpc.aio.insecure_channel((await fleet.add()).address) as channel:
            return [await one(InferenceServiceStub(channel), request) for request in requests]

    return asyncio.run(main())


def ask(schema=BITS, **fields):
    form = {"json_schema": json.dumps(schema)}
    return pb.GenerateRequest(**{"prompt": "Hi", "max_tokens": 200, "seed": 1, "output_format": form} | fields)


def text_of(events):
    return "".join(event.delta.text for event in events)


def test_an_answer_fails_exactly_if_it_breaks_its_schema_even_if_it_was_resumed(model):
    requests = [ask(seed=seed) for seed in range(8)]
    results = streams(model, *requests)
    assert {error is None for _, error in results} == {True, False}
    for request, (events, error) in zip(requests, results, strict=True):
        assert (error is None) == (len(set(json.loads(text_of(events)))) == 2)
        assert any(event.delta.finish_reason or event.HasField("usage") for event in events) == (error is None)
        if error:
            assert details(error) == ("SCHEMA_MISMATCH", "output_format.json_schema")
            assert "`uniqueItems`" in error.details()
        accepted, made = events[0].accepted, [token for event in events for token in event.delta.token_ids]
        request.resume.CopyFrom(pb.Resume(fingerprint=accepted.fingerprint, choices=[{"token_ids": made[:-1]}]))
        request.resume.prompt_token_ids.extend(accepted.prompt_token_ids)
    resumed = streams(model, *requests)
    assert [error and error.details() for _, error in resumed] == [error and error.details() for _, error in results]


def test_an_answer_that_the_caller_cuts_is_not_failed(model):
    twins = BITS | {"items": {"const": 0}}
    results = streams(model, ask(twins, max_tokens=3), ask(twins, stop=["]"]), ask(twins))
    assert [error is None for _, error in results] == [True, True, False]


def test_a_schema_that_cannot_be_checked_is_refused_before_it_is_answered(model):
    ((events, error),) = streams(model, ask({"type": "null", "not": {"$ref": "#/$defs/gone"}}))
    assert (events, details(error)) == ([], ("INVALID_VALUE", "output_format.json_schema"))


def calling(*properties, strict=False):
    schemas = ({"type": "object", "properties": each, "required": list(each)} for each in properties)
    tools = [pb.Tool(name=f"f{i}", parameters=json.dumps(schema), strict=strict) for i, schema in enumerate(schemas)]
    offer = chat("Hi", tools=tools, tool_choice=pb.TOOL_CHOICE_REQUIRED, parallel_tool_calls=False)
    return pb.GenerateRequest(chat=offer, max_tokens=600, seed=1)


def arguments_of(events):
    return json.loads("".join(call.arguments for event in events for call in event.delta.tool_calls))


def test_a_loose_tool_never_fails_the_chat_and_a_strict_one_does(model):
    unreadable = {"a": {"enum": ["x"], "pattern": "(unclosed"}, "b": {"type": "boolean", "minimum": "?"}}
    unmet = {"a": BITS | {"items": {"const": 0}}}
    repeated = {"a": {"patternProperties": {"^k$": {"const": 0}}, "additionalProperties": False}}
    repeated["a"] |= {"type": "object", "minProperties": 2, "maxProperties": 2}  # its grammar writes the one key twice
    loose, twins, refused, broken = streams(
        model, calling(unreadable), calling(unmet), calling(unreadable, strict=True), calling(repeated, strict=True)
    )
    assert (loose[1], arguments_of(loose[0])["a"], type(arguments_of(loose[0])["b"])) == (None, "x", bool)
    assert (twins[1], arguments_of(twins[0])) == (None, {"a": [0, 0]})
    assert details(refused[1]) == ("INVALID_VALUE", "chat.tools[0].parameters")
    assert details(broken[1]) == ("SCHEMA_MISMATCH", "chat.tools[0].parameters")


@pytest.mark.parametrize("count", [1, 7])
def test_any_number_of_tools_that_nothing_satisfies_leave_a_chat_alone(model, count):
    request = calling(*[{"a": {"allOf": [{"const": 1}, {"const": 2}]}}] * count)
    request.max_tokens = 1
    assert streams(model, request)[0][1] is None
