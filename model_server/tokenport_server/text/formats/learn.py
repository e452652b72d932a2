"""Learns a model's format by rendering turns that differ in one thing, and reading the markup off the differences."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, Protocol

from tokenport_server.text.formats import hints, response_template
from tokenport_server.text.formats.description import Call, Calls, Format, Thought, Wrapping, filled, markup_of
from tokenport_server.text.formats.history import Habits
from tokenport_server.text.formats.learn_calls import (
    FIRST,
    common_start,
    learn_calls,
    probe_offer,
    reads_back,
    squeezed,
    wants_text,
    with_holes,
)
from tokenport_server.text.markers import Markers
from tokenport_server.text.request import Message
from tokenport_server.text.tools.offer import Tool

QUESTION, _FOLLOW_UP = Message("user", "Probe1"), Message("user", "Probe3")
_TEXT, _THOUGHT = "Probe2", "Probe4"
_ANSWER, _CALLING = Message("assistant", _TEXT), Message("assistant", "", calls=(FIRST,))
_RESULT = Message("tool", "Probe5", FIRST.name, call_id=FIRST.id)
_SWITCHES = ("enable_thinking", "thinking")


class Render(Protocol):
    def __call__(self, messages: Sequence[Message], tools: Sequence[Tool], habits: Habits, /, **options: Any) -> str:
        """Empty where the template refuses."""


def learn(
    render: Render, markers: Markers, source: str, response: Mapping[str, Any] | None, chosen: str | None
) -> tuple[Format, Habits]:
    """`response` is the tokenizer's `response_template`, and `chosen` the name of a format for calls."""
    return _Lesson(render, markers, source, response or {}).learn(chosen)


class _Lesson:
    def __init__(self, render: Render, markers: Markers, source: str, response: Mapping[str, Any]) -> None:
        self._render, self._markers, self._source, self._response = render, markers, source, response
        self._tools = probe_offer().shown
        self._habits = Habits()
        self._listing = render([QUESTION], self._tools, self._habits, add_generation_prompt=True)
        if not self._listing:
            self._tools = ()
        self._prompt = self._after_question(add_generation_prompt=True)
        self._header = ""  # from the end of the user's text to where the model takes over, whatever it then writes
        self._thought: Thought | None = None

    def learn(self, chosen: str | None) -> tuple[Format, Habits]:
        self._learn_habits()
        self._header = self._learn_header()
        self._thought = self._learn_thought()
        wrapping = self._learn_wrapping()
        own = learn_calls(self._write, self._markers)
        wrapping, own, ends = self._cut_ends(wrapping, own and replace(own, bridge=self._bridge(own)))
        own = own if own and reads_back(own, self._write, self._markers) else None
        if not wrapping.opens:
            wrapping = response_template.wrapping(self._response) or hints.wrapping(self._source) or wrapping
        name, calls = self._choose(own, chosen)
        if name == hints.GENERAL or (calls is not own and not self._habits.lists_tools):
            habits = replace(self._habits, lists_tools=False, writes_calls=False, writes_results=False)
        else:
            habits = replace(self._habits, writes_calls=calls is own or self._writes_by_id(calls))
            long_id = self._after_question(replace(_CALLING, calls=(replace(FIRST, id="call_1"),)))
            calls = replace(calls, short_ids=calls.short_ids or (calls is own and not long_id))
            calls, wrapping = hints.with_variants(calls, wrapping, self._markers, self._source)
            calls = response_template.with_variant(self._response, calls, self._markers)
        ends += response_template.ends(self._response, self._markers, markup_of(self._thought, wrapping, calls))
        return Format(name=name, calls=calls, thought=self._thought, wrapping=wrapping, ends=ends), habits

    def _choose(self, own: Calls | None, chosen: str | None) -> tuple[str, Calls]:
        if chosen:
            calls = hints.named(chosen)
            same = own and chosen != hints.GENERAL and squeezed(calls.write([FIRST])) == squeezed(own.write([FIRST]))
            return chosen, own if own and same else calls
        if own:
            return "template", own
        if self._habits.lists_tools:
            if described := response_template.calls(self._response, self._markers):
                return "response_template", described
            plain = self._render([QUESTION], (), self._habits, add_generation_prompt=True)
            if hinted := hints.calls(self._listing, plain, self._markers, self._source):
                return hinted
        return hints.GENERAL, hints.named(hints.GENERAL)

    def _writes_by_id(self, calls: Calls) -> bool:
        """Whether a template that shows only a call's id writes these calls, once the id holds the tool's name."""
        call = replace(FIRST, id=filled(calls.history_id, FIRST, 0))
        return bool(call.id) and squeezed(calls.write([call])) in squeezed(self._write([call]))

    def _after_question(self, *messages: Message, **options: Any) -> str:
        options = dict.fromkeys(_SWITCHES, True) | options
        _, found, text = self._render([QUESTION, *messages], self._tools, self._habits, **options).rpartition(
            QUESTION.text
        )
        return text if found else ""

    def _turn(self, *messages: Message) -> str:
        """What follows the header. Empty if the turn has another one."""
        text = self._after_question(*messages)
        header = self._header if text.startswith(self._header) else self._header.rstrip()
        return text.removeprefix(header) if text.startswith(header) else ""

    def _past_thought(self, *messages: Message) -> str:
        """A turn that has no thought, less the empty one that the template may write, and what the prompt ends with."""
        text, prompted = self._turn(*messages), self._markers_of(self._prompt.removeprefix(self._header))[-1:]
        for markup in (self._thought.open, self._thought.close) if self._thought else prompted:
            if empty := re.match(r"\s*" + r"\s*".join(map(re.escape, markup.split())), text):
                text = text[empty.end() :].lstrip()
        return text

    def _write(self, calls: Sequence[Call]) -> str:
        return self._past_thought(replace(_CALLING, calls=tuple(calls)))

    def _learn_habits(self) -> None:
        def try_habit(shown: str, message: Message, **habit: bool) -> None:
            """Keeps the habit if the template then shows what it did not."""
            before, self._habits = self._habits, replace(self._habits, **habit)
            if shown not in self._after_question(message):
                self._habits = before

        if not self._after_question(_ANSWER):
            try_habit(_TEXT, _ANSWER, empty_thought=True)
        if wants_text(self._after_question(_CALLING)):
            try_habit(FIRST.name, _CALLING, arguments_as_text=True)
        with_text = self._after_question(_CALLING).partition(FIRST.name)[0]
        try_habit(FIRST.name, _CALLING, no_empty_text=True)
        if self._markers_of(self._after_question(_CALLING).partition(FIRST.name)[0]) == self._markers_of(with_text):
            self._habits = replace(self._habits, no_empty_text=False)
        thinking = [replace(message, reasoning=_THOUGHT) for message in (_ANSWER, _CALLING)]
        if not any(_THOUGHT in self._after_question(message) for message in thinking):
            try_habit(_THOUGHT, thinking[0], thought_as_part=True)
            if f"'{_THOUGHT}'" in (text := self._after_question(thinking[0])) or f'"{_THOUGHT}"' in text:
                self._habits = replace(self._habits, thought_as_part=False)  # it only printed the parts
        written = self._after_question(_CALLING, _RESULT) or self._after_question(_ANSWER, _RESULT)
        said = self._after_question(replace(_CALLING, text=_TEXT), _RESULT)
        self._habits = replace(
            self._habits,
            lists_tools="mooring" in self._listing,
            writes_results=_RESULT.text in written,
            text_beside_thought=bool(self._after_question(replace(thinking[1], text=_TEXT)))
            or not self._after_question(thinking[1]),
            text_after_results=_TEXT in said.partition(_RESULT.text)[2],
        )

    def _learn_header(self) -> str:
        unthinking = self._after_question(add_generation_prompt=True, **dict.fromkeys(_SWITCHES, False))
        turns = ([_ANSWER], [_ANSWER, _FOLLOW_UP], [replace(_ANSWER, reasoning=_THOUGHT)])
        texts = [unthinking, *(self._after_question(*messages) for messages in turns)]
        alike = (text for text in texts if common_start(self._markers, self._prompt, text).strip())
        return common_start(self._markers, self._prompt, *alike)

    def _learn_thought(self) -> Thought | None:
        thought = self._shown_thought() or response_template.thought(self._response)
        thought = thought or hints.thought(self._source, self._markers)
        if thought is None:
            return None
        if self._header.rstrip().endswith(thought.open.strip()):
            self._header = self._header.rstrip().removesuffix(thought.open.strip())
        return replace(thought, follows="".join(self._markers.atoms(self._header.rstrip())[-1:]))

    def _shown_thought(self) -> Thought | None:
        opens, gaps = [], []  # each gap leads from the thought to the answer or the call, as its lead does with none
        for message, goal in ((_ANSWER, _TEXT), (_CALLING, FIRST.name)):
            before, _, after = self._turn(replace(message, reasoning=_THOUGHT)).partition(_THOUGHT)
            if goal in after:
                opens.append(before)
                gaps.append((after.partition(goal)[0], self._turn(message).partition(goal)[0].strip()))
        if not gaps:
            return None
        opening = opens[0] if opens[0].strip() else self._prompt.removeprefix(self._header)
        opening = "" if gaps[0][0].strip().startswith(opening.strip()) else opening
        if not opening.strip() and not gaps[0][1]:
            return None  # nothing would tell a thought from an answer until it closed
        closes = (gap.rstrip().removesuffix(lead) for gap, lead in gaps if lead and gap.rstrip().endswith(lead))
        close = next(filter(str.strip, closes), "") or common_start(self._markers, *(gap for gap, _ in gaps))
        atoms = self._markers.atoms(close.strip())
        if len(gaps) == 1 and close == gaps[0][0] and len(atoms) > 1 and self._markers.is_marker(atoms[0]):
            close = close[: close.index(atoms[0]) + len(atoms[0])] if self._starts_marked(atoms[1:]) else close
        return Thought(opening if opening.strip() else self._header_end(), close) if close.strip() else None

    def _starts_marked(self, atoms: Sequence[str]) -> bool:
        return self._markers.is_marker(next(filter(str.strip, atoms), ""))

    def _header_end(self) -> str:
        """Where every turn opens a thought: the shortest end of the header that begins with a marker, and is unique."""
        atoms = self._markers.atoms(self._header)
        ends = ("".join(atoms[at:]) for at in reversed(range(len(atoms))) if self._markers.is_marker(atoms[at]))
        return next((end for end in ends if self._header.count(end) == 1), self._header)

    def _learn_wrapping(self) -> Wrapping:
        """Its `close` is all that follows the text, the end of the turn included."""
        lead = self._past_thought(_ANSWER).partition(_TEXT)[0]
        before_calls, _, calls = self._past_thought(replace(_CALLING, text=_TEXT)).partition(_TEXT)
        leads = [lead, before_calls] if FIRST.name in calls and lead.strip() else [lead]
        opens = [text for text in leads if text.strip() and not (self._thought and text == self._thought.open)]
        last, followed = (self._after_question(_ANSWER, *more).partition(_TEXT)[2] for more in ((), (_FOLLOW_UP,)))
        return Wrapping(tuple(dict.fromkeys(opens)), last if last.strip() else followed.partition(_FOLLOW_UP.text)[0])

    def _bridge(self, calls: Calls) -> str:
        gap, found, _ = self._turn(replace(_CALLING, text=_TEXT)).partition(_TEXT)[2].partition(FIRST.name)
        gap, opening = with_holes(gap, self._markers), calls.openings[0]
        if calls.name_last:
            gap = "".join(gap.partition(opening.lstrip())[:2])
        if found and gap.endswith(opening.lstrip()):
            return gap.removesuffix(opening if gap.endswith(opening) else opening.lstrip())
        return self._thought.close if self._thought and self._thought.ends_message else ""

    def _cut_ends(self, wrapping: Wrapping, calls: Calls | None) -> tuple[Wrapping, Calls | None, tuple[str, ...]]:
        """What ends a turn is the first marker after its last part that has no use inside a turn."""
        if calls and calls.between and self._ends_with_each_call(calls.between, calls.ending):
            calls = replace(calls, between=None)
        if calls and not self._outer(wrapping.close, wrapping, calls):
            unbridged = replace(calls, bridge="")  # the template may have ended the turn, and begun one for the calls
            calls = unbridged if self._outer(wrapping.close, wrapping, unbridged) else calls
        outer = self._outer(wrapping.close, wrapping, calls)
        if wrapping.opens and len(outer) > 1 and outer[0].startswith("</"):
            del outer[0]
        close, end, _ = wrapping.close.partition(outer[0]) if outer else (wrapping.close, "", "")
        if close.strip() and not self._markers_of(close):  # plain text, such as the next speaker's name
            close, end = "", re.findall(r"\s*\S.*", wrapping.close)[0].rstrip()
        ends = [close[len(close.rstrip()) :] + end] if end else []
        wrapping = replace(wrapping, close=close.rstrip())
        if calls:
            calls, end = self._cut_ending(calls, end, wrapping)
            ends += [end] * (end in self._markers.tokens)
        return wrapping, calls, tuple(dict.fromkeys(ends))

    def _cut_ending(self, calls: Calls, answer_end: str, wrapping: Wrapping) -> tuple[Calls, str]:
        if answer_end.strip() and not self._markers.is_marker(answer_end):
            calls = replace(calls, ending=calls.ending.partition(answer_end.strip())[0])
        outer, hidden = self._outer(calls.ending, wrapping, calls), self._markers.hidden
        ends = [marker for marker in outer if marker == answer_end or marker in self._markers_of(self._header)]
        ends += [marker for marker in outer[-1:] if marker in hidden and calls.ending.rstrip().endswith(marker)]
        if ends:
            return replace(calls, ending=calls.ending.partition(ends[0])[0].rstrip()), ends[0]
        followed = self._after_question(_CALLING, _RESULT).removeprefix(self._after_question(_CALLING).rstrip())
        first = "".join(self._markers.atoms(followed.lstrip())[:1])
        return calls, first if first in hidden and self._outer(first, wrapping, calls) else ""

    def _ends_with_each_call(self, between: str, ending: str) -> bool:
        """The last marker after a call is also the one before the next call's header, so the model stops at it."""
        pairs = pairwise(self._markers_of(between))
        last, header = self._markers_of(ending)[-1:], self._markers_of(self._header)
        return any([marker] == last and following in header for marker, following in pairs)

    def _outer(self, text: str, wrapping: Wrapping, calls: Calls | None) -> list[str]:
        inside = markup_of(self._thought, Wrapping(wrapping.opens), calls and replace(calls, ending=""))
        inner = {marker for markup in inside for marker in self._markers_of(markup)}
        return [marker for marker in self._markers_of(text) if marker not in inner]

    def _markers_of(self, text: str) -> list[str]:
        return list(filter(self._markers.is_marker, self._markers.atoms(text)))
