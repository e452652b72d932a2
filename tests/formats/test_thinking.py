"""Reasoning on a real model, whose template is replaced by one that opens a thought. Its calls are XML."""

import json

import openai
import pytest

from tests.processes import SMALL_MODEL, serve

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n"
    "{% if enable_thinking is false %}</think>\n{% endif %}{% endif %}"
)
CLOSING_TOKENS = 3  # "</think>" is spelled out


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    path = tmp_path_factory.mktemp("thinking") / "template.jinja"
    path.write_text(TEMPLATE)
    with (
        serve(SMALL_MODEL, "--chat-template", path, "--tool-format", "qwen3-coder", "--context-length", 512) as served,
        openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused", max_retries=0) as client,
    ):

        def ask(stream=False, **body):
            messages = [{"role": "user", "content": "Why is the sea salty?"}]
            body = {"temperature": 0, "max_tokens": 24, "thinking_budget": 10} | body
            return client.chat.completions.create(model=served.model, messages=messages, stream=stream, extra_body=body)

        yield ask


def test_the_budget_closes_the_thought_and_its_tokens_are_counted(ask):
    reply = ask(min_tokens=24)
    message = reply.choices[0].message
    assert message.reasoning_content
    assert message.content
    assert "think>" not in message.reasoning_content + message.content
    assert reply.usage.completion_tokens_details.reasoning_tokens == 10 + CLOSING_TOKENS
    deltas = [chunk.choices[0].delta.model_dump() for chunk in ask(stream=True, min_tokens=24)]
    for field in ("reasoning_content", "reasoning", "content"):
        assert "".join(delta.get(field) or "" for delta in deltas) == getattr(message, field)


def test_stops_and_schemas_apply_only_to_the_answer(ask):
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": {"a": "b c"}}}}
    whole = ask(response_format=schema, max_tokens=40).choices[0].message
    assert "s" in whole.reasoning_content
    assert json.loads(whole.content) == {"a": "b c"}
    cut = ask(response_format=schema, stop=["s", "b c"], max_tokens=40).choices[0].message
    assert (cut.reasoning_content, cut.content) == (whole.reasoning_content, whole.content.split("b c")[0])


def test_a_call_follows_the_thought(ask):
    parameters = {"properties": {"sea": {"enum": ["Baltic"]}, "depth": {"const": 5}}, "required": ["sea", "depth"]}
    tools = [{"type": "function", "function": {"name": "sample", "parameters": parameters}}]
    (choice,) = ask(tools=tools, tool_choice="required", parallel_tool_calls=False, max_tokens=120).choices
    assert choice.message.reasoning_content
    assert (choice.message.content or "", choice.finish_reason) == ("", "tool_calls")
    assert json.loads(choice.message.tool_calls[0].function.arguments) == {"sea": "Baltic", "depth": 5}


def test_a_template_variable_turns_thinking_off(ask):
    reply = ask(chat_template_kwargs={"enable_thinking": False}, min_tokens=4, max_tokens=4)
    assert reply.choices[0].message.content
    assert reply.usage.completion_tokens_details.reasoning_tokens == 0
