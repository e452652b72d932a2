"""The tools and blocks that coding agents send, beyond plain functions and text."""

import base64
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.gateway.scripted import CITY, MODEL, TOOL_CALLS, Failure
from tokenport.v1 import inference_pb2 as pb
from tokenport_gateway.responses.tools import InputReader

HI = {"role": "user", "content": "Hi"}
SEARCH = {"type": "web_search", "external_web_access": False}
TIDE = {"type": "function", "name": "tide", "description": "When it turns.", "parameters": CITY}
NOTE = {"type": "custom", "name": "note"}
HARBOUR = {"type": "namespace", "name": "harbour", "description": "The harbour.", "tools": [TIDE, NOTE]}
EDIT = {"type": "custom", "name": "edit", "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "a"'}}
TOOLS = [SEARCH, TIDE, HARBOUR, EDIT]


def texts(message):
    return [part.text for part in message.content]


def test_namespaces_are_flattened_and_hosted_tools_are_left_out(api, backend):
    digits = EDIT | {"name": "pin", "format": {"type": "grammar", "syntax": "regex", "definition": r"\d+"}}
    reply = api.post("/v1/responses", input="Hi", tools=[*TOOLS, digits])
    tools = backend.requests[0].chat.tools
    assert [tool.name for tool in tools] == ["tide", "harbour.tide", "harbour.note", "edit", "pin"]
    assert tools[1].description == "The harbour.\n\nWhen it turns."
    assert json.loads(tools[2].parameters)["properties"] == {"input": {"type": "string"}}
    assert (tools[3].input_grammar, tools[4].input_regex) == ('start: "a"', r"\d+")
    assert reply.json["tools"][2:4] == [HARBOUR, EDIT]


@pytest.mark.parametrize("streamed", [False, True])
def test_calls_come_back_with_their_namespace_and_kind_and_go_into_the_next_turn(sdk, backend, streamed):
    note = 'Say "hé"\n\\🦩'
    written = json.dumps({"input": note})
    backend.script = [
        pb.Choice(tool_calls=[{"index": 0, "id": "c1", "name": "harbour.tide", "arguments": '{"city": "Oslo"}'}]),
        pb.Choice(tool_calls=[{"index": 1, "id": "c2", "name": "harbour.note"}]),
        *(pb.Choice(tool_calls=[{"index": 1, "arguments": letter}]) for letter in written),
        pb.Choice(finish_reason=TOOL_CALLS),
    ]
    if streamed:
        events = list(sdk.responses.create(model=MODEL, input="Hi", tools=TOOLS, stream=True))
        assert [event.delta for event in events if event.type == "response.custom_tool_call_input.delta"] == list(note)
        assert [event.input for event in events if event.type == "response.custom_tool_call_input.done"] == [note]
        output = events[-1].response.output
    else:
        output = sdk.responses.create(model=MODEL, input="Hi", tools=TOOLS).output
    assert [(item.type, item.namespace, item.name) for item in output] == [
        ("function_call", "harbour", "tide"),
        ("custom_tool_call", "harbour", "note"),
    ]
    assert output[1].input == note

    results = [{"type": f"{item.type}_output", "call_id": item.call_id, "output": "ok"} for item in output]
    sdk.responses.create(model=MODEL, input=[HI, {"type": "web_search_call"}, *output, *results], tools=TOOLS)
    _, turn, *answers = backend.requests[1].chat.messages
    calls = [(call.name, json.loads(call.arguments)) for call in turn.tool_calls]
    assert calls == [("harbour.tide", {"city": "Oslo"}), ("harbour.note", {"input": note})]
    assert [(answer.tool_call_id, texts(answer)) for answer in answers] == [("c1", ["ok"]), ("c2", ["ok"])]


@settings(derandomize=True, max_examples=60)
@given(st.text('a"\\\n\x00é🦩u}'), st.booleans(), st.integers(1, 9))
def test_an_input_reads_the_same_in_pieces_of_any_size(text, escaped, size):
    written, reader = json.dumps({"input": text}, ensure_ascii=escaped, indent=size), InputReader()
    assert "".join(reader.feed(written[at : at + size]) for at in range(0, len(written), size)) == text


def test_tools_may_come_among_the_input_and_be_defined_again(api, backend):
    added = {"type": "additional_tools", "role": "developer", "tools": [HARBOUR, TIDE | {"description": "New."}]}
    api.post("/v1/responses", input=[added, HI], tools=[TIDE])
    chat = backend.requests[0].chat
    assert [tool.name for tool in chat.tools] == ["harbour.tide", "harbour.note", "tide"]
    assert (chat.tools[2].description, len(chat.messages)) == ("New.", 1)


def test_the_model_is_told_of_an_image_in_a_result_that_cannot_be_read(api, backend):
    output = [{"type": "input_text", "text": "a.png"}, {"type": "input_image", "image_url": "data:,"}]
    api.post("/v1/responses", input=[HI, {"type": "function_call_output", "call_id": "c1", "output": output}])
    assert texts(backend.requests[0].chat.messages[1]) == ["a.png", "Could not process image: its data is empty."]


def allowing(mode, *tools):
    return {"type": "allowed_tools", "mode": mode, "tools": list(tools)}


@pytest.mark.parametrize(
    ("choice", "name", "count"),
    [
        ({"type": "function", "name": "tide"}, "tide", 4),
        ({"type": "function", "name": "tide", "namespace": "harbour"}, "harbour.tide", 4),
        ({"type": "custom", "name": "note"}, "harbour.note", 4),
        (allowing("required", SEARCH, {"type": "namespace", "name": "harbour"}), "", 2),
        (allowing("auto", SEARCH), "", 0),
        ("required", "", 4),
    ],
)
def test_a_choice_may_name_any_tool_of_the_callers(api, backend, choice, name, count):
    api.post("/v1/responses", input="Hi", tools=TOOLS, tool_choice=choice)
    assert (backend.requests[0].chat.tool_name, len(backend.requests[0].chat.tools)) == (name, count)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": TOOLS, "tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"tools": TOOLS, "tool_choice": allowing("required", SEARCH)}, "tool_choice.tools[0].type"),
        ({"tools": [TIDE | {"type": "fuction"}]}, "tools[0].type"),
        ({"tools": [HARBOUR | {"tools": [HARBOUR]}]}, "tools[0].tools[0].type"),
        ({"tools": [EDIT | {"format": {"type": "grammar", "syntax": "lark"}}]}, "tools[0].format.definition"),
    ],
)
def test_a_demanded_hosted_tool_or_a_malformed_one_is_refused(api, fields, param):
    assert api.post("/v1/responses", input="Hi", **fields).refusal[::2] == (400, param)


@pytest.mark.parametrize(
    ("field", "param"),
    [
        ("chat.tools[1].parameters", "tools[2].tools[0].parameters"),
        ("chat.tools[3].input_grammar", "tools[3].format.definition"),
    ],
)
def test_a_tool_at_fault_is_named_by_its_place_in_the_body(api, backend, field, param):
    backend.refuse = lambda _: Failure(field=field)
    assert api.post("/v1/responses", input="Hi", tools=TOOLS).refusal[2] == param


def test_anthropics_hosted_tools_are_left_out_unless_demanded(api, backend):
    tools = [{"type": "web_search_20250305", "name": "web_search"}, {"name": "tide", "input_schema": CITY}]
    api.post("/v1/messages", messages=[HI], tools=tools)
    assert [tool.name for tool in backend.requests[0].chat.tools] == ["tide"]
    for offered, choice in ((tools, {"type": "tool", "name": "web_search"}), (tools[:1], {"type": "any"})):
        reply = api.post("/v1/messages", messages=[HI], tools=offered, tool_choice=choice)
        assert (reply.status, "web_search" in reply.text) == (400, True)


@pytest.mark.parametrize("route", ["/v1/messages", "/v1/messages/count_tokens"])
def test_the_billing_line_is_no_part_of_the_prompt(api, backend, route):
    line = "x-anthropic-billing-header: cc_version=2.1; cch=a1111;"
    for system in ([{"type": "text", "text": line}, {"type": "text", "text": "Be brief."}], f"{line}\nBe brief."):
        api.post(route, system=system, messages=[HI])
        assert texts(backend.requests[-1].chat.messages[0]) == ["Be brief."]
    api.post(route, system=line, messages=[{"role": "user", "content": line}])
    assert [texts(message) for message in backend.requests[-1].chat.messages] == [[line]]


def said(block, in_result):
    return [{"role": "user", "content": [{"type": "tool_result", "content": [block]} if in_result else block]}]


@pytest.mark.parametrize(
    ("search", "unlisted"),
    [({"name": "find"}, True), ({"type": "tool_search_tool_regex_20251119", "name": "find"}, False), (None, False)],
)
def test_a_deferred_tool_is_described_where_it_is_first_found_if_it_can_be_searched_for(api, backend, search, unlisted):
    tools = [*filter(None, [search]), {"name": "tide", "input_schema": CITY, "defer_loading": True}]
    api.post("/v1/messages", tools=tools, messages=said({"type": "tool_reference", "tool_name": "tide"}, True) * 2)
    chat = backend.requests[0].chat
    assert chat.tools[-1].unlisted == unlisted
    assert [json.dumps(CITY) in texts(message)[0] for message in chat.messages] == [unlisted, False]


def document(**source):
    return {"type": "document", "title": "Tides", "source": source}


TIDES = "<document>\nTitle: Tides\nHigh at né.\n</document>"
HIGH = [{"type": "text", "text": "High at né."}]


@pytest.mark.parametrize("in_result", [False, True])
@pytest.mark.parametrize(
    ("block", "text"),
    [
        ({"type": "tool_reference", "tool_name": "tide"}, "You can call the tool tide."),
        (document(type="text", media_type="text/plain", data="High at né."), TIDES),
        (document(type="content", content=HIGH), TIDES),
        (
            document(
                type="base64", media_type="text/csv", data=base64.b64encode("\ufeffHigh at né.".encode()).decode()
            ),
            TIDES,
        ),
        ({"type": "search_result", "source": "a.txt", "content": HIGH}, TIDES.replace("Title: Tides", "Source: a.txt")),
    ],
)
def test_references_and_documents_are_read_as_text(api, backend, block, text, in_result):
    api.post("/v1/messages", messages=said(block, in_result))
    assert "\n".join(texts(backend.requests[0].chat.messages[0])) == text


@pytest.mark.parametrize("in_result", [False, True])
@pytest.mark.parametrize(
    ("block", "words"),
    [
        (
            {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}},
            "Could not process image",
        ),
        (document(type="base64", media_type="application/pdf", data=""), "The PDF specified was not valid"),
        (document(type="base64", media_type="text/plain", data="/w=="), "not UTF-8"),
    ],
)
def test_what_cannot_be_read_is_refused_in_the_words_at_which_an_agent_drops_it(api, block, words, in_result):
    reply = api.post("/v1/messages", messages=said(block, in_result))
    assert (reply.status, words in reply.json["error"]["message"]) == (400, True)
