"""Fits a chat to what a template takes, so that all of it reaches the prompt."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, groupby

from tokenport_server.text.formats.description import Call, Calls, filled, to_json
from tokenport_server.text.request import Message
from tokenport_server.text.tools.offer import Tool

RESULT_TAGS = ("<tool_response>", "</tool_response>")


@dataclass(frozen=True, slots=True, kw_only=True)
class Habits:
    """What a template does with tools and turns. We write into the messages' texts whatever it does not."""

    lists_tools: bool = True
    writes_calls: bool = True
    writes_results: bool = True
    arguments_as_text: bool = False  # it wants a call's arguments as a string of JSON
    no_empty_text: bool = False  # beside calls, it would write one as a message
    empty_thought: bool = False  # it refuses a turn that has no field for a thought
    thought_as_part: bool = False  # it wants a thought as a part of the content
    text_beside_thought: bool = True  # a turn with calls may have both
    image_parts: bool = False  # it is given a user's images as parts of the content
    text_after_results: bool = False  # it takes a text beside calls for the answer to their results, and ends the turn

    def fallbacks(self) -> list["Habits"]:
        """Templates that know tools still fail on some schemas and some orders of turns. We then write those too."""
        plain_turns = replace(self, writes_calls=False, writes_results=False)
        ladder = [self, replace(self, lists_tools=False), plain_turns, replace(plain_turns, lists_tools=False)]
        return list(dict.fromkeys(ladder))


Arrangement = Callable[[Sequence[Message]], Sequence[Message]]


def fitted(messages: Sequence[Message], tools: Sequence[Tool], calls: Calls, habits: Habits) -> list[Message]:
    turns = list(_with_ids(messages, calls))
    if habits.text_after_results and habits.writes_calls:
        turns = [_as_thought(turn) if turn.calls else turn for turn in turns]
    elif not habits.text_beside_thought:
        turns = [_as_thought(turn) if turn.calls and turn.reasoning else turn for turn in turns]
    if calls.between is None and habits.writes_results:
        turns = _one_call_a_turn(turns)
    if not habits.writes_calls:
        turns = [_with_calls_written(turn, calls) if turn.calls else turn for turn in turns]
    if not habits.writes_results:
        turns = list(_with_results_written(turns))
    if habits.lists_tools or not tools:
        return turns
    listing = _listing(tools, calls, habits)
    if turns[0].role == "system":
        return [replace(turns[0], text=f"{turns[0].text}\n\n{listing}"), *turns[1:]]
    return [Message("system", listing), *turns]


def _with_ids(messages: Sequence[Message], form: Calls) -> Iterator[Message]:
    """Each result has its tool's name, and each id is one that the template takes."""
    known: dict[str, Call] = {}
    numbers = count()
    for message in messages:
        ids = (filled(form.history_id, call, next(numbers)) or form.template_id(call.id) for call in message.calls)
        calls = [replace(call, id=own_id) for call, own_id in zip(message.calls, ids, strict=True)]
        known |= {given.id: call for given, call in zip(message.calls, calls, strict=True)}
        if message.role == "tool":
            call = known.get(message.call_id) or Call(form.template_id(message.call_id), "", {})
            yield replace(message, name=message.name or call.name, call_id=call.id)
        else:
            yield replace(message, calls=tuple(calls)) if calls else message


def _as_thought(message: Message) -> Message:
    return replace(message, reasoning=f"{message.reasoning}\n\n{message.text}".strip("\n"), text="")


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Another model may have made several calls at once. Each becomes a turn, followed by its result."""
    out = []
    waiting = messages[::-1]
    while waiting:
        message = waiting.pop()
        if len(message.calls) < 2:
            out.append(message)
            continue
        results: dict[str, list[Message]] = {}
        while waiting and waiting[-1].role == "tool":
            results.setdefault(waiting[-1].call_id, []).append(waiting.pop())
        for call in message.calls:
            out += [replace(message, calls=(call,)), *results.pop(call.id, ())]
            message = replace(message, text="", reasoning="")
        out += (result for unmatched in results.values() for result in unmatched)
    return out


def _with_calls_written(message: Message, calls: Calls) -> Message:
    text = f"{message.text}\n" if message.text else ""
    return replace(message, text=text + calls.write(message.calls), calls=())


def _with_results_written(messages: Sequence[Message]) -> Iterator[Message]:
    start, end = RESULT_TAGS
    for is_result, run in groupby(messages, key=lambda message: message.role == "tool"):
        if is_result:
            texts = (message.text.replace(end, end.replace("/", "\\/")) for message in run)  # none can close itself
            yield Message("user", "\n".join(f"{start}\n{text}\n{end}" for text in texts))
        else:
            yield from run


def _listing(tools: Sequence[Tool], calls: Calls, habits: Habits) -> str:
    listed = "\n".join(to_json(tool.definition["function"]) for tool in tools)
    example = calls.write([Call("a1b2c3d4e", "function_name", {"argument_name": "value"})])
    results = "" if habits.writes_results else f"Its result then comes in {RESULT_TAGS[0]} tags. "
    return (
        f"You can call these functions:\n{listed}\n\nTo call one, answer in this form:\n{example}\n"
        f"{results}When you need no function, answer in plain text."
    )


def _as_given(messages: Sequence[Message]) -> Sequence[Message]:
    return messages


def _one_system_message(messages: Sequence[Message]) -> Sequence[Message]:
    leading = next((at for at, message in enumerate(messages) if message.role != "system"), len(messages))
    return _merged([*messages[:leading], *_without_system(messages[leading:])])


def _no_system_message(messages: Sequence[Message]) -> Sequence[Message]:
    opening = [Message("user", "")] if messages[0].role == "assistant" else []
    return _merged([*opening, *_without_system(messages)])


# The messages as given, and then in forms that stricter templates accept.
ARRANGEMENTS: tuple[Arrangement, ...] = (_as_given, _one_system_message, _no_system_message)


def _without_system(messages: Sequence[Message]) -> list[Message]:
    return [replace(message, role="user") if message.role == "system" else message for message in messages]


def _merged(messages: Sequence[Message]) -> list[Message]:
    merged: list[Message] = []
    for role, group in groupby(messages, key=lambda message: message.role):
        run = list(group)
        calls = tuple(call for message in run for call in message.calls)
        text = "\n\n".join(message.text for message in run if message.text or not message.calls)
        reasoning = "\n\n".join(message.reasoning for message in run if message.reasoning)
        merged += run if role == "tool" else [replace(run[-1], text=text, reasoning=reasoning, calls=calls)]
    return merged


@dataclass(frozen=True, slots=True)
class Outline:
    """A chat's turns, with texts that are easy to find. Some templates drop a text in some orders of turns."""

    messages: tuple[Message, ...]
    needed: frozenset[str]  # all but what the assistant said, which a template may leave out beside a call

    def is_kept_in(self, text: str) -> bool:
        return self.needed <= set(re.findall(r"[Pp]robe[\dx]+x", text))


def outline(messages: Sequence[Message]) -> Outline:
    ids: dict[str, str] = {}
    turns, needed = [], []
    for at, message in enumerate(messages):
        text = f"Probe{at}x" if message.text.strip() else ""
        names = [f"probe{at}x{index}x" for index in range(len(message.calls))]
        own_ids = [ids.setdefault(call.id, f"{len(ids):09}") for call in message.calls]
        calls = tuple(Call(own_id, name, {}) for own_id, name in zip(own_ids, names, strict=True))
        call_id = message.call_id and ids.setdefault(message.call_id, f"{len(ids):09}")
        turns.append(Message(message.role, text, reasoning=message.reasoning and "Hm", calls=calls, call_id=call_id))
        needed += [*names, *[text] * (message.role != "assistant")]
    return Outline(tuple(turns), frozenset(needed) - {""})
