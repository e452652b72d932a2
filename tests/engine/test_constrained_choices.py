"""The engine with grammars, over a runner that draws the lowest allowed token."""

from tests.engine.simulation import SimulatedRunner, drain, made
from tests.text.matching import AS_TEXT, END, ENDS, GRAMMARS
from tokenport_server.engine.loop import Engine
from tokenport_server.engine.messages import TokenRequest
from tokenport_server.engine.scheduler import Limits
from tokenport_server.text.grammar import OutputFormat, build_grammar


class MaskedRunner(SimulatedRunner):
    def sample(self, masks):
        outcomes = super().sample(masks)
        for index, mask in masks.items():
            allowed = [token for token in range(END + 1) if mask[token // 8] >> token % 8 & 1]
            outcomes[index].token = END if END in allowed else allowed[0]
        return outcomes


def engine_with(regex, **fields):
    limits = Limits(blocks=8, sequences=4, rows=3)
    engine = Engine(MaskedRunner(limits), limits, GRAMMARS)
    grammar = build_grammar(AS_TEXT, OutputFormat("regex", (regex,))).text
    fields = {"max_tokens": 5, "choices": {0: []}, "stop_tokens": ENDS} | fields
    engine.add(0, TokenRequest(prompt=[1] * 7, grammar=grammar, **fields))
    return engine


def result(engine, choice=0):
    events = made(drain(engine)[0], choice)
    return [event.token for event in events if event.token is not None], events[-1].finish


def test_a_finished_grammar_ends_the_choice_whatever_else_was_asked():
    for fields in ({}, {"min_tokens": 4}, {"stop_tokens": frozenset()}, {"max_tokens": 2}):
        assert result(engine_with("ab", **fields)) == ([*b"ab"], "stop")


def test_an_open_grammar_honours_min_tokens_and_ignore_eos():
    assert result(engine_with("a+")) == ([*b"a", END], "stop")
    assert result(engine_with("a+", min_tokens=3)) == ([*b"aaa", END], "stop")
    assert result(engine_with("a+", stop_tokens=frozenset())) == ([*b"aaaaa"], "length")


def test_a_resumed_choice_goes_on_where_its_tokens_left_the_grammar():
    assert result(engine_with("ab|cxy", choices={0: [], 1: [*b"c"]}), choice=1) == ([*b"xy"], "stop")
    assert result(engine_with("ab", choices={0: [*b"x"]})) == ([], "grammar_error")


def test_a_request_can_be_cancelled_while_its_grammar_compiles():
    engine = engine_with("abc", choices={0: [], 1: []})
    engine.cancel(0, 0)
    assert {event.choice for event in drain(engine)[0][1:]} == {1}
    engine = engine_with("abcd")
    engine.cancel(0)
    assert drain(engine) == {}
