"""Formats that are learned from templates, from the chat through the grammar to the answer's parts."""

import json
import re
from dataclasses import replace
from functools import cache
from itertools import pairwise
from random import Random

import jsonschema
import pytest
from transformers import LlamaConfig

from tests.gguf.files import byte_vocabulary, write_gguf
from tests.text.formats.calls import TOOLS, TRIP
from tests.text.formats.templates import CHANNELS, TEMPLATES, chat, load
from tests.text.matching import tool
from tests.text.samples import with_tokens
from tokenport_server.engine.constraint import Grammars
from tokenport_server.engine.messages import TokenMade
from tokenport_server.errors import RequestError, StartupError
from tokenport_server.files.gguf import read_gguf
from tokenport_server.text.answer import Answer
from tokenport_server.text.formats.description import Call
from tokenport_server.text.formats.parser import TurnParser
from tokenport_server.text.gguf_tokenizer import load_gguf_tokenizer
from tokenport_server.text.grammar import OutputFormat
from tokenport_server.text.markers import Markers
from tokenport_server.text.request import Chat, Message, Request
from tokenport_server.text.template import ChatTemplate
from tokenport_server.text.tools.offer import ToolText, read_offer

each_kind = pytest.mark.parametrize("kind", TEMPLATES)
ASK = Message("user", "Plan a trip.")
CALLS = (Call("call_1", "plan", dict(reversed(TRIP.items()))), Call("call_2", "ping", {}))
THOUGHT = "Hm.\n\nSo <b>."
AUTO = read_offer(TOOLS)


class Model:
    """A template, and what the text layer makes of the tokens that its model could write."""

    def __init__(self, tokenizer, template):
        self.tokenizer, self.template = tokenizer, template
        self.ends = frozenset({*template.end_tokens, *tokenizer.end_tokens})
        self.grammars = Grammars(Markers.of(tokenizer).pieces(tokenizer), sorted(self.ends))
        self.calls = CALLS if template.format.calls.between is not None else CALLS[:1]

    def written(self, text="", reasoning="", calls=()):
        """A turn's tokens, as the template writes them."""
        prompt = self.template.encode(Chat((ASK,), offer=AUTO))
        whole = self.template.encode(Chat((ASK, Message("assistant", text, "", reasoning, calls)), offer=AUTO))
        assert whole[: len(prompt)] == prompt
        return whole[len(prompt) : next(at + 1 for at in range(len(prompt), len(whole)) if whole[at] in self.ends)]

    def shape(self, chat=None, form=None):
        chat = chat or Chat((ASK,), offer=AUTO)
        return self.template.shape(chat, form, self.template.encode(chat))

    def constraint(self, shape, budget=None):
        grammar = shape.grammar()
        compiled = grammar and self.grammars.compile(grammar.text).result()
        constraint = self.grammars.constraint(compiled, shape.budget(budget, self.tokenizer))
        assert not constraint.error
        return constraint

    def allowed(self, constraint):
        bits = int.from_bytes(constraint.mask(self.ends) or b"\xff" * 99, "little")
        return [token for token in range(self.tokenizer.size) if bits >> token & 1]

    def allows(self, tokens, shape):
        constraint = self.constraint(shape)
        for token in tokens:
            if not constraint.mask(self.ends)[token // 8] >> token % 8 & 1:
                return False
            constraint.accept(token)
        return True

    def read(self, tokens, shape, finish="stop", **fields):
        """The thought, the text, the calls and the finish reason."""
        answer = Answer(Request(id="r", prompt=Chat((ASK,)), seed=0, **fields), [0], self.tokenizer, (), shape)
        delta = answer.fold([*(TokenMade(0, token) for token in tokens[:-1]), TokenMade(0, tokens[-1], finish=finish)])[
            0
        ]
        whole = delta.finish == "tool_calls"
        calls = [(call.name, json.loads(call.arguments) if whole else call.arguments) for call in delta.calls]
        return delta.reasoning, delta.text, calls, delta.finish


@cache
def model_of(source, *tokens, **options):
    return Model(*load(source, *tokens, **options))


def expected(calls):
    return [(call.name, call.arguments) for call in calls]


def offering(*choice, tools=TOOLS, **options):
    return Chat((ASK,), offer=read_offer(tools, *choice, **options))


@each_kind
@pytest.mark.parametrize("spelled", [False, True], ids=["tokens", "text"])
def test_what_the_template_writes_is_allowed_and_reads_back(kind, spelled):
    model = model_of(TEMPLATES[kind], spelled=spelled)
    assert model.template.format.name == "template"
    for thought in (THOUGHT, ""):
        tokens = model.written("", thought, model.calls)
        for shape in (model.shape(), model.shape(offering("required"))):
            assert model.allows(tokens, shape)
            assert model.read(tokens, shape) == (thought, "", expected(model.calls), "tool_calls")
        tokens = model.written("Go <east>.", thought)
        assert model.allows(tokens, model.shape())
        for shape in (model.shape(), model.shape(Chat((ASK,)))):
            assert model.read(tokens, shape) == (thought, "Go <east>.", [], "stop")
    if kind not in ("json-bare", "channels"):
        tokens = model.written("One moment.", THOUGHT, model.calls)
        assert model.allows(tokens, model.shape())
        assert model.read(tokens, model.shape()) == (THOUGHT, "One moment.", expected(model.calls), "tool_calls")


@each_kind
def test_the_choice_and_the_schemas_bind_every_format(kind):
    model = model_of(TEMPLATES[kind])
    text, plan, ping = model.written("12", "Hm"), *(model.written("", "Hm", (call,)) for call in CALLS)

    def allows(chat, form=None):
        return [model.allows(tokens, model.shape(chat, form)) for tokens in (text, plan, ping)]

    assert allows(offering("required")) == [False, True, True]
    assert allows(offering("named", "ping")) == [False, False, True]
    assert allows(offering("none"))[:2] == [True, kind == "json-bare"]  # where it is only text
    assert allows(offering("auto"), OutputFormat("json_schema", ('{"type": "integer"}',))) == [True] * 3
    assert allows(Chat((ASK,)), OutputFormat("regex", ("[0-9]",))) == [False] * 3
    assert model.allows(model.written("", "", model.calls), model.shape(offering(parallel=False))) == (
        len(model.calls) == 1
    )
    stops = [{"lat": 1}] * 3
    for wrong in ({"days": 10}, {"unit": "k"}, {"extra": 1}, {"stops": [{}]}, {"stops": stops}, {"note": "7 chars"}):
        assert not model.allows(
            model.written("", "", (Call("a", "plan", TRIP | wrong),)), model.shape(offering("required"))
        )


@each_kind
def test_a_key_comes_once(kind):
    model = model_of(TEMPLATES[kind])
    shape = model.shape(offering("required", tools=[tool("plan", {"one": {"const": 1}, "two": {"const": 1}}, [])]))
    text = model.tokenizer.decode(model.written("", "", (Call("a", "plan", {"two": 1, "one": 1}),)))
    assert [model.allows(model.tokenizer.encode(each), shape) for each in (text, text.replace("one", "two"))] == [
        True,
        False,
    ]


@each_kind
def test_whatever_the_grammar_allows_reads_as_valid_calls(kind):
    model, random, whole = model_of(TEMPLATES[kind]), Random(2), 0
    shape = model.shape(offering("required"))
    closers = {*model.tokenizer.markers, *model.tokenizer.encode("\"'}]),<>/\n")}
    for _ in range(6):
        constraint, tokens = model.constraint(shape), []
        while len(tokens) < 500 and not (tokens and tokens[-1] in model.ends):
            options = model.allowed(constraint)
            tokens += random.choices(options, [60 if token in closers else 1 for token in options])
            constraint.accept(tokens[-1])
        if tokens[-1] in model.ends:
            whole += 1
            _, text, calls, finish = model.read(tokens, shape)
            assert (text, finish) == ("", "tool_calls")
            for name, arguments in calls:
                jsonschema.validate(arguments, next(each.schema for each in AUTO.callable if each.name == name))
    assert whole


@each_kind
@pytest.mark.parametrize("spelled", [False, True], ids=["tokens", "text"])
def test_any_split_into_tokens_gives_the_same_turn(kind, spelled):
    model, random = model_of(TEMPLATES[kind], spelled=spelled), Random(3)
    shape, markers = model.shape(), model.template.markers
    turns = [
        model.written("", THOUGHT, model.calls),
        model.written("Go.", THOUGHT),
        model.written("Go.", "", CALLS[1:]),
    ]
    texts = [markers.runs(model.tokenizer.decode(tokens[:-1])) for tokens in turns]
    texts = [
        [piece for run in runs for piece in ([markers.flagged(run)] if run in markers.tokens else run)]
        for runs in texts
    ]

    def read(pieces):
        parser = TurnParser(shape)
        text = "".join(map(parser.feed, pieces)) + parser.finish("", cut=True)
        thought, parts = parser.take()
        calls = {part.index: "".join(p.name + p.arguments for p in parts if p.index == part.index) for part in parts}
        return thought, text, calls, parser.called

    for _ in range(20):
        units = list(random.choice(texts))
        for _ in range(random.randrange(3)):  # text that no grammar would allow, too
            other, at = random.choice(texts), random.randrange(len(units) + 1)
            units[at:at] = other[(start := random.randrange(len(other))) : start + random.randrange(12)]
        units = units[: random.choice([None, random.randrange(len(units))])]
        cuts = [0, *sorted(random.choices(range(len(units) + 1), k=len(units) // 4)), len(units)]
        assert read(units) == read(["".join(units)]) == read("".join(units[a:b]) for a, b in pairwise(cuts))


@each_kind
def test_a_call_that_is_cut_off_ends_as_length_and_shows_no_markup(kind):
    model = model_of(TEMPLATES[kind])
    shape, tokens = model.shape(offering("required")), model.written("", "", CALLS[:1])
    last_value = len(model.tokenizer.encode(model.tokenizer.decode(tokens).partition("Zü")[0]))
    whole, lengths = json.dumps(CALLS[0].arguments, ensure_ascii=False), set()
    for end in range(1, last_value, 3):
        _, text, calls, finish = model.read(tokens[:end], shape, "length")
        assert (text, finish) == ("", "length")
        assert all(whole.startswith(part) for _, part in calls)
        lengths.update(len(part) for _, part in calls)
    assert len(lengths) > 5 or kind == "name-last", "arguments stream"
    assert model.read([*tokens[:last_value], tokens[-1]], shape)[3] == "length", "also where a stop token cut it"


@pytest.mark.parametrize(
    "header",
    [
        " for=tools.ping<|lane|>work json",
        "<|lane|>work for=tools.ping <|constrain|>json",
        "<|lane|>work for=tools.ping",
        "<|lane|>work<|says|>Wait.<|next|><|from|>me<|lane|>work for=tools.ping json",
    ],
)
def test_a_channel_and_a_recipient_come_in_either_order(header):
    model = model_of(CHANNELS, "<|constrain|>")
    tokens = model.tokenizer.encode(f"<|lane|>notes<|says|>Hm<|next|><|from|>me{header}<|says|>{{}}<|wait|>")
    assert model.allows(tokens, model.shape())
    assert model.read(tokens, model.shape()) == ("Hm", "Wait." * ("Wait" in header), [("ping", {})], "tool_calls")


def test_a_second_message_on_the_thought_s_channel_is_thought_too():
    model = model_of(CHANNELS)
    notes = "<|lane|>notes<|says|>Hm<|next|><|from|>me"
    tokens = model.tokenizer.encode(f"{notes}{notes}<|lane|>reply<|says|>Yes.<|done|>")
    assert model.read(tokens, model.shape(Chat((ASK,)))) == ("Hm\n\nHm", "Yes.", [], "stop")


def test_a_turn_ends_at_the_tokens_that_have_no_use_inside_it():
    tokenizer, template = load(CHANNELS)
    ends = template.with_ends(tokenizer.encode("</s><|next|>"))
    assert {tokenizer.decode([token]) for token in ends} == {"</s>", "<|done|>", "<|wait|>"}


def test_a_turn_ends_at_the_same_tokens_from_a_gguf_file(tmp_path):
    vocabulary, names = byte_vocabulary(), sorted(set(re.findall(r"<\|\w+\|>", CHANNELS)))
    vocabulary["tokens"] += names
    vocabulary["token_type"] += [3] * len(names)
    file = read_gguf(write_gguf(tmp_path / "model.gguf", LlamaConfig(), {}, vocabulary=vocabulary, template=CHANNELS))
    tokenizer = load_gguf_tokenizer(file)
    ends = ChatTemplate(tokenizer.templates, tokenizer).with_ends(file.end_tokens)
    assert {tokenizer.decode([token]) for token in ends} == {"</s>", "<|done|>", "<|wait|>"}


@each_kind
def test_a_loose_schema_takes_a_call_in_every_format(kind):
    model = model_of(TEMPLATES[kind])
    keys = {"lost": {"$ref": "#/nowhere"}, "odd": {"type": "text", "enum": 3}, "days": {"type": "integer"}}
    loose = ToolText("plan", "", json.dumps({"properties": keys, "required": True}))
    shape = model.shape(offering("required", tools=[loose]))
    good, bad = ((Call("a", "plan", {"lost": "x", "odd": "y", "days": days}),) for days in (3, "many"))
    assert model.read(model.written("", "", good), shape)[2] == expected(good)
    assert [model.allows(model.written("", "", calls), shape) for calls in (good, bad)] == [True, False]


@pytest.mark.parametrize("kind", ["json", "python"])
def test_a_model_may_write_any_character_as_an_escape(kind):
    model = model_of(TEMPLATES[kind].replace("| tojson", "| tojson(ensure_ascii=True)"))
    calls = (Call("a", "plan", {"city": "Zürich 🌊", "days": 1, "note": "é"}),)
    tokens = model.written("", "", calls)
    text = model.tokenizer.decode(tokens)
    assert "Z\\u00fcrich \\ud83c\\udf0a" in text
    assert model.allows(tokens, model.shape())
    assert model.read(tokens, model.shape())[2] == expected(calls)
    for half in (text.replace("\\udf0a", ""), text.replace("\\u00e9", "\\ud83c")):
        assert not model.allows(model.tokenizer.encode(half), model.shape())


def test_a_call_that_begins_with_a_bracket_and_a_word_may_follow_text():
    model = model_of(chat("[use {{ f.name }}]{{ f.arguments | tojson }}[used]"))
    tokens = model.written("See [1].", "", CALLS)
    assert model.allows(tokens, model.shape())
    assert model.read(tokens, model.shape()) == ("", "See [1].", expected(CALLS), "tool_calls")


def test_a_control_token_out_of_place_is_not_shown():
    model = model_of(TEMPLATES["json"])
    tokens = model.tokenizer.encode("<|mused|>a<|muse|>b<|used|>c<|over|>")
    assert model.read(tokens, model.shape()) == ("", "abc", [], "stop")


@pytest.mark.parametrize(
    ("kind", "closing"), [("json", "<|mused|>"), ("channels", "<|next|><|from|>me<|lane|>reply<|says|>")]
)
def test_a_budget_closes_the_thought_in_the_format(kind, closing):
    model = model_of(TEMPLATES[kind])
    constraint = model.constraint(model.shape(Chat((ASK,))), budget=3)
    for token in model.tokenizer.encode(model.template.format.thought.open.strip() + "abc"):
        constraint.accept(token)
    forced = []
    while len(options := model.allowed(constraint)) == 1:
        forced += options
        constraint.accept(options[0])
    assert model.tokenizer.decode(forced) == closing


@pytest.mark.parametrize("kind", ["json", "xml", "channels"])
def test_a_prefilled_thought_goes_on_as_a_thought(kind):
    model = model_of(TEMPLATES[kind])
    thought = model.template.format.thought
    rest = model.tokenizer.encode(model.tokenizer.decode(model.written("Yes.", "So, stop.")).partition("So,")[2])
    for turn in (Message("assistant", thought.open + "So,"), Message("assistant", "", reasoning="So,")):
        chat = Chat((ASK, turn), continue_final_message=True)
        prompt = model.template.encode(chat)
        assert prompt + rest == model.template.encode(Chat((ASK,))) + model.written("Yes.", "So, stop.")
        assert model.read(rest, model.shape(chat), stop=("stop",)) == (" stop.", "Yes.", [], "stop")
        assert model.shape(chat).budget(5, model.tokenizer).open == b""
    for text in ("Use " + thought.open, f"{thought.open}Hm{thought.close}So,"):
        assert model.shape(Chat((ASK, Message("assistant", text + "x")), continue_final_message=True)).thought is None


def test_template_variables_switch_thinking_off_and_cannot_replace_the_template():
    model = model_of(TEMPLATES["xml"])
    assert model.shape().thought.opened
    assert model.shape(Chat((ASK,), variables={"enable_thinking": False})).thought is None
    for name in ("chat_template", "tokenize", "messages"):
        with pytest.raises(RequestError, match=name) as refusal:
            model.template.encode(Chat((ASK,), variables={name: "{{ 1 }}"}))
        assert refusal.value.field == "chat.chat_template_kwargs"


def test_text_that_could_begin_a_stop_string_comes_before_the_call_that_follows_it():
    model = model_of(TEMPLATES["json"])
    answer = Answer(
        Request(id="r", prompt=Chat((ASK,)), seed=0, stop=(":\n\n",)), [0], model.tokenizer, (), model.shape()
    )
    deltas = [answer.fold([TokenMade(0, token)])[0] for token in model.written("Checking:", "", CALLS[1:])[:-1]]
    call = next(at for at, delta in enumerate(deltas) if delta.calls)
    assert "".join(delta.text for delta in deltas[: call + 1]) == "Checking:"


def told(instructions):
    return chat(tools="{% if tools %}<|turn|>tools\n" + instructions + "{{ tools | tojson }}<|over|>{% endif %}")


PING = '{"name": "ping", "arguments": {}}'


@pytest.mark.parametrize(
    ("source", "tokens", "name", "written"),
    [
        (told("Write <|call|> and then a JSON list. "), (), "template", f"<|call|>[{PING}]"),
        (told("Put each between <fn_call></fn_call>. "), (), "template", f"<fn_call>\n{PING}\n</fn_call>"),
        (
            told(""),
            ("<|tool_call_start|>", "<|tool_call_end|>"),
            "python",
            "<|tool_call_start|>[ping()]<|tool_call_end|>",
        ),
        (told(""), (), "general", f"<tool_call>\n{PING}\n</tool_call>"),
        (chat("{{ f.arguments | length }} for {{ f.name }}"), (), "general", f"<tool_call>\n{PING}\n</tool_call>"),
    ],
)
def test_where_a_template_shows_no_call_we_go_by_what_it_mentions(source, tokens, name, written):
    model = model_of(source, *tokens)
    assert model.template.format.name == name
    made = model.written("", "", CALLS[1:])
    assert made == model.tokenizer.encode(written + "<|over|>")
    assert model.allows(made, model.shape())
    assert model.read(made, model.shape()) == ("", "", [("ping", {})], "tool_calls")


def test_a_model_that_spells_its_token_out_and_begins_with_the_arguments_is_led_to_the_name():
    model = model_of(told("Write <|call|> and then a JSON list. "))
    constraint = model.constraint(model.shape())
    for token in model.tokenizer.encode('<call>[{"'):
        constraint.accept(token)
    assert model.allowed(constraint) == model.tokenizer.encode("n")
    assert model.read(model.tokenizer.encode(f"<call>[{PING}]<|over|>"), model.shape())[2] == [("ping", {})]


def test_tags_that_a_template_only_mentions_hold_the_thought_and_the_answer():
    model = model_of(chat(thought="", tools="{# Think in <my:think></my:think>, reply in <response></response> #}"))
    tokens = model.tokenizer.encode("<my:think>Hm</my:think><response>Yes.</response><|over|>")
    assert model.read(tokens, model.shape(Chat((ASK,)))) == ("Hm", "Yes.", [], "stop")


@pytest.mark.parametrize(
    ("calls", "written"),
    [
        (
            {"open": "<go>", "close": "</go>", "content": "json", "transform": {"function": "{content}"}},
            '<go>{"name": "plan", "arguments": {"city": "Oslo", "days": 2}}</go>',
        ),
        (
            {
                "open_pattern": r"\s*<go\s+to=(?P<name>\w+)>",
                "close": "</go>",
                "content": "xml-inline",
                "content_args": {"tag_pattern": r"<arg=(?P<key>\w+)>\s*(?P<value>.*?)</arg>"},
                "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
            },
            "<go to=plan><arg=city>Oslo</arg><arg=days>2</arg></go>",
        ),
        ({"open": "<go>", "close": "</go>", "content": "python-call-list"}, "<go>[plan(city='Oslo', days=2)]</go>"),
    ],
)
def test_a_response_template_describes_what_the_chat_template_does_not(calls, written):
    tokenizer = with_tokens(["<|turn|>", "<|over|>", "<|rest|>", "<|in|>", "<|out|>"], [])
    fields = {"thinking": {"open": "<|in|>", "close": "<|out|>"}, "content": {"close": ["<|over|>", "<|rest|>"]}}
    tokenizer.pretrained.response_template = {"start_anchor": "assistant\n", "fields": fields | {"tool_calls": calls}}
    model = Model(tokenizer, ChatTemplate(chat(thought=""), tokenizer))
    tokens = tokenizer.encode(f"<|in|>Hm<|out|>{written}<|rest|>")
    assert model.template.format.name == "response_template"
    assert model.allows(tokens, model.shape())
    assert model.read(tokens, model.shape()) == ("Hm", "", [("plan", {"city": "Oslo", "days": 2})], "tool_calls")
    tokenizer.pretrained.response_template = {"fields": fields}
    with pytest.raises(StartupError, match=r"response_template in tokenizer_config\.json.*start_anchor"):
        ChatTemplate(chat(), tokenizer)


def test_the_operator_overrides_the_format():
    for name, written in (("general", "<tool_call>\n{"), ("mistral-args", "[TOOL_CALLS]ping[ARGS]")):
        model = model_of(TEMPLATES["tags"], tool_format=name)
        assert model.tokenizer.decode(model.written("", "", CALLS[1:])).startswith(written)
    with pytest.raises(StartupError, match="hermes, llama3"):
        load(TEMPLATES["tags"], tool_format="xml")


def test_strict_refuses_what_a_format_cannot_enforce():
    model = model_of(TEMPLATES["own-quotes"])
    tools = [tool("f", {"when": {"type": "string", "format": "date"}}, strict=True)]
    with pytest.raises(RequestError, match="`format`"):
        model.shape(offering(tools=tools)).grammar()
    assert model.shape(offering(tools=[replace(tools[0], strict=False)])).grammar()
