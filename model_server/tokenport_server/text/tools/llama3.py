"""Llama 3.1 to 3.3: one {"name": ..., "parameters": {...}}, after <|python_tag|> or as the whole answer."""

from collections.abc import Sequence

from tokenport_server.text.markers import Marker
from tokenport_server.text.tools.format import GAP, Call, ToolFormat, arguments_key, to_json


def _write(calls: Sequence[Call]) -> str:
    return "\n".join(to_json({"name": call.name, "parameters": call.arguments}) for call in calls)


LLAMA3 = ToolFormat(
    # The models often copy "type" from the tool's definition.
    opening=(Marker("<|python_tag|>"), rf'{GAP}\{{{GAP}(?:"type": ?"function",{GAP})?"name"{GAP}:{GAP}"'),
    naming=(arguments_key("parameters"),),
    closing=(GAP, r"\}"),
    between=None,
    write=_write,
    bare_key="parameters",
)
