"""For a template that ignores tools, or has a format that we do not know: tools, calls and results as plain turns."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from tokenport_server.text.request import Message
from tokenport_server.text.tools.format import Call, ToolFormat, to_json
from tokenport_server.text.tools.offer import Tool

RESULT_TAGS = ("<tool_response>", "</tool_response>")


def as_plain_turns(messages: Sequence[Message], tools: Sequence[Tool], form: ToolFormat) -> list[Message]:
    plain: list[Message] = []
    for is_result, run in groupby(messages, key=lambda message: message.role == "tool"):
        if is_result:
            plain.append(Message("user", "\n".join(_result(message.text) for message in run)))
        else:
            plain += (_with_calls(message, form) if message.calls else message for message in run)
    if not tools:
        return plain
    if plain[0].role == "system":
        return [replace(plain[0], text=f"{plain[0].text}\n\n{_instructions(tools, form)}"), *plain[1:]]
    return [Message("system", _instructions(tools, form)), *plain]


def _result(text: str) -> str:
    start, end = RESULT_TAGS
    return "\n".join([start, text.replace(end, end.replace("/", "\\/")), end])  # a result cannot close itself


def _with_calls(message: Message, form: ToolFormat) -> Message:
    return replace(message, text=f"{message.text}\n{form.write(message.calls)}".lstrip("\n"), calls=())


def _instructions(tools: Sequence[Tool], form: ToolFormat) -> str:
    listed = "\n".join(to_json(tool.definition["function"]) for tool in tools)
    example = form.write([Call("a1b2c3d4e", "function_name", {"argument_name": "value"})])
    return (
        f"You can call these functions:\n{listed}\n\nTo call one, answer in this form:\n{example}\n"
        "Its result then comes in <tool_response> tags. When you need no function, answer in plain text."
    )
