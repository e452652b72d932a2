"""Mistral: [TOOL_CALLS] and a JSON array of calls or, in newer models, [TOOL_CALLS]name[ARGS]{...} for each call."""

from collections.abc import Sequence
from dataclasses import replace

from tokenport_server.text.markers import Marker
from tokenport_server.text.tools.format import GAP, NAME_KEY, Call, ToolFormat, arguments_key, to_json

_CALLS = Marker("[TOOL_CALLS]")
_ID = "[A-Za-z0-9]{9}"  # the model's own is dropped: ours is the same on every replica, and never repeats


def _write_array(calls: Sequence[Call]) -> str:
    return _CALLS + to_json([{"name": call.name, "arguments": call.arguments, "id": call.id} for call in calls])


MISTRAL = ToolFormat(
    opening=(_CALLS, GAP, r"\[", GAP, NAME_KEY),
    naming=(arguments_key("arguments"),),
    closing=(rf'(?:,{GAP}"id":{GAP}"{_ID}")?{GAP}\}}',),
    between=(",", GAP, NAME_KEY),
    ending=(GAP, r"\]"),
    write=_write_array,
    short_ids=True,
)

MISTRAL_ARGS = ToolFormat(
    opening=(_CALLS,),
    naming=(Marker("[ARGS]"),),
    between=(_CALLS,),
    write=lambda calls: "".join(f"{_CALLS}{call.name}[ARGS]{to_json(call.arguments)}" for call in calls),
    short_ids=True,
)

MISTRAL_IDS = replace(
    MISTRAL_ARGS,
    naming=(Marker("[CALL_ID]"), _ID, Marker("[ARGS]")),
    write=lambda calls: "".join(f"{_CALLS}{c.name}[CALL_ID]{c.id}[ARGS]{to_json(c.arguments)}" for c in calls),
)
