"""The engine with grammars, over a runner that draws the lowest allowed token."""

import threading

from tests.engine.simulation import SimulatedRunner, drain, made
from tests.text.matching import AS_TEXT, END, ENDS, GRAMMARS
from tokenport_server.engine import constraint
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


def test_the_grammars_of_cancelled_requests_are_not_compiled(monkeypatch):
    go, compiled, new_matcher = threading.Event(), [], constraint.new_matcher

    def held(tokenizer, grammar):
        go.wait(30)
        compiled.append(grammar)
        return new_matcher(tokenizer, grammar)

    monkeypatch.setattr(constraint, "new_matcher", held)
    engine = engine_with("first")
    grammars = [build_grammar(AS_TEXT, OutputFormat("regex", (f"x{index}",))).text for index in range(20)]
    for request_id, grammar in enumerate([*grammars, grammars[5]], 1):
        engine.add(request_id, TokenRequest(prompt=[1], max_tokens=5, choices={0: []}, grammar=grammar))
    for request_id in range(1, 21):
        engine.cancel(request_id)
    go.set()
    assert drain(engine).keys() == {0, 21}
    assert compiled[1:] == [grammars[5]]
    assert not GRAMMARS.compile(grammars[6]).result().is_error()
