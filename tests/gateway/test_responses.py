import json

import openai
import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from tests.gateway.scripted import CITY, CRASH, HELLO, LENGTH, MODEL, STOP, THINKS_AND_CALLS, Failure
from tokenport.v1 import inference_pb2 as pb

WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": True}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def events(api, **fields):
    """The stream's events, each checked against the SDK's own type."""
    chunks = api.post("/v1/responses", input="Hi", stream=True, **fields).chunks
    assert [chunk["sequence_number"] for chunk in chunks] == list(range(len(chunks)))
    return [EVENT.validate_python(chunk) for chunk in chunks]


def test_events_come_in_order(api):
    assert [event.type.removeprefix("response.") for event in events(api)] == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("output_text.delta", "output_text.delta", "output_text.done"),
        *("content_part.done", "output_item.done", "completed"),
    ]


def test_each_item_is_done_as_the_final_response_has_it(api, backend):
    backend.script = THINKS_AND_CALLS
    *steps, last = events(api, tools=[WEATHER], tool_choice={"type": "function", "name": "weather"})
    assert [step.item for step in steps if step.type == "response.output_item.done"] == last.response.output
    assert [item.type for item in last.response.output] == ["reasoning", "message", "function_call", "function_call"]
    assert (backend.requests[0].chat.tool_choice, backend.requests[0].chat.tool_name) == (
        pb.TOOL_CHOICE_NAMED,
        "weather",
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_round_trip_makes_one_assistant_turn(sdk, backend, stream):
    backend.script = THINKS_AND_CALLS
    ask = {"model": MODEL, "instructions": "Be brief", "input": "Weather?", "tools": [WEATHER]}
    if stream:
        with sdk.responses.stream(**ask) as pieces:
            first = pieces.get_final_response()
    else:
        first = sdk.responses.create(**ask)
    assert (first.output_text, first.usage.output_tokens_details.reasoning_tokens) == ("I will look.", 1)
    result = {"type": "function_call_output", "call_id": "c1", "output": "rain"}
    items = [{"role": "user", "content": "Weather?"}, *(item.to_dict() for item in first.output), result]
    sdk.responses.create(**ask | {"input": items})
    system, _, turn, tool = backend.requests[1].chat.messages
    assert (system.role, tool.role, tool.tool_call_id) == (pb.ROLE_SYSTEM, pb.ROLE_TOOL, "c1")
    assert (turn.reasoning, turn.content[0].text) == ("Hmm.", "I will look.")
    assert [(c.id, json.loads(c.arguments)["city"]) for c in turn.tool_calls] == [("c1", "Oslo"), ("c2", "Lima")]


def test_parse_sends_the_schema_and_reads_the_answer(sdk, backend):
    backend.script = [pb.Choice(text='{"city": "Oslo"}', finish_reason=STOP)]
    place = pydantic.create_model("Place", city=str)
    assert sdk.responses.parse(model=MODEL, input="Hi", text_format=place).output_parsed == place(city="Oslo")
    sent = backend.requests[0].output_format
    assert (sent.strict, json.loads(sent.json_schema)["required"]) == (True, ["city"])


def test_a_cut_answer_is_incomplete_even_with_no_text(api, sdk, backend):
    backend.script = [pb.Choice(finish_reason=LENGTH)]
    last = events(api)[-1]
    assert last.type == "response.incomplete"
    for response in (last.response, sdk.responses.create(model=MODEL, input="Hi")):
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert [(item.status, item.content[0].text) for item in response.output] == [("incomplete", "")]


def test_a_failure_in_mid_stream_is_flat_and_nested(api, sdk, backend):
    backend.script = [HELLO[0], CRASH]
    *_, error, failed = events(api)
    assert (error.code, error.error["code"], failed.response.status) == ("internal", "internal", "failed")
    with pytest.raises(openai.APIError):
        list(sdk.responses.create(model=MODEL, input="Hi", stream=True))


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "store: false"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]", "store: false"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0]", "input_file"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tools[0].type", "web_search"),
    ],
)
def test_state_files_and_hosted_tools_are_refused(api, fields, param, words):
    reply = api.post("/v1/responses", **{"input": "Hi", **fields})
    assert (reply.refusal, words in reply.text) == ((400, "unsupported", param), True)


@pytest.mark.parametrize(("field", "param"), [("max_tokens", "max_output_tokens"), ("chat.messages[1].role", "input")])
def test_the_model_servers_refusal_names_this_dialects_field(api, backend, field, param):
    backend.refuse = lambda _: Failure(field=field)
    assert api.post("/v1/responses", input="Hi").refusal == (400, "invalid_value", param)
