import asyncio
import json

import pytest

from tests.text.matching import AS_TEXT, AS_TOKENS, PIECES, satisfies, tool
from tokenport_server.errors import RequestError
from tokenport_server.text.formats.hints import NAMED as FORMATS
from tokenport_server.text.grammar import OutputFormat, build_grammar
from tokenport_server.text.recursion import endless_rule
from tokenport_server.text.tools.offer import ToolText, read_offer
from tokenport_server.text.trial import Trials, trial_processes

TRIALS = Trials(AS_TOKENS.tokens, len(PIECES), trial_processes())


def schema(value, strict=False):
    return OutputFormat("json_schema", (json.dumps(value),), strict)


def tried(form, tools=None):
    grammar = build_grammar(AS_TEXT, form, tools)
    asyncio.run(TRIALS.check(grammar, "output_format"))
    return grammar


PAIR = {"type": "object", "properties": {"z": {"type": "integer"}, "a": {"type": "null"}}, "required": ["a", "z"]}
LIST = {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}, "required": ["next"]}


@pytest.mark.parametrize(
    ("form", "good", "bad"),
    [
        (schema(PAIR), '{\n  "z": 1,\n  "a": null\n}', '{"a": null, "z": 1}'),
        (schema(PAIR | {"x-guidance": {"whitespace_pattern": " +"}}), '{"z":1,"a":null}', '{"z":   1,"a":null}'),
        (schema(LIST, True), '{"next": {"next": null}}', '{"next": {}}'),
        (schema({"type": "object", "propertyNames": {"type": "string"}}, True), '{"a": 1}', "[]"),
        (schema({"type": "string", "pattern": "^(?!a)", "maxLength": 1}), '"a"', '"ab"'),
        (schema({"type": "array", "uniqueItems": True}), "[1, 1]", "1"),
        (schema({"type": "number", "maximum": 1.7976931348623157e308}, True), "1.5", "null"),
        (
            schema({"properties": {"pattern": {"const": {"x-guidance": 1}}}}),
            '{"pattern":{"x-guidance":1}}',
            '{"pattern":{}}',
        ),
        (OutputFormat("json_schema", ('\ufeff{"type":\r\n"null"}',)), "null", "1"),
        (OutputFormat("regex", ("^\\d+/\n[a/]\\/$",)), "12/\na/", "12"),
        (OutputFormat("choices", ("a.b", 'é"\n', "a", "")), 'é"\n', "axb"),
        (OutputFormat("grammar", ('\ufeffstart: "(" start ")" | N\r\nN: /[0-9]+/\r\n',)), "((7))", "(7"),
        (OutputFormat("grammar", ('start: "a" "b"\n%ignore " "',)), "a b", "b"),
    ],
)
def test_a_form_allows_only_its_answers(form, good, bad):
    grammar = build_grammar(AS_TEXT, form)
    assert satisfies(grammar, good)
    assert not satisfies(grammar, bad)


TEXT = {"type": "string"}
PETS = [{"type": "object", "properties": {"kind": {"const": kind}}} for kind in ("cat", "dog")]
ALL_OF = {"allOf": [{"type": "object", "properties": {key: TEXT}, "required": [key]} for key in "ab"]}
KEYED = {"type": "object", "propertyNames": {"$ref": "#/$defs/k"}, "$defs": {"k": TEXT | {"enum": ["a.", "b"]}}}
GENERATED = {
    "tag with a default": ({"oneOf": PETS, "discriminator": {"propertyName": "kind"}}, {"kind": "dog"}, {}),
    "enum as keys": (KEYED | {"additionalProperties": TEXT}, {"a.": "x"}, {"ab": "x"}),
    "undefined": ({"anyOf": [{"not": {}}, TEXT]}, "a", 1),
    "int64": ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, -5, 2**63),
    "float32": ({"type": "number", "minimum": -3.4e38, "maximum": 3.4e38}, 1.5, 10**39),
    "accents in a reference": ({"$ref": "#/definitions/a é", "definitions": {"a é": TEXT}}, "a", 1),
    "null for absent": ({"type": "object", "properties": None, "required": None}, {"a": 1}, 1),
    "unlisted keys": ({"type": "array", "items": PAIR}, [{"z": 1, "a": None}], [{"z": 1, "a": None, "b": 1}]),
    "keys listed in parts": (ALL_OF, {"a": "", "b": ""}, {"a": ""}),
    "bracket in a class": (TEXT | {"pattern": r"^[^[\]\p{Lu}\0]+$"}, "a{", "a["),
    "braces and any character": (TEXT | {"pattern": r"^\<{x}[^]{2}$"}, "<{x}\n.", "<x.."),
}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(("given", "good", "bad"), GENERATED.values(), ids=GENERATED)
def test_what_schema_generators_write_is_enforced(given, good, bad, strict):
    grammar = build_grammar(AS_TEXT, schema(given, strict))
    assert satisfies(grammar, json.dumps(good))
    assert not satisfies(grammar, json.dumps(bad))


@pytest.mark.parametrize(
    ("given", "good", "bad"),
    [
        (TEXT | {"minLength": 2}, "ab", "a"),
        (TEXT | {"enum": ["a"]}, "a", "b"),
        ({"const": 1}, 1, 2),
        (PAIR, {"z": 1, "a": None}, {"z": 1, "a": None, "b": 1}),
        ({"anyOf": [TEXT, {"type": "integer"}]}, 1, True),
        ({"oneOf": PETS, "discriminator": {"propertyName": "kind"}}, {"kind": "dog"}, {}),
        ({"$ref": "#"}, {"nullable": None}, {}),
        ({"allOf": [{"$ref": "#"}]}, {"nullable": None}, 1),
    ],
)
def test_openapis_nullable_allows_null_and_nothing_more(given, good, bad):
    outer = {"type": "object", "properties": {"nullable": given | {"nullable": True}}, "required": ["nullable"]}
    grammar = build_grammar(AS_TEXT, schema(outer | {"nullable": False}, strict=True))
    allowed = [satisfies(grammar, json.dumps({"nullable": value})) for value in (None, good, bad)]
    assert (allowed, satisfies(grammar, "null")) == ([True, True, False], False)


def test_a_tools_arguments_are_an_object_even_if_nullable():
    (offered,) = read_offer([ToolText("f", parameters=json.dumps(PAIR | {"nullable": True}))]).callable
    assert offered.schema["type"] == "object"


def test_a_pattern_loses_only_its_look_around():
    grammar = build_grammar(AS_TEXT, schema(TEXT | {"pattern": r"^(?!(\.|[)]))\b[a-z.]+@[a-z]+$"}))
    assert [satisfies(grammar, json.dumps(text)) for text in ("a@b", ".@b", "a")] == [True, True, False]
    assert satisfies(build_grammar(AS_TEXT, schema(TEXT | {"pattern": r"^(a)\1$"})), '"aa"')


CHAIN = {str(i): {"type": "array", "items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(3500)} | {"3500": {}}
REFUSED = {
    "malformed": (OutputFormat("json_schema", ('{"type":',)), "not valid JSON"),
    "nan": (OutputFormat("json_schema", ('{"minimum": NaN}',)), "not valid JSON"),
    "list": (schema([]), "must be a JSON object"),
    "deep": (OutputFormat("json_schema", ('{"items":' * 5000 + "{}" + "}" * 5000,)), "levels deep"),
    "type": (schema({"type": "banana"}), "banana"),
    "dangling": (schema({"$ref": "#/$defs/gone"}), "gone"),
    "impossible": (schema({"type": "integer", "minimum": 2, "maximum": 1}), "minimum"),
    "itself": (schema({"$ref": "#"}), "endlessly recursive"),
    "endless": (schema(LIST | {"properties": {"next": {"$ref": "#"}}}), "endlessly recursive"),
    "endless array": (schema({"type": "array", "items": {"$ref": "#"}, "minItems": 1}), "endlessly recursive"),
    "overflows the stack": (schema({"$ref": "#/$defs/0", "$defs": CHAIN}), "too large or too deep"),
    "slow": (schema({"properties": {str(i): True for i in range(14_900)}}), "too (large|big)"),
    "uniqueItems": (
        schema({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, True),
        "uniqueItems",
    ),
    "format": (schema({"type": "string", "format": "colour"}, True), "format"),
    "pattern": (schema({"type": "string", "pattern": "(?=a)"}, True), "`pattern`"),
    "regex": (OutputFormat("regex", ("(a",)), "unclosed group"),
    "no choices": (OutputFormat("choices", ()), "at least one"),
    "lark": (OutputFormat("grammar", ("start: missing",)), "missing"),
    "lark token": (OutputFormat("grammar", ("start: <|gone|>",)), "gone"),
    "lark endless": (OutputFormat("grammar", ('start: "a" start',)), "`start` is endlessly recursive"),
    "matches nothing": (OutputFormat("regex", (r"[^\s\S]",)), "no answer satisfies"),
}


@pytest.mark.parametrize(("form", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_bad_form_is_refused_with_its_field_and_cause(form, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        tried(form)
    assert refusal.value.field == f"output_format.{form.kind}"


@pytest.mark.parametrize("name", ["hermes", "qwen3-coder"])
def test_the_tool_at_fault_is_named(name):
    tools = [tool("good", {"a": {}}), tool("bad", {"a": {"type": "array", "contains": {}}}, strict=True)]
    with pytest.raises(RequestError, match="contains") as refusal:
        tried(schema(PAIR), (FORMATS[name], read_offer(tools)))
    assert refusal.value.field == "chat.tools[1].parameters"


def test_an_agent_with_many_tools_passes_its_trial():
    tools = [tool(f"tool_{i}", {f"field_{i}_{j}": {"type": "string"} for j in range(6)}) for i in range(300)]
    assert satisfies(tried(None, (FORMATS["hermes"], read_offer(tools))), "Hello")


@pytest.mark.parametrize(
    ("lark", "rule"),
    [
        ('start: "a" start?', None),
        ('start: "a" [start] (start)* start~0..2 start{,3}', None),
        ('start: a\na: "(" a ")"\n  | "x"', None),
        ('start: "start" /start/ // start', None),
        ('start: %json {"start": {"a": [1]}}', None),
        ('start: ("a" | "b") start+', "start"),
        ('start: "x" | a\na: (b | a "y")\nb: "z" a', "a"),
    ],
)
def test_only_rules_with_no_way_out_are_endless(lark, rule):
    assert endless_rule(lark) == rule
