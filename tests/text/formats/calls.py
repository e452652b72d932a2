"""Tools to offer, and a parser's whole result."""

from tests.text.matching import tool
from tokenport_server.text.formats.parser import TurnParser
from tokenport_server.text.formats.shape import Shape
from tokenport_server.text.grammar import OutputFormat
from tokenport_server.text.tools.offer import ToolText

PLACE = {
    "type": "object",
    "properties": {"lat": {"type": "number"}},
    "required": ["lat"],
    "additionalProperties": False,
}
TOOLS = [
    tool(
        "plan",
        {
            "city": {"type": "string", "description": "Where to."},
            "days": {"type": "integer", "minimum": 1, "maximum": 9},
            "unit": {"enum": ["c", "f"], "type": "string"},
            "sunny": {"type": "boolean"},
            "note": {"anyOf": [{"type": "string", "maxLength": 6}, {"type": "null"}]},
            "stops": {"type": "array", "items": {"$ref": "#/$defs/place"}, "maxItems": 2},
        },
        required=["city", "days"],
        **{"$defs": {"place": PLACE}},
    ),
    tool("plan.b", {"code": {"type": "string", "pattern": "^[A-Z]{2}$"}, "size": {"type": ["integer", "null"]}}),
    ToolText("ping"),
]
TRIP = {"city": 'Zü "}\\ \n<b>', "days": 3, "unit": "c", "sunny": True, "note": None, "stops": [{"lat": -1.5}]}


def parse(form, offer, markers, pieces, cut=False, formed=False):
    """The text, each call's name and arguments, and whether the calls are whole."""
    parser = TurnParser(Shape(markers, OutputFormat("regex", (".*",)) if formed else None, (form, offer)))
    text, calls = "", []
    for piece in pieces:
        text += parser.feed(piece)
        for part in parser.take()[1]:
            if part.name:
                calls.append([part.name, ""])
            assert part.index == len(calls) - 1
            calls[-1][1] += part.arguments
    return text + parser.finish("", cut), calls, parser.called
