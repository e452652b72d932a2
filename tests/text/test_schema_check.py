"""The validator that finished answers go to."""

import asyncio
import json
import socket

import pytest

from tokenport_server.errors import Reason, RequestError
from tokenport_server.text import schemas
from tokenport_server.text.schema_check import Validators, Wanted

VALIDATORS = Validators()
UNIQUE = {"type": "array", "uniqueItems": True}


async def check(schema, text):
    assert schemas.outruns_grammar(schema)
    await VALIDATORS.check(Wanted(json.dumps(schemas.checkable(schema)), "schema"), text)


@pytest.mark.parametrize(
    ("keyword", "schema", "good", "bad"),
    [
        ("uniqueItems", UNIQUE, "[1, 2]", "[1, 1.0]"),
        ("uniqueItems", {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/s"}], "$defs": {"s": UNIQUE}}, "null", "[1, 1]"),
        ("uniqueItems", UNIQUE | {"nullable": True, "title": None, "$schema": "mine"}, "null", "[1, 1]"),
        ("uniqueItems", UNIQUE | {"items": {"multipleOf": 0.1, "format": "colour"}}, "[0.3]", "[0.3, 0.3]"),
        ("uniqueItems", UNIQUE | {"items": [{"minimum": 1, "exclusiveMinimum": True}]}, "[2, 1]", "[2, 2]"),
        ("contains", {"contains": {"const": 1}}, "[2, 1]", "[2]"),
        ("not", {"not": {"enum": ["a"]}}, '"b"', '"a"'),
        ("maximum", {"if": {"minimum": 5}, "then": {"maximum": 6}}, "1", "7"),
        ("oneOf", {"oneOf": [{"minimum": 1}, {"maximum": 3}]}, "5", "2"),
        ("propertyNames", {"propertyNames": {"maxLength": 1}}, '{"a": 1}', '{"ab": 1}'),
        ("dependentRequired", {"dependentRequired": {"a": ["b"]}}, '{"b": 1}', '{"a": 1}'),
        ("dependencies", {"dependencies": {"a": ["b"]}}, '{"b": 1}', '{"a": 1}'),
        ("minProperties", {"minProperties": 2}, '{"a": 1, "b": 1}', '{"a": 1, "a": 1}'),
        ("pattern", {"properties": {"a": {"pattern": r"^(?!x)\p{L}"}}}, '{"a": "é"}', '{"a": "x"}'),
    ],
)
def test_the_error_names_the_keyword_that_an_answer_breaks(keyword, schema, good, bad):
    asyncio.run(check(schema, good))
    with pytest.raises(RequestError, match=keyword) as failure:
        asyncio.run(check(schema, bad))
    assert failure.value.reason == Reason.SCHEMA_MISMATCH


def test_a_schema_that_the_grammar_enforces_whole_needs_no_check():
    properties = {"not": {"type": "string", "pattern": "^a", "default": {"uniqueItems": True}}}
    assert not schemas.outruns_grammar({"type": "object", "properties": properties, "required": ["not"]})


def test_no_reference_is_fetched(tmp_path):
    (tmp_path / "a.json").write_text("false")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for address in (f"http://127.0.0.1:{listener.getsockname()[1]}/a.json", (tmp_path / "a.json").as_uri()):
            with pytest.raises(RequestError, match=r"cannot be checked.*a\.json"):
                asyncio.run(check({"not": {"$ref": address}}, "1"))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_pattern_that_backtracks_without_end_is_not_blamed_on_the_answer():
    with pytest.raises(RequestError, match="`pattern` is too costly"):
        asyncio.run(check({"pattern": r"^(a*)*\1b$"}, json.dumps("a" * 60)))


def test_a_costly_check_fails_alone_and_holds_up_no_other(monkeypatch):
    monkeypatch.setattr("tokenport_server.text.schema_check._SLOW_SECONDS", 0.5)
    validators, ended = Validators(), []
    costly = {"items": {"pattern": r"^(?:(a*)*\1b|a*)$"}}

    async def ask(name, schema, value):
        try:
            await validators.check(Wanted(json.dumps(schema), "schema"), json.dumps(value))
            ended.append(name)
        except RequestError as error:
            ended.append(str(error))

    async def main():
        others = [asyncio.create_task(ask("costly", costly, ["a" * 12] * 50_000)) for _ in range(5)]
        await asyncio.sleep(0)
        await ask("cheap", UNIQUE, [1, 2])
        _, waiting = await asyncio.wait(others, return_when=asyncio.FIRST_COMPLETED)
        assert waiting
        for task in waiting:
            task.cancel()

    asyncio.run(main())
    assert sorted(ended) == ["An answer cannot be checked against `schema`: it is too costly.", "cheap"]
