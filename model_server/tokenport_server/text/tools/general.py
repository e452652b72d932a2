"""For a template that ignores tools, or has a format that we do not know: tools, calls and results as plain turns."""

from collections.abc import Sequence
from typing import Any

from tokenport_server.text.tools.format import Call, ToolFormat, to_json
from tokenport_server.text.tools.offer import Tool

Turn = dict[str, Any]


def as_plain_turns(turns: Sequence[Turn], tools: Sequence[Tool], form: ToolFormat) -> list[Turn]:
    plain: list[Turn] = []
    for index, turn in enumerate(turns):
        if turn["role"] == "tool":
            result = turn["content"].replace("</tool_response>", "<\\/tool_response>")
            text = f"<tool_response>\n{result}\n</tool_response>"
            if index and turns[index - 1]["role"] == "tool":
                plain[-1]["content"] += f"\n{text}"
            else:
                plain.append({"role": "user", "content": text})
        elif "tool_calls" in turn:
            calls = form.write([Call(call["id"], **call["function"]) for call in turn["tool_calls"]])
            rest = {key: value for key, value in turn.items() if key != "tool_calls"}
            plain.append(rest | {"content": f"{turn['content']}\n{calls}".lstrip("\n")})
        else:
            plain.append(turn)
    if not tools:
        return plain
    if plain[0]["role"] == "system":
        return [plain[0] | {"content": f"{plain[0]['content']}\n\n{_instructions(tools, form)}"}, *plain[1:]]
    return [{"role": "system", "content": _instructions(tools, form)}, *plain]


def _instructions(tools: Sequence[Tool], form: ToolFormat) -> str:
    listed = "\n".join(to_json(tool.definition["function"]) for tool in tools)
    example = form.write([Call("a1b2c3d4e", "function_name", {"argument_name": "value"})])
    return (
        f"You can call these functions:\n{listed}\n\nTo call one, answer in this form:\n{example}\n"
        "Its result then comes in <tool_response> tags. When you need no function, answer in plain text."
    )
