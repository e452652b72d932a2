"""Two turns of each coding agent, in the shape that it sends them, against a real server."""

import json

import pytest

from tests.gateway.scripted import Http

RULES = "Work in small steps, and say what you changed. " * 45
QUESTION = "When is high water? See tide.txt."
ARGUMENTS = {"limit": 5, "path": "tide.txt"}
READ = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {
        "path": {"type": "string"},
        "limit": {"type": "integer", "exclusiveMinimum": 0, "maximum": 2**53 - 1},
    },
    "required": ["path"],
    "additionalProperties": False,
}


def codex(turn):
    def message(role, text, kind="input_text"):
        return {"type": "message", "id": "msg_1", "role": role, "content": [{"type": kind, "text": text}]}

    read = {"type": "function", "name": "read", "strict": False, "parameters": READ}
    lines = {"type": "grammar", "syntax": "lark", "definition": 'start: ("+" /(.*)/ LF)+\n%import common.LF'}
    first = [message("developer", RULES), message("developer", "You may read files."), message("user", QUESTION)]
    second = [
        message("assistant", "One moment.", "output_text") | {"status": "completed"},
        {
            "type": "function_call",
            "namespace": "files",
            "name": "read",
            "arguments": json.dumps(ARGUMENTS),
            "call_id": "c1",
        },
        {"type": "function_call_output", "id": "fco_1", "call_id": "c1", "output": "14:05"},
    ]
    return "/v1/responses", {
        "input": first + second * turn,
        "tools": [
            {"type": "namespace", "name": "files", "description": "The folder.", "tools": [read]},
            {"type": "custom", "name": "append", "description": "Adds lines.", "format": lines},
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "client_metadata": {"turn_id": f"turn {turn}"},
        "max_output_tokens": 1,
    }


def claude_code(turn):
    marked = {"cache_control": {"type": "ephemeral"}}
    found = [{"type": "tool_reference", "tool_name": "Read"}]
    first = [{"role": "user", "content": [{"type": "text", "text": QUESTION}]}, {"role": "system", "content": RULES}]
    second = [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "Find", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": found, **marked}]},
    ]
    billing = f"x-anthropic-billing-header: cc_version=2.1.0; cc_entrypoint=cli; cch={turn}0000;"
    return "/v1/messages?beta=true", {
        "system": [{"type": "text", "text": billing}, {"type": "text", "text": "You help with code.", **marked}],
        "messages": first + second * turn,
        "tools": [
            *[{"name": "Read", "input_schema": READ, "defer_loading": True}] * turn,
            {"name": "Find", "description": "Finds a tool.", "input_schema": {"type": "object", "properties": {}}},
        ],
        "metadata": {"user_id": "someone"},
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
        "max_tokens": 1,
    }


def opencode(turn):
    call = {"id": "c1", "type": "function", "function": {"name": "read", "arguments": json.dumps(ARGUMENTS)}}
    second = [
        {"role": "assistant", "content": "One moment.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "14:05"},
    ]
    return "/v1/chat/completions", {
        "messages": [{"role": "system", "content": RULES}, {"role": "user", "content": QUESTION}, *second * turn],
        "tools": [{"type": "function", "function": {"name": "read", "description": "Reads.", "parameters": READ}}],
        "tool_choice": "auto",
        "stream_options": {"include_usage": True},
        "max_tokens": 1,
    }


def tokens_read(reply):
    """How many the prompt had, and how many of them were cached."""
    assert reply.status == 200, reply.text
    usage = (
        reply.chunks[-1].get("usage") or reply.chunks[-1].get("response", {}).get("usage") or reply.chunks[-2]["usage"]
    )
    if "cache_read_input_tokens" in usage:
        return usage["input_tokens"] + usage["cache_read_input_tokens"], usage["cache_read_input_tokens"]
    name = "input_tokens" if "input_tokens" in usage else "prompt_tokens"
    return usage[name], usage[f"{name}_details"]["cached_tokens"]


@pytest.mark.parametrize("agent", [codex, claude_code, opencode])
def test_the_second_turn_finds_the_first_in_the_cache(served, agent):
    (first, _), (second, cached) = (
        tokens_read(Http(served.url).post(path, **body, stream=True)) for path, body in map(agent, (0, 1))
    )
    assert 0.9 * first <= cached < second
