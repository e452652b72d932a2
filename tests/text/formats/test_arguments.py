"""In every format: arguments in the model's own order, and schemas that are malformed in places."""

import json

import pytest

from tests.text.formats.calls import TOOLS, TRIP, parse
from tests.text.matching import AS_TEXT, decode, encode, satisfies, tool
from tokenport_server.text.formats.description import Call
from tokenport_server.text.formats.hints import NAMED as FORMATS
from tokenport_server.text.grammar import OutputFormat, build_grammar
from tokenport_server.text.tools.offer import ToolText, read_offer

each_format = pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
INT = {"type": "integer"}


@each_format
@pytest.mark.parametrize("answer", [None, OutputFormat("json_schema", ('{"type": "object", "required": ["name"]}',))])
def test_arguments_may_come_in_any_order(form, answer):
    offer = read_offer(TOOLS)
    text = form.write([Call("a1b2c3d4e", "plan", dict(reversed(TRIP.items())))])
    assert satisfies(build_grammar(AS_TEXT, answer, (form, offer)), text)
    assert json.loads(parse(form, offer, AS_TEXT, decode(encode(text)), formed=bool(answer))[1][0][1]) == TRIP


LOOSE = {
    "a reference to nothing": ({"$ref": "#/$defs/Gone"}, [1], None),
    "a remote reference": ({"$ref": "https://schemas.invalid/a.json", "type": "integer"}, 1, [1]),
    "a reference to no schema": ({"$ref": "#/required"}, 1, None),
    "endless recursion": ({"$ref": "#"}, 1, None),
    "an unknown type": ({"type": "any"}, [1], None),
    "a type of Python's": ({"type": "int"}, 1, 1.5),
    "a type in capitals": ({"type": "ARRAY", "items": {"type": "INTEGER"}}, [1], [True]),
    "a type for a schema": ("boolean", True, 1),
    "null for a schema": (None, 1, None),
    "draft 3": ({"type": "object", "properties": {"a": INT | {"required": True}}}, {"a": 1}, {}),
    "a list for properties": ({"type": "object", "properties": []}, {"a": 1}, 1),
    "an empty enum": (INT | {"enum": []}, 1, 1.5),
    "bounds as text": (INT | {"minimum": "1", "maximum": 5}, 0, 6),
    "bounds that cross": (INT | {"minimum": 5, "maximum": 1}, 3, 1.5),
    "a negative length": ({"type": "array", "minItems": -1, "maxItems": 1}, [], [1, 2]),
    "a key required and forbidden": (
        {"type": "object", "properties": {"a": INT}, "required": ["a", "b"], "additionalProperties": False},
        {"a": 1},
        {},
    ),
}


@pytest.mark.parametrize("name", ["hermes", "qwen3-coder"])
@pytest.mark.parametrize(("schema", "good", "bad"), LOOSE.values(), ids=LOOSE)
def test_what_can_be_understood_of_a_loose_schema_is_enforced(name, schema, good, bad):
    form = FORMATS[name]
    grammar = build_grammar(AS_TEXT, None, (form, read_offer([tool("f", {"x": schema, "n": INT})], "required")))

    def allows(**arguments):
        return satisfies(grammar, form.write([Call("", "f", arguments)]))

    assert (allows(x=good, n=1), allows(x=good, n=[]), allows(x=good)) == (True, False, False)
    assert bad is None or not allows(x=bad, n=1)


@pytest.mark.parametrize("parameters", ['{"type": "string"}', '{"type": ["object", "null"]}', '{"$schema": "mine"}'])
def test_the_arguments_are_an_object_whatever_a_loose_schema_says(parameters):
    form = FORMATS["hermes"]
    grammar = build_grammar(AS_TEXT, None, (form, read_offer([ToolText("f", "", parameters)], "required")))
    assert [satisfies(grammar, form.write([Call("", "f", value)])) for value in ({}, "a", None)] == [True, False, False]
