from dataclasses import replace

import pytest

from tests.text.matching import AS_TEXT, AS_TOKENS, END, ENDS, GRAMMARS, PIECES, allowed, constraint_of, encode
from tokenport_server.engine.messages import ThoughtBudget
from tokenport_server.text.formats.description import Thought
from tokenport_server.text.grammar import OutputFormat, build_grammar

TAGS = Thought("<think>", "</think>")
each_spelling = pytest.mark.parametrize("markers", [AS_TOKENS, AS_TEXT], ids=["tokens", "text"])


def regex(text, markers=AS_TEXT, thought=None):
    return build_grammar(markers, OutputFormat("regex", (text,)), thought=thought)


def budget(tokens, markers, opened=False):
    start, end = (b"".join(PIECES[token] for token in encode(tag, markers)) for tag in (TAGS.open, TAGS.close))
    closing = encode(TAGS.close, markers)
    return ThoughtBudget(tokens=tokens, open=b"" if opened else start, close=end, closing_tokens=closing)


def after(constraint, tokens):
    for token in tokens:
        constraint.accept(token)
    return constraint


def test_choices_share_one_compilation_and_no_state():
    grammar = regex("ab|cd")
    assert GRAMMARS.compile(grammar.text) is GRAMMARS.compile(grammar.text)
    first, second = after(constraint_of(grammar), b"a"), constraint_of(grammar)
    assert (allowed(first), allowed(second)) == ([*b"b"], [*b"ac"])
    assert not first.complete
    assert after(first, b"b").complete


def test_unwanted_tokens_are_allowed_only_as_a_last_resort():
    constraint = after(constraint_of(regex("a+")), b"a")
    assert allowed(constraint) == [*b"a", END]
    assert allowed(constraint, may_stop=False) == allowed(constraint, stop_tokens=set()) == [*b"a"]
    assert allowed(constraint, stop_tokens={*b"a"}, may_stop=False) == [*b"a", END]


def test_a_token_outside_the_grammar_is_an_error():
    constraint = after(constraint_of(regex("a")), b"b")
    assert constraint.error
    assert not constraint.complete


@each_spelling
@pytest.mark.parametrize("opened", [False, True])
@pytest.mark.parametrize("formed", [False, True])
def test_a_spent_budget_closes_the_thought(markers, opened, formed):
    grammar = regex("7", markers, replace(TAGS, opened=opened)) if formed else None
    constraint = after(constraint_of(grammar, budget(3, markers, opened)), encode("" if opened else "<think>", markers))
    assert after(constraint, b"ab").mask(ENDS) is None or len(allowed(constraint)) > 100
    constraint.accept(ord("c"))
    for token in encode("</think>", markers):
        assert allowed(constraint) == [token]
        constraint.accept(token)
    assert ord("7") in allowed(constraint) if formed else constraint.mask(ENDS) is None


@each_spelling
@pytest.mark.parametrize("start", ["No thought here", "<think>a</think>"])
def test_a_budget_leaves_the_answer_alone(markers, start):
    constraint = constraint_of(None, budget(12, markers))
    for token in encode(start + "x" * 20, markers):
        assert constraint.mask(ENDS) is None
        constraint.accept(token)
