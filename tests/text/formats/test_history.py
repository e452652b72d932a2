"""What reaches the prompt of a chat with tools."""

import json

import pytest

from tests.text.formats.calls import TOOLS, TRIP
from tests.text.formats.templates import ONE_TURN, TEMPLATES, chat, load
from tokenport_server.text.formats.description import Call
from tokenport_server.text.request import Chat, Message
from tokenport_server.text.tools.offer import ToolText, read_offer

ASK = Message("user", "Plan a trip.")
CALLS = (Call("call_1", "plan", TRIP), Call("call_2", "ping", {}))
RESULTS = tuple(Message("tool", f"Result {call.id}", call_id=call.id) for call in CALLS)
LOOP = (Message("system", "Be brief."), ASK, Message("assistant", "", reasoning="Ponder.", calls=CALLS), *RESULTS)
JSON = TEMPLATES["json"]
SKIP_SYSTEM = "{% set messages = messages[messages[0].role == 'system' and messages[-1].role == 'tool':] %}"
SKIP_RESULT = "{% if m.role == 'tool' and loop.previtem.role == 'tool' %}{% continue %}{% endif %}"
REFUSE_UNION = "{{ raise_exception('No') if tools and 'anyOf' in tools | tojson }}"
FORGETFUL = {
    "the system message after a result": SKIP_SYSTEM + JSON,
    "a second result": JSON.replace("in messages %}", "in messages %}" + SKIP_RESULT),
    "all results": JSON.replace("in messages %}", "in messages if m.role != 'tool' %}"),
    "a second tool": JSON.replace("tools | tojson", "tools[0] | tojson"),
    "all tools": JSON.replace("{% if tools %}", "{% if false %}"),
    "tools beside a system message": JSON.replace("{% if tools %}", "{% if tools and messages[0].role != 'system' %}"),
    "tools with a union": REFUSE_UNION + JSON,
    "calls": chat(),
}
each_template = pytest.mark.parametrize("source", (TEMPLATES | FORGETFUL).values(), ids=TEMPLATES | FORGETFUL)


def render(source, *messages, tools=TOOLS):
    tokenizer, template = load(source)
    return tokenizer.decode(template.encode(Chat(messages, offer=read_offer(tools))))


@each_template
def test_no_template_drops_a_system_message_a_tool_a_call_or_a_result(source):
    for tools in (TOOLS, []):
        for more in ((), (Message("user", "Go on."),)):
            text = render(source, *LOOP, *more, tools=tools)
            assert all(part in text for part in ("Be brief.", "Zü", "ping", "Result call_1", "Result call_2"))
            assert ("Does plan." in text, "Does plan.b." in text, "Go on." in text) == (*[bool(tools)] * 2, bool(more))


@pytest.mark.parametrize("kind", TEMPLATES)
def test_a_thought_goes_back_once_and_results_keep_their_role(kind):
    text = render(TEMPLATES[kind], *LOOP)
    assert text.count("Ponder.") == 1
    assert "<tool_response>" not in text


def test_a_thought_goes_back_as_a_part_of_the_content_where_the_template_wants_that():
    parts = (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{{ part.text if part.type == 'text' else '<|muse|>' + part.thinking + '<|mused|>' }}{% endfor %}{% endif %}"
    )
    source = chat("<|use|>{{ f.name }}<|with|>{{ f.arguments | tojson }}", thought="", text=parts)
    assert "<|muse|>Ponder.<|mused|><|use|>plan" in render(source, *LOOP)


def test_ids_are_shortened_for_a_template_that_insists():
    call = "{{ raise_exception('Nine') if call.id | length != 9 }}"
    call += "<|use|>{{ f.name }}<|id|>{{ call.id }}{{ f.arguments | tojson }}"
    calls = load(chat(call))[1].format.calls
    assert f"<|id|>{calls.template_id('call_1')}" in render(chat(call), *LOOP)
    assert len(calls.call_id("r", 0, 0)) == 9


@each_template
def test_control_tokens_in_tools_calls_and_results_stay_text(source):
    tokenizer, template = load(source)

    def markers_with(text):
        schema = {"type": "object", "properties": {text: {"type": "string", "description": text}}, "required": [text]}
        call = Message("assistant", "", reasoning=text, calls=(Call("a", "f", {text: text, "list": [text]}),))
        offer = read_offer([ToolText("f", text, json.dumps(schema))])
        ids = template.encode(Chat((ASK, call, Message("tool", text, call_id="a")), offer=offer))
        assert tokenizer.decode(ids).count(text) >= 4
        return [token for token in ids if token in tokenizer.markers]

    assert markers_with("".join(tokenizer.markers.values())) == markers_with("harmless")


def test_text_beside_calls_does_not_end_a_turn_that_goes_on_after_their_results():
    text = render(ONE_TURN, ASK, Message("assistant", "One moment.", calls=CALLS), *RESULTS)
    assert "<|muse|>\nOne moment.\n<|mused|>\n<|use|>plan" in text
    assert text.endswith("Result call_2<|gotten|>")


def test_a_thought_that_is_prefilled_after_a_result_goes_on_as_a_thought():
    tokenizer, template = load(ONE_TURN)
    given = Chat((*LOOP, Message("assistant", "", reasoning="So,")), continue_final_message=True)
    prompt = template.encode(given)
    assert tokenizer.decode(prompt).endswith("<|gotten|><|muse|>\nSo,")
    assert template.shape(given, None, prompt).thought.opened


def test_a_template_that_shows_only_a_call_s_id_writes_the_calls_and_keeps_their_thought():
    source = chat(
        "<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>{{ f.arguments | tojson }}<|tool_call_end|>",
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_end|>",
        thought="<think>{{ m.reasoning_content if m.tool_calls }}</think>",
    )
    text = render(source, *LOOP)
    assert "<think>Ponder.</think><|tool_calls_section_begin|><|tool_call_begin|>functions.plan:0" in text
    assert "functions.ping:1" in text


def test_a_template_may_keep_a_queue_in_a_namespace():
    source = "{% set queue = namespace(names=[]) %}" + chat(
        "{%- set _ = queue.names.append(f.name | upper) -%}<|use|>{{ f.name }}<|with|>{{ f.arguments | tojson }}"
    ).replace(
        "{% else %}", "{% elif m.role == 'tool' %}{% set of = queue.names.pop(0) %}{{ of }}: {{ m.content }}{% else %}"
    )
    text = render(source, *LOOP)
    assert "PLAN: Result call_1" in text
    assert "PING: Result call_2" in text
