import json

import pytest

from tests.gateway.scripted import CITY, MODEL, THINKS_AND_CALLS
from tokenport.v1 import inference_pb2 as pb

HI = [{"role": "user", "content": "Hi"}]
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}}
SCHEMA = {"json_schema": json.dumps(CITY)}


def test_every_sampling_field_arrives_and_zero_is_not_absent(api, backend):
    fields = {"temperature": 0, "top_p": 0.5, "top_k": -1, "min_p": 0.25, "seed": -(2**63), "n": 1, "max_tokens": 0}
    fields |= {"presence_penalty": 1, "frequency_penalty": -1, "repetition_penalty": 1.5, "min_tokens": 2}
    fields |= {"ignore_eos": True, "stop_token_ids": [9], "echo": True, "logprobs": 0, "suffix": "}", "model": MODEL}
    request_id = api.complete(**fields, stop="END", logit_bias={"7": -100}).headers["x-request-id"]
    expected = pb.GenerateRequest(**fields, prompt="Hi", stop=["END"], logit_bias={7: -100}, request_id=request_id)
    assert backend.requests == [expected]


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_round_trip_keeps_calls_and_reasoning(sdk, backend, stream):
    backend.script = THINKS_AND_CALLS
    ask = {"model": MODEL, "messages": HI, "tools": [WEATHER], "tool_choice": "required"}
    if stream:
        with sdk.chat.completions.stream(**ask, stream_options={"include_usage": True}) as pieces:
            first = pieces.get_final_completion()
    else:
        first = sdk.chat.completions.create(**ask)
    message = first.choices[0].message
    assert (message.reasoning, message.reasoning_content, message.content) == ("Hmm.", "Hmm.", "I will look.")
    assert (first.choices[0].finish_reason, first.usage.completion_tokens_details.reasoning_tokens) == ("tool_calls", 1)
    result = {"role": "tool", "tool_call_id": "c2", "content": [{"type": "text", "text": "rain"}]}
    sdk.chat.completions.create(**ask | {"messages": [*HI, message, result]})
    chat = backend.requests[1].chat
    assert (chat.tool_choice, chat.tools[0].strict) == (pb.TOOL_CHOICE_REQUIRED, True)
    _, turn, tool = chat.messages
    assert [(c.id, json.loads(c.arguments)["city"]) for c in turn.tool_calls] == [("c1", "Oslo"), ("c2", "Lima")]
    assert (turn.reasoning, tool.tool_call_id, tool.content[0].text) == ("Hmm.", "c2", "rain")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"response_format": {"type": "text"}}, {}),
        ({"response_format": {"type": "json_object"}}, {"json_schema": '{"type": "object"}'}),
        ({"response_format": {"type": "json_object", "schema": CITY}}, SCHEMA),
        ({"response_format": {"type": "json_object", "json_schema": CITY}}, SCHEMA),
        ({"response_format": {"type": "json_object"}, "json_schema": CITY}, SCHEMA),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY, "strict": True}}},
            SCHEMA | {"strict": True},
        ),
        ({"guided_json": CITY}, SCHEMA),
        ({"structured_outputs": {"json": json.dumps(CITY)}}, SCHEMA),
        ({"regex": "a+"}, {"regex": "a+"}),
        ({"guided_regex": "a+"}, {"regex": "a+"}),
        ({"structured_outputs": {"choice": ["a"]}}, {"choices": {"values": ["a"]}}),
        ({"guided_choice": ["a"]}, {"choices": {"values": ["a"]}}),
        ({"guided_grammar": 'start: "a"'}, {"grammar": 'start: "a"'}),
    ],
)
def test_each_spelling_of_an_output_format(api, backend, fields, expected):
    assert api.chat(**fields).status == api.complete(**fields).status == 200
    assert [request.output_format for request in backend.requests] == [pb.OutputFormat(**expected)] * 2


def test_thinking_options_reach_the_template_and_the_budget(api, backend):
    api.chat(thinking_token_budget=0, reasoning_effort="none", chat_template_kwargs={"tone": None})
    api.chat(thinking_budget=8, reasoning_effort="low")
    assert [(r.thinking_budget, json.loads(r.chat.chat_template_kwargs)) for r in backend.requests] == [
        (0, {"enable_thinking": False, "tone": None}),
        (8, {"reasoning_effort": "low"}),
    ]
    assert backend.requests[0].HasField("thinking_budget")


def test_embeddings_are_equal_in_base64_and_as_floats(api, sdk, backend):
    decoded = [item.embedding for item in sdk.embeddings.create(model=MODEL, input=["a", "bc"], dimensions=2).data]
    plain = [item["embedding"] for item in api.post("/v1/embeddings", input=["a", "bc"]).json["data"]]
    assert decoded == plain == [[1, -0.5], [2, -0.5]]
    assert backend.requests[0].dimensions == 2
    assert (
        api.post("/v1/embeddings", input="a", encoding_format="base64").json["data"][0]["embedding"] == "AACAPwAAAL8="
    )


@pytest.mark.parametrize("ids", [[1, 2], [[1, 2]]])
def test_token_ids_are_not_embedded(api, ids):
    reply = api.post("/v1/embeddings", input=ids)
    assert reply.refusal == (400, "unsupported", "input")
    assert "check_embedding_ctx_length=False" in reply.text
