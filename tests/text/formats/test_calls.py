import json
from itertools import pairwise
from random import Random

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.text.formats.calls import TOOLS, TRIP, parse
from tests.text.matching import AS_TEXT, AS_TOKENS, MARKERS, decode, encode, satisfies, tool, wander
from tokenport_server.errors import RequestError
from tokenport_server.text.formats.description import Call
from tokenport_server.text.formats.hints import NAMED as FORMATS
from tokenport_server.text.grammar import OutputFormat, build_grammar
from tokenport_server.text.tools.offer import ToolText, read_offer

each_format = pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
each_spelling = pytest.mark.parametrize("markers", [AS_TOKENS, AS_TEXT], ids=["tokens", "text"])
PLAN, PING = Call("a1b2c3d4e", "plan", TRIP), Call("a1b2c3d4f", "ping", {})
AUTO = read_offer(TOOLS)


def grammar_for(form, markers, *choice, answer=None, **options):
    return build_grammar(markers, answer, (form, read_offer(TOOLS, *choice, **options)))


@each_format
@each_spelling
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_whatever_the_grammar_allows_parses_to_valid_calls(form, markers, choice):
    offer, random, whole = read_offer(TOOLS, choice), Random(1), 0
    written = form.write([PLAN])
    start = encode(written[: written.index('{"city' if form.between is None else "plan")], markers)
    for _ in range(12):
        tokens, ended = wander(grammar_for(form, markers, choice), random, start if choice == "auto" else ())
        text, calls, called = parse(form, offer, markers, decode(tokens), cut=not ended)
        assert text == ""
        if ended:
            whole += 1
            assert called
            for name, arguments in calls:
                jsonschema.validate(json.loads(arguments), next(t.schema for t in offer.callable if t.name == name))
    assert whole >= 4


@each_format
@each_spelling
@settings(derandomize=True, max_examples=30, deadline=None)
@given(data=st.data())
def test_splitting_and_cutting_do_not_change_the_result(form, markers, data):
    whole = form.write([PLAN, PING])
    scraps = [whole, whole, whole[:25], whole[-25:], *MARKERS, " ", "\n", "Hi", "<", "{", '"', "\\"]
    text = decode(encode("".join(data.draw(st.lists(st.sampled_from(scraps), max_size=5))), markers))
    text = text[: len(text) - data.draw(st.integers(0, len(text)))]
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(text))))), len(text)]
    results = [
        parse(form, AUTO, markers, pieces, cut=True)
        for pieces in ([text], text, [text[a:b] for a, b in pairwise(cuts)])
    ]
    assert results[0] == results[1] == results[2]


@each_format
@each_spelling
def test_a_call_cut_anywhere_gives_a_prefix_and_no_markup(form, markers):
    offer = read_offer(TOOLS, "required")
    tokens = encode(form.write([PLAN]), markers)
    _, [[_, arguments]], _ = parse(form, offer, markers, [decode(tokens)])
    assert json.loads(arguments) == TRIP
    lengths = set()
    for end in range(len(tokens)):
        text, calls, _ = parse(form, offer, markers, [decode(tokens[:end]).rstrip("\ufffd")], cut=True)
        assert text == ""
        assert all(arguments.startswith(part) for _, part in calls)
        lengths.update(len(part) for _, part in calls)
    assert len(lengths) > len(TRIP["city"]) + len(TRIP), "each key streams, and each character of a string"


@each_format
@each_spelling
@pytest.mark.parametrize("formed", [False, True])
def test_a_call_that_was_not_required_leaks_no_markup_when_cut(form, markers, formed):
    tokens = encode(form.write([PING]), markers)
    texts = {parse(form, AUTO, markers, decode(tokens[:end]), True, formed)[0] for end in range(2, len(tokens))}
    assert texts == {""}
    assert parse(form, AUTO, markers, "1 <", cut=True)[0] == "1 <"


@each_format
@each_spelling
def test_the_choice_decides_what_is_allowed(form, markers):
    def allows(text, *choice, **options):
        return satisfies(grammar_for(form, markers, *choice, **options), text, markers)

    plan, ping = form.write([PLAN]), form.write([PING])
    assert [allows(text, "auto") for text in ("Hello", "", plan, ping)] == [True] * 4
    assert [allows(text, "required") for text in ("Hello", "", plan, ping)] == [False, False, True, True]
    assert [allows(text, "named", "ping") for text in ("Hello", plan, ping)] == [False, False, True]
    assert [allows(text, "none") for text in ("Hello", form.openings[0])] == [True, form.between is None]
    assert allows(form.write([PLAN, PING]), "auto") == (form.between is not None)
    assert not allows(form.write([PLAN, PING]), "auto", parallel=False)
    for wrong in (TRIP | {"days": 10}, TRIP | {"unit": "k"}, TRIP | {"extra": 1}, {"city": "Oslo"}):
        assert not allows(form.write([Call(PLAN.id, "plan", wrong)]), "auto")


@each_format
@each_spelling
def test_a_schema_beside_tools_allows_either(form, markers):
    grammar = grammar_for(form, markers, "auto", answer=OutputFormat("json_schema", ('{"type": "object"}',)))
    answer, call = '{"name": "<tool_call><function=[TOOL_CALLS]ping"}', form.write([PLAN])
    assert satisfies(grammar, answer)
    assert satisfies(grammar, call, markers)
    assert not satisfies(grammar, "Hello")
    assert parse(form, AUTO, markers, answer, formed=True) == (answer, [], False)
    assert json.loads(parse(form, AUTO, markers, decode(encode(call, markers)), formed=True)[1][0][1]) == TRIP


@pytest.mark.parametrize(
    ("name", "markers", "text"),
    [
        ("hermes", AS_TEXT, "Wrap it in <tool_call> and </tool_call>. <tool_call>"),
        ("hermes", AS_TEXT, '{"name": "ping", "arguments": {}}'),
        ("hermes", AS_TOKENS, FORMATS["hermes"].write([PLAN])),  # spelled out, where the model has tokens
        ("llama3", AS_TOKENS, '{"name": "Ada", "parameters": 3}'),
        ("llama3", AS_TOKENS, '{"name": "ping", "age": 3}'),
        ("llama3", AS_TOKENS, 'Send {"name": "ping", "parameters": {}}'),
        ("mistral", AS_TOKENS, '[{"name": "ping", "arguments": {}}]'),
        ("qwen3-coder", AS_TEXT, "<function=ping> <tool_call> a <"),
    ],
)
def test_what_only_resembles_a_call_is_text(name, markers, text):
    assert satisfies(grammar_for(FORMATS[name], markers, "auto"), text)
    assert parse(FORMATS[name], AUTO, markers, text) == (text, [], False)


@each_spelling
def test_text_before_a_call_is_kept(markers):
    form = FORMATS["hermes"]
    text = "One moment.\n\n" + form.write([PING])
    assert satisfies(grammar_for(form, markers, "auto"), text, markers)
    assert parse(form, AUTO, markers, decode(encode(text, markers))) == ("One moment.", [["ping", "{}"]], True)
    assert parse(form, AUTO, markers, decode(encode(text[:28], markers)), cut=True) == ("One moment.", [], False)


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "42", "42"),
        ({"type": "string"}, "None", "None"),
        ({"type": "string"}, "", ""),
        ({"type": "string"}, "a\n\n</b>\n", "a\n\n</b>\n"),
        ({"type": "integer"}, "42", 42),
        ({"type": "boolean"}, "False", False),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "Nonesuch", "Nonesuch"),
        ({"enum": ["None", "a", None]}, "None", "None"),
        ({"enum": [1, "1"]}, '"1"', "1"),
        ({"anyOf": [{"$ref": "#"}, {"type": "null"}]}, '{"x": null}', {"x": None}),
    ],
)
def test_xml_values_are_typed_by_the_schema(schema, written, value):
    form, offer = FORMATS["qwen3-coder"], read_offer([tool("f", {"x": schema})], "required")
    text = f"<tool_call>\n<function=f>\n<parameter=x>\n{written}\n</parameter>\n</function>\n</tool_call>"
    assert satisfies(build_grammar(AS_TEXT, None, (form, offer)), text)
    assert json.loads(parse(form, offer, AS_TEXT, text)[1][0][1]) == {"x": value}


def test_xml_takes_any_parameters_where_none_are_listed():
    form, offer = FORMATS["qwen3-coder"], read_offer([ToolText("f", "", '{"type": "object"}')], "required")
    text = form.write([Call("", "f", {"a": 1, "b": [2]})])
    assert satisfies(build_grammar(AS_TEXT, None, (form, offer)), text)
    assert json.loads(parse(form, offer, AS_TEXT, text)[1][0][1]) == {"a": 1, "b": [2]}


@each_format
def test_call_ids_follow_from_request_choice_and_index(form):
    ids = [form.call_id(*key) for key in [("r", 0, 0), ("r", 0, 1), ("r", 1, 0), ("s", 0, 0), ("r", 0, 0)]]
    assert len(set(ids)) == 4
    assert ids[0] == ids[-1] == form.template_id(ids[0])


@pytest.mark.parametrize(
    ("tools", "choice", "field"),
    [
        (TOOLS, ("named", "fly"), "chat.tool_name"),
        ([], ("named", "fly"), "chat.tool_name"),
        ([], ("required",), "chat.tool_choice"),
        ([ToolText("a"), ToolText("a")], (), "chat.tools[1].name"),
        ([ToolText('a"')], (), "chat.tools[0].name"),
        ([ToolText("")], (), "chat.tools[0].name"),
        ([ToolText("a", "", "{")], (), "chat.tools[0].parameters"),
        ([ToolText("a", "", '{"type": "string"}', strict=True)], (), "chat.tools[0].parameters"),
        ([tool("a", {"again": {"$ref": "#"}}, strict=True)], (), "chat.tools[0].parameters"),
    ],
)
def test_bad_tools_are_refused_by_field(tools, choice, field):
    with pytest.raises(RequestError) as refusal:
        read_offer(tools, *choice)
    assert refusal.value.field == field
