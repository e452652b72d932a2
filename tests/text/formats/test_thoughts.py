from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.text.formats.calls import TOOLS
from tests.text.matching import AS_TEXT, AS_TOKENS, decode, encode, satisfies
from tokenport_server.text.formats import hints
from tokenport_server.text.formats.description import Call, Thought
from tokenport_server.text.formats.parser import TurnParser
from tokenport_server.text.formats.shape import Shape
from tokenport_server.text.grammar import OutputFormat, build_grammar
from tokenport_server.text.tools.offer import read_offer

HERMES = hints.NAMED["hermes"]
TAGS = Thought("<think>", "</think>")
OPENED = replace(TAGS, opened=True)
each_spelling = pytest.mark.parametrize("markers", [AS_TOKENS, AS_TEXT], ids=["tokens", "text"])


def split(pieces, tags, markers):
    parser = TurnParser(Shape(markers, thought=tags))
    answer = "".join(map(parser.feed, pieces)) + parser.finish("", cut=False)
    return parser.take()[0], answer


@each_spelling
@pytest.mark.parametrize(
    ("tags", "text", "parts"),
    [
        (TAGS, "<think>\nHm.\n\nSo.\n</think>\n\nYes. ", ("Hm.\n\nSo.", "Yes. ")),
        (TAGS, "<think>\n\n</think>\n\nYes.", ("", "Yes.")),
        (TAGS, " Yes <b>", ("", " Yes <b>")),
        (TAGS, "<think>Hm </th", ("Hm </th", "")),
        (TAGS, "</think>Yes.", ("", "Yes.")),
        (OPENED, "Hm.</think>Yes.", ("Hm.", "Yes.")),
    ],
)
def test_the_thought_is_split_from_the_answer(markers, tags, text, parts):
    assert split(decode(encode(text, markers)), tags, markers) == parts


def test_tags_that_are_late_or_spelled_out_are_text():
    assert split("Write <think>a</think>", TAGS, AS_TEXT) == ("", "Write <think>a</think>")
    assert split("a</think>b", OPENED, AS_TOKENS) == ("a</think>b", "")


@each_spelling
@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.sampled_from(["<think>", "</think>", "</th", "<", "\n", " " * 5, "a"])), st.booleans(), st.data())
def test_splitting_and_cutting_do_not_change_the_result(markers, scraps, opened, data):
    text, tags = decode(encode("".join(scraps), markers)), OPENED if opened else TAGS
    end = len(text) - data.draw(st.integers(0, len(text)))
    text, at = text[:end], data.draw(st.integers(0, end))
    assert split([text], tags, markers) == split(text, tags, markers) == split([text[:at], text[at:]], tags, markers)


def test_the_prompt_decides_whether_a_thought_is_open_or_past():
    assert TAGS.after("assistant\n", continuing=False) == TAGS
    assert TAGS.after("assistant\n<think>\n", continuing=False) == OPENED
    assert TAGS.after("<think>\n\n</think>\n\n", continuing=False) is None
    assert TAGS.after("The answer is", continuing=True) is None
    assert [hints.thought(source, AS_TEXT) for source in ("{{ messages }}", "</think>")] == [None, TAGS]
    pair = ("<|begin_of_thought|>", "<|end_of_thought|>")
    assert [hints.thought(" ".join(tags), AS_TEXT) for tags in (pair[:1], pair)] == [None, Thought(*pair)]


@each_spelling
def test_forms_and_tools_bind_only_the_answer(markers):
    digits = OutputFormat("regex", ("[0-9]+",))
    may, must = (build_grammar(markers, digits, thought=tags) for tags in (TAGS, OPENED))
    texts = ["12", "<think>\nwhy {\n</think>\n\n12", "why</think>12", "<think>12</think>why", "<think>12"]
    assert [satisfies(may, text, markers) for text in texts] == [True, True, False, False, False]
    assert [satisfies(must, text, markers) for text in (texts[0], texts[2])] == [False, True]
    for choice in ("auto", "required"):
        grammar = build_grammar(markers, None, (HERMES, read_offer(TOOLS, choice)), TAGS)
        for arguments, fits in [({}, True), ({"a": 1}, False)]:
            text = "<think>\nHm.\n</think>\n\n" + HERMES.write([Call("", "ping", arguments)])
            assert satisfies(grammar, text, markers) == fits
