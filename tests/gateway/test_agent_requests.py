"""What agents send late in a run, in each dialect."""

import pytest

from tests.gateway.scripted import Failure
from tokenport.v1 import inference_pb2 as pb

HI = {"role": "user", "content": "Hi"}


@pytest.mark.parametrize(("given", "text"), [(None, "{}"), ("", "{}"), ('{"a', '{"a'), ([1], "[1]"), ({}, "{}")])
def test_past_arguments_of_any_kind_are_passed_on(api, backend, given, text):
    call = {"name": "f", "arguments": given}
    api.post("/v1/chat/completions", messages=[HI, {"role": "assistant", "tool_calls": [{"function": call}]}])
    api.post("/v1/responses", input=[HI, {"type": "function_call", **call}])
    use = {"type": "tool_use", "name": "f", "input": given}
    api.post("/v1/messages", messages=[HI, {"role": "assistant", "content": [use]}])
    assert [request.chat.messages[1].tool_calls[0].arguments for request in backend.requests] == [text] * 3


def chat_allowing(api, name):
    def tools(*names):
        return [{"type": "function", "function": {"name": each}} for each in names]

    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools(name)}}
    return api.post("/v1/chat/completions", messages=[HI], tools=tools("a", "b"), tool_choice=choice)


def responses_allowing(api, name):
    def tools(*names):
        return [{"type": "function", "name": each} for each in names]

    choice = {"type": "allowed_tools", "mode": "required", "tools": tools(name)}
    return api.post("/v1/responses", input="Hi", tools=tools("a", "b"), tool_choice=choice)


@pytest.mark.parametrize("allowing", [chat_allowing, responses_allowing])
def test_only_allowed_tools_are_offered(api, backend, allowing):
    allowing(api, "b")
    chat = backend.requests[0].chat
    assert ([tool.name for tool in chat.tools], chat.tool_choice) == (["b"], pb.TOOL_CHOICE_REQUIRED)
    assert allowing(api, "c").refusal == (400, "invalid_value", "tool_choice")


@pytest.mark.parametrize("content", ["", "\n", []])
def test_a_blank_final_turn_is_begun_afresh(api, backend, content):
    api.post("/v1/messages", messages=[HI, {"role": "assistant", "content": content}])
    chat = backend.requests[0].chat
    assert (len(chat.messages), chat.continue_final_message) == (1, False)


def test_a_full_context_is_told_in_the_words_that_anthropics_clients_look_for(api, backend):
    backend.refuse = lambda _: Failure(reason="CONTEXT_LENGTH_EXCEEDED", field="chat.messages")
    assert api.post("/v1/messages", messages=[HI]).json["error"]["message"].startswith("prompt is too long")
