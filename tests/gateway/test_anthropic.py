import json

import anthropic
import pytest

from tests.gateway.scripted import CITY, CRASH, HELLO, LENGTH, MODEL, STOP, THINKS_AND_CALLS, Failure
from tokenport.v1 import inference_pb2 as pb

HI = [{"role": "user", "content": "Hi"}]
WEATHER = {"name": "weather", "input_schema": CITY}


@pytest.fixture
def client(api):
    with anthropic.Anthropic(base_url=api.url, api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    def ask(messages=HI, **fields):
        if request.param == "whole":
            return client.messages.create(model=MODEL, max_tokens=9, messages=messages, **fields)
        with client.messages.stream(model=MODEL, max_tokens=9, messages=messages, **fields) as stream:
            return stream.get_final_message()

    return ask


def test_a_tool_round_trip(ask, backend):
    backend.script = THINKS_AND_CALLS
    first = ask(tools=[WEATHER], tool_choice={"type": "any", "disable_parallel_tool_use": True})
    thought, text, *calls = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("Hmm.", "I will look.", "tool_use")
    assert [(call.id, call.input) for call in calls] == [("c1", {"city": "Oslo"}), ("c2", {"city": "Lima"})]
    assert (first.usage.input_tokens, first.usage.cache_read_input_tokens, first.usage.output_tokens) == (3, 4, 3)
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "rain"} for call in calls]
    more = {"role": "user", "content": [*results, {"type": "text", "text": "So?"}]}
    ask([*HI, {"role": "assistant", "content": first.content}, more], system="Be brief", tools=[WEATHER])
    asked, answered = (request.chat for request in backend.requests)
    assert (asked.tool_choice, asked.HasField("parallel_tool_calls")) == (pb.TOOL_CHOICE_REQUIRED, True)
    assert json.loads(asked.tools[0].parameters) == CITY
    roles = [pb.Role.Name(message.role).removeprefix("ROLE_") for message in answered.messages]
    assert roles == ["SYSTEM", "USER", "ASSISTANT", "TOOL", "TOOL", "USER"]
    assert (answered.messages[2].reasoning, answered.messages[4].tool_call_id) == ("Hmm.", "c2")
    assert not answered.continue_final_message


def test_a_final_assistant_turn_is_continued_up_to_a_stop_sequence(ask, backend):
    backend.script = [pb.Choice(text="b", finish_reason=STOP, stop_string="c")]
    message = ask([*HI, {"role": "assistant", "content": "a"}], stop_sequences=["c"])
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "c")
    assert (backend.requests[0].chat.continue_final_message, backend.requests[0].stop) == (True, ["c"])


def test_a_cut_call_says_max_tokens(ask, backend):
    backend.script = [*THINKS_AND_CALLS[3:5], pb.Choice(finish_reason=LENGTH)]
    message = ask(tools=[WEATHER])
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {})


def test_thinking_and_a_schema_reach_the_model_server(ask, backend):
    form = {"format": {"type": "json_schema", "schema": CITY}}
    assert ask(thinking={"type": "enabled", "budget_tokens": 5}, output_config=form).stop_reason == "end_turn"
    ask(thinking={"type": "disabled"})
    on, off = backend.requests
    assert (on.thinking_budget, json.loads(on.output_format.json_schema)) == (5, CITY)
    assert [json.loads(r.chat.chat_template_kwargs)["enable_thinking"] for r in (on, off)] == [True, False]


def test_count_tokens_renders_the_same_chat(client, backend):
    fields = {"model": MODEL, "messages": HI, "system": "Be brief", "tools": [WEATHER]}
    assert client.messages.count_tokens(**fields).input_tokens == 7
    client.messages.create(max_tokens=1, **fields)
    assert backend.requests[0].chat == backend.requests[1].chat


def test_errors_have_anthropics_shape_and_name_the_field(api, ask, backend):
    backend.refuse = lambda _: Failure(field="chat.tools[0].parameters")
    with pytest.raises(anthropic.BadRequestError) as raised:
        ask()
    error = {"type": "invalid_request_error", "message": "tools[0].input_schema: The script says no."}
    assert raised.value.body == {"type": "error", "error": error}
    assert raised.value.request_id == backend.requests[0].request_id
    with pytest.raises(anthropic.BadRequestError, match=r"Could not process image messages\[0\].content\[0\]"):
        ask([{"role": "user", "content": [{"type": "image", "source": {}}]}])
    assert api.get("/v1/messages/batches").json["error"]["type"] == "not_found_error"


def test_a_failure_in_mid_answer_makes_the_sdk_raise(ask, backend):
    backend.script = [HELLO[0], CRASH]
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        ask()


def test_counting_refuses_what_answering_refuses(api, backend):
    backend.refuse = lambda request: Failure(field="chat.messages")
    for path in ("/v1/messages", "/v1/messages/count_tokens"):
        reply = api.post(path, messages=[], structured_outputs={"structural_tag": {}})
        assert (reply.status, "structural_tag" in reply.text) == (400, True)
