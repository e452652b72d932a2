from hypothesis import given, settings
from hypothesis import strategies as st

from tokenport_server.text.stops import StopMatcher

seeded = settings(derandomize=True, deadline=None, max_examples=400, database=None)
pieces = st.lists(st.text("abé", max_size=4), max_size=8)
stops = st.lists(st.text("abé", min_size=1, max_size=5), max_size=3)


def cut_at_first_stop(text, stops):
    for end in range(len(text) + 1):
        if stop := max((stop for stop in stops if text[:end].endswith(stop)), key=len, default=None):
            return text[: end - len(stop)], stop
    return text, None


@seeded
@given(pieces, stops)
def test_any_split_gives_what_the_whole_gives(pieces, stops):
    matcher = StopMatcher(stops)
    text = "".join(map(matcher.feed, pieces)) + matcher.flush()
    assert (text, matcher.matched) == cut_at_first_stop("".join(pieces), stops)


@seeded
@given(pieces, stops)
def test_exactly_the_possible_start_of_a_stop_is_held(pieces, stops):
    matcher, text = StopMatcher(stops), "".join(pieces)
    released = "".join(map(matcher.feed, pieces))
    if matcher.matched is None:
        open_ends = [at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in stops)]
        assert released == text[: min(open_ends, default=len(text))]


def test_hidden_text_matches_but_is_never_released():
    def run(*last):
        matcher = StopMatcher(["\n<s>user"])
        text = matcher.feed("a\n") + matcher.feed("<s>", hidden=True) + "".join(map(matcher.feed, last))
        return text + matcher.flush(), matcher.matched

    assert run("us", "er") == ("a", "\n<s>user")
    assert run("us", "ual") == ("a\nusual", None)


def test_a_match_that_came_too_early_does_not_count_later():
    matcher = StopMatcher(["ab"])
    assert matcher.feed("ab a", may_stop=False) + matcher.feed("b c") == "ab "
    assert matcher.matched == "ab"
