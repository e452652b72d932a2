"""A tool's arguments in any order, each key once."""

import json
from itertools import permutations
from random import Random

import jsonschema
import pytest

from tests.text.matching import AS_TEXT, decode, satisfies, wander
from tokenport_server.text import schemas
from tokenport_server.text.json_rules import any_order_json
from tokenport_server.text.lark import Lark

INT, TEXT, NULL = {"type": "integer"}, {"type": "string"}, {"type": "null"}


def record(properties, required=(), **more):
    return {"type": "object", "properties": properties, "required": list(required), **more}


def grammar_of(schema, strict=False):
    lark, source = Lark(AS_TEXT), schemas.Source("tool", strict)
    return lark.finish(any_order_json(lark, schemas.enforceable(schema, source), source))


def backwards(value):
    if isinstance(value, dict):
        return {key: backwards(value[key]) for key in reversed(value)}
    return [backwards(item) for item in value] if isinstance(value, list) else value


PAIR, AB = record({"a": INT, "b": TEXT}, "ab"), {"a": 1, "b": "x"}
TREE = record({"name": TEXT, "children": {"type": "array", "items": {"$ref": "#"}}}, ["name"])
PETS = [record({"kind": {"const": kind}, key: INT}, ["kind", key]) for kind, key in (("cat", "lives"), ("dog", "age"))]
CASES = {
    "nested": (record({"n": INT, "p": PAIR}, "p"), {"n": 1, "p": AB}, {"p": {"a": 1}}),
    "in a list": ({"type": "array", "items": PAIR, "minItems": 2, "maxItems": 3}, [AB] * 3, [AB] * 4),
    "too short a list": ({"type": "array", "items": PAIR, "minItems": 3}, [AB] * 5, [AB] * 2),
    "a list of one": ({"type": "array", "items": PAIR, "maxItems": 1}, [AB], [AB] * 2),
    "in a tuple": ({"type": "array", "prefixItems": [INT, PAIR], "items": False}, [1, AB], [1, AB, 1]),
    "in a map": ({"type": "object", "additionalProperties": PAIR}, {"x": AB, "y": AB}, {"x": 1}),
    "optional": ({"anyOf": [{"$ref": "#/$defs/p"}, NULL], "$defs": {"p": PAIR}}, AB, 1),
    "two types": (PAIR | {"type": ["object", "null"]}, AB, "x"),
    "recursive": (TREE, {"name": "a", "children": [{"name": "b", "children": []}]}, {"name": "a", "children": [{}]}),
    "tagged": (
        {"oneOf": PETS, "discriminator": {"propertyName": "kind"}},
        {"kind": "dog", "age": 3},
        {"age": 3, "kind": "cat"},
    ),
    "joined": ({"allOf": [PAIR, record({"a": {"minimum": 1}, "c": INT}, "c")]}, AB | {"c": 1}, AB | {"a": 0, "c": 1}),
    "one of two keys": (
        record({"a": INT, "b": TEXT, "c": INT}, anyOf=[{"required": ["a"]}, {"required": ["b"]}]),
        {"b": "x", "c": 1},
        {"c": 1},
    ),
    "open": (PAIR | {"additionalProperties": INT}, AB | {"z": 1}, AB | {"z": "x"}),
    "beside any object": ({"anyOf": [PAIR, {"type": "object", "additionalProperties": NULL}]}, AB, {"a": 1}),
    "at least one key": (record({"a": INT, "b": TEXT}, minProperties=1, additionalProperties=False), AB, {}),
    "odd keys": (record({'a"\\\n': INT, "é/": INT, "": INT}), {'a"\\\n': 1, "é/": 2, "": 3}, {"a": 1}),
}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(("schema", "good", "bad"), CASES.values(), ids=CASES)
def test_keys_may_come_in_any_order_at_any_depth(schema, good, bad, strict):
    grammar = grammar_of(schema, strict)
    for value, fits in ((good, True), (backwards(good), True), (bad, False), (backwards(bad), False)):
        for indent in (None, 2):
            assert satisfies(grammar, json.dumps(value, indent=indent, ensure_ascii=False)) == fits, value


@pytest.mark.parametrize(("schema", "good"), [case[:2] for case in CASES.values()], ids=CASES)
def test_whatever_is_allowed_fits_the_schema(schema, good):
    """A random walk seldom finds its way out of an open object, so each sets off from somewhere in a good value."""
    grammar, random, start = grammar_of(schema), Random(3), json.dumps(backwards(good), ensure_ascii=False).encode()
    walks = (wander(grammar, random, start[: len(start) * eighth // 8], limit=200) for eighth in range(8))
    texts = [decode(tokens) for tokens, ended in walks if ended]
    assert texts
    for text in texts:
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize("more", [{}, {"additionalProperties": True}])
@pytest.mark.parametrize("required", ["", "b", "abc"])
def test_each_key_comes_once_and_each_required_key_comes(required, more):
    grammar = grammar_of(record(dict.fromkeys("abc", INT), required, **more))
    for keys in {keys for size in range(5) for keys in permutations("aabbc", size)}:
        text = "{" + ", ".join(f'"{key}": 1' for key in keys) + "}"
        assert satisfies(grammar, text) == (len(set(keys)) == len(keys) and set(required) <= set(keys)), text
    assert not satisfies(grammar, '{"a": 1, "b": 1, "c": 1, "\\u0061": 1}')


def test_a_count_of_keys_is_kept_in_any_order():
    grammar = grammar_of(record(dict.fromkeys("abcd", INT), "c", minProperties=2, maxProperties=3))
    for keys in (keys for size in range(5) for keys in permutations("abcd", size)):
        assert satisfies(grammar, json.dumps(dict.fromkeys(keys, 1))) == ("c" in keys and 2 <= len(keys) <= 3), keys


def test_an_object_may_have_hundreds_of_keys():
    keys = [f"k{i}" for i in range(400)]
    grammar = grammar_of(record(dict.fromkeys(keys, INT), ["k399"]))
    assert satisfies(grammar, json.dumps(dict.fromkeys(keys[::-21], 1)))
    assert not satisfies(grammar, '{"k300": 1}')
    assert not satisfies(grammar, '{"k399": 1, "k399": 1}')
    grammar = grammar_of(record(dict.fromkeys(keys[:70], INT), keys[:70]))
    assert satisfies(grammar, json.dumps(dict.fromkeys(keys[63::-1] + keys[64:70], 1)))
    assert not satisfies(grammar, json.dumps(dict.fromkeys(keys[:69], 1)))


def test_an_answer_may_hold_escapes_of_whole_characters():
    lark, source = Lark(AS_TEXT), schemas.Source("form", False)
    grammar = lark.finish(lark.json(schemas.enforceable(PAIR, source), source))
    assert satisfies(grammar, json.dumps({"a": 1, "b": "café 🌊"}))
    assert not satisfies(grammar, json.dumps({"a": 1, "b": "\ud83c"}))
