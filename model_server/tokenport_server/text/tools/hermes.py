"""Hermes, Qwen2.5 and Qwen3: <tool_call>{"name": ..., "arguments": {...}}</tool_call>"""

from collections.abc import Sequence

from tokenport_server.text.markers import Marker
from tokenport_server.text.reasoning import SPACE
from tokenport_server.text.tools.format import GAP, NAME_KEY, Call, ToolFormat, arguments_key, to_json

_OPENING = (Marker("<tool_call>"), SPACE, NAME_KEY)


def _write(calls: Sequence[Call]) -> str:
    bodies = (to_json({"name": call.name, "arguments": call.arguments}) for call in calls)
    return "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


HERMES = ToolFormat(
    opening=_OPENING,
    naming=(arguments_key("arguments"),),
    closing=(GAP, r"\}", SPACE, Marker("</tool_call>")),
    between=(SPACE, *_OPENING),
    ending=(SPACE,),
    write=_write,
)
