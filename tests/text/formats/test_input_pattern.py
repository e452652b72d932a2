"""A tool whose one input is a text of some grammar."""

import json
from itertools import product

import pytest
import regex

from tests.text.matching import AS_TEXT, satisfies
from tokenport_server.errors import RequestError
from tokenport_server.text.formats.hints import NAMED as FORMATS
from tokenport_server.text.grammar import OutputFormat, build_grammar
from tokenport_server.text.tools.input_pattern import lark_pattern
from tokenport_server.text.tools.offer import ToolText, read_offer

EDITS = r"""
// Lines to add to files, or to take out of them.
start: "== Begin" LF edit+ "== End" LF?
?edit: add
     // or
     | drop -> removal
add: "= Add " /(.+)/ LF ("+" /(.*)/ LF)~1..3
drop.2: "= DROP "i path LF
path: ("a".."z" | "/" | "\x2e")+

%import common.LF
"""


def allows(text, **form):
    grammar = build_grammar(AS_TEXT, None, (FORMATS["hermes"], read_offer([ToolText("f", **form)], "required")))
    return satisfies(grammar, f"<tool_call>{json.dumps({'name': 'f', 'arguments': {'input': text}})}</tool_call>")


@pytest.mark.parametrize("saved", [EDITS, "\ufeff" + EDITS.replace("\n", "\r\n")], ids=["plain", "from Windows"])
def test_an_input_is_held_to_its_grammar_inside_a_json_string(saved):
    good = '== Begin\n= Add a "b".py\n+print("\\n")\t\n+\n= drop x/y.z\n== End'
    assert allows(good, input_grammar=saved)
    for bad in (good[:-1], good.replace("+p", "p"), good.replace("x/y", "X"), good.replace("+\n", "+\n" * 3), ""):
        assert not allows(bad, input_grammar=saved)


def test_an_input_must_match_all_of_a_regular_expression():
    assert [allows(text, input_regex=r'^a"\d|b$') for text in ('a"1', "b", 'a"1b', "xb")] == [True, True, False, False]


@pytest.mark.parametrize(
    "lark",
    [
        'start: "a" start "b" | "c"',
        'start: start "a" | "b" start | "c"',
        'start: start "a" start | "b" start "c" | "c"',
        'start: x\nx: "a" y | "c"\ny: "b" x | "c"',
        'start: ["a"] "b"{2,} "c"{,1} | "c"~2',
        'start: W "c"+\nW: "a" "a"\n%ignore "b"',
        'start: (A | "b"*)? "c"\nA: /a{2}/',
    ],
)
def test_the_pattern_agrees_with_llguidance_on_every_short_text(lark):
    pattern, grammar = lark_pattern(lark, "f"), build_grammar(AS_TEXT, OutputFormat("grammar", (lark,)))
    texts = ["".join(letters) for size in range(1, 6) for letters in product("abc", repeat=size)]
    if "%ignore" in lark:  # Lark skips at both ends too, and llguidance does not
        texts = [text for text in texts if text == text.strip("b")]
    matched = [text for text in texts if regex.match(pattern, text)]
    assert matched
    assert matched == [text for text in texts if satisfies(grammar, text)]


def test_arithmetic_may_be_long_and_nested():
    lark = (
        'start: sum\nsum: sum "+" term | term\nterm: term "*" atom | atom\natom: INT | "(" sum ")"\n%import common.INT'
    )
    assert allows("+".join(["2*(3+(4*(5+6)))"] * 20), input_grammar=lark)
    assert not allows("2*(3+4", input_grammar=lark)


DOUBLING = "start: r0\n" + "".join(f"r{i}: r{i + 1} r{i + 1}\n" for i in range(40)) + 'r40: "a"'


@pytest.mark.parametrize(
    ("lark", "words"),
    [
        ("start: missing", "`missing` is not defined"),
        ('rule: "a"', "`start` is not defined"),
        ('start: ("a"', "unexpected"),
        ("start: %json {}", "%json"),
        ("start: A\n%import common.A", "has no `A`"),
        ('start: "\\ud800"', "bad escape"),
        ('start: "a" start "b"', "endlessly recursive"),
        ("start: /(?=a)b/", "look-around"),
        pytest.param("start: " + "(" * 5000, "too deeply", id="deep"),
        pytest.param(DOUBLING, "too large", id="vast"),
    ],
)
def test_a_bad_grammar_is_refused_with_its_cause(lark, words):
    with pytest.raises(RequestError, match=words) as refusal:
        read_offer([ToolText("f", input_grammar=lark)])
    assert refusal.value.field == "chat.tools[0].input_grammar"
