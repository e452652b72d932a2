import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.text.samples import byte_level, sentencepiece
from tokenport_server.engine.messages import PromptRead, TokenMade
from tokenport_server.text.answer import Answer, Delta, Usage
from tokenport_server.text.request import Chat, Message, Request


def answer_to(tokenizer, prompt="a", end_strings=(), **fields):
    ids = prompt if isinstance(prompt, list) else tokenizer.encode("a")
    return Answer(Request(id="r", prompt=prompt, seed=0, **fields), ids, tokenizer, end_strings)


def made(ids, finish="length"):
    return [*(TokenMade(0, token) for token in ids[:-1]), TokenMade(0, ids[-1], finish=finish)]


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(st.lists(st.sampled_from([2, 4 + 0xC3, 4 + 0xA9, *range(260, 270)]), min_size=1, max_size=12), st.integers(1, 5))
def test_the_answer_does_not_depend_on_how_events_are_batched(ids, batch):
    whole, usage = answer_to(sentencepiece(), stop=("é a", "c</s>")).fold(made(ids))
    answer, events = answer_to(sentencepiece(), stop=("é a", "c</s>")), []
    for start in range(0, len(ids), batch):
        if not answer.done:
            events += answer.fold(made(ids)[start : start + batch])
    *deltas, last = events
    assert "".join(delta.text for delta in deltas) == whole.text
    assert [token for delta in deltas for token in delta.token_ids] == whole.token_ids
    assert (deltas[-1].finish, deltas[-1].stop_string, last) == (whole.finish, whole.stop_string, usage)


def test_tokens_past_a_stop_string_are_neither_sent_nor_counted():
    ids = byte_level().encode("one two three four")
    events = answer_to(byte_level(), stop=("wo",)).fold([PromptRead(cached_tokens=1), *made(ids)])
    assert events == [Delta(0, "one t", ids[:2], [], "stop", "wo"), Usage(1, 2, 1)]


def test_a_stop_string_waits_for_min_tokens():
    ids = byte_level().encode("x, y, z, w")
    assert answer_to(byte_level(), stop=(",",), min_tokens=3).fold(made(ids))[0].text == "x, y"


def test_control_tokens_match_stops_but_are_not_shown():
    ids = byte_level().encode("a<|endoftext|>b<|im_start|>c")
    assert answer_to(byte_level()).fold(made(ids))[0].text == "abc"
    delta = answer_to(byte_level(), stop=("<|im_start|>",)).fold(made(ids))[0]
    assert (delta.text, delta.stop_string) == ("ab", "<|im_start|>")


def test_the_end_of_a_plain_turn_is_not_reported_as_a_stop_string():
    delta = answer_to(byte_level(), end_strings=("\nUser:",)).fold(made(byte_level().encode("Hi\nUser: x")))[0]
    assert (delta.text, delta.finish, delta.stop_string) == ("Hi", "stop", "")


@pytest.mark.parametrize(
    ("prompt", "text"),
    [("a", " b"), (Chat((Message("user", "a"),)), "b"), (Chat((Message("assistant", "a"),), True), " b")],
)
def test_only_a_new_turn_loses_the_leading_space(prompt, text):
    assert answer_to(sentencepiece(), prompt).fold(made(sentencepiece().encode("b")))[0].text == text


def test_an_answer_completes_the_character_that_its_prompt_began():
    ids = sentencepiece().encode("a🦩")
    echo, delta, _ = answer_to(sentencepiece(), ids[:-1], echo=True).fold([PromptRead(0), *made(ids[-1:])])
    assert (echo.text, delta.text) == ("a", "🦩")
