"""The fold from an engine's token events to the events of an answer. No I/O happens here."""

import logging
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Literal

from tokenport_server.engine.messages import PromptRead, Score, TokenEvent, TokenMade
from tokenport_server.errors import IMAGE_REFUSED, Reason, RequestError
from tokenport_server.text.detokenizer import Detokenizer
from tokenport_server.text.formats.parser import TurnParser
from tokenport_server.text.formats.shape import Shape
from tokenport_server.text.markers import Markers
from tokenport_server.text.request import Chat, Request
from tokenport_server.text.resume import Resume, refusal
from tokenport_server.text.stops import StopMatcher
from tokenport_server.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Echo:
    text: str
    token_ids: list[int]
    scores: list[Score] | None  # from the second token on


@dataclass(slots=True)
class CallDelta:
    """The next piece of one tool call. Only its first has the id and the name."""

    index: int
    id: str
    name: str
    arguments: str


@dataclass(slots=True)
class Delta:
    """The next piece of one choice."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)  # one for each token, if asked for
    finish: Literal["stop", "length", "tool_calls"] | None = None
    stop_string: str = ""
    reasoning: str = ""
    calls: list[CallDelta] = field(default_factory=list)


@dataclass(slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0


AnswerEvent = Echo | Delta | Usage


class ChoiceText:
    """One choice's text. It depends only on the ids fed so far, so feeding them again rebuilds it."""

    def __init__(
        self, tokenizer: Tokenizer, detokenizer: Detokenizer, stops: StopMatcher, request: Request, parts: TurnParser
    ) -> None:
        self.parts = parts
        self._tokenizer = tokenizer
        self._detokenizer = detokenizer
        self._stops = stops
        self._tokens_owed = request.min_tokens
        self._hidden = tokenizer.control_tokens if request.skip_special_tokens else frozenset()

    @property
    def stop_string(self) -> str | None:
        return self._stops.matched

    def feed(self, token: int, is_stop_token: bool = False) -> str:
        """Return the text that this token releases."""
        self._tokens_owed -= 1
        may_stop = self._tokens_owed <= 0
        markup = self.parts.markup.get(token)
        if not is_stop_token and (markup or token not in self._hidden):
            text = self._detokenizer.flush() + markup if markup else self._detokenizer.feed(token)
            text = self._stops.feed(self.parts.feed(text), may_stop=may_stop)
            return text + self._stops.flush() if self.parts.calling else text  # no stop string spans a call
        text = self.parts.feed(self._detokenizer.flush())
        if is_stop_token:
            text += self.parts.finish("", cut=False)
        text = self._stops.feed(text, may_stop=may_stop)
        name = self._tokenizer.pieces[token].decode(errors="replace") if self.parts.in_text else ""
        return text + self._stops.feed(name, hidden=True, may_stop=may_stop)

    def flush(self, cut: bool = False) -> str:
        """Return what is held back, since the choice has ended."""
        text = self.parts.finish(self._detokenizer.flush(), cut)
        return self._stops.feed(text, may_stop=self._tokens_owed <= 0) + self._stops.flush()


class Answer:
    """All choices of one request."""

    def __init__(
        self,
        request: Request,
        prompt: list[int],
        tokenizer: Tokenizer,
        end_strings: tuple[str, ...],
        shape: Shape | None = None,
    ) -> None:
        """`end_strings` end a choice as the request's stop strings do, but are not reported."""
        self._request = request
        self._shape = shape or Shape(Markers({}))
        self._prompt = prompt
        self._tokenizer = tokenizer
        self._usage = Usage(prompt_tokens=len(prompt))
        self._owes_echo = request.echo
        self.replayed: list[Delta] = []  # what another replica has already sent of each choice
        self.done = False  # the usage has been given
        new_turn = isinstance(request.prompt, Chat) and not request.prompt.continue_final_message
        # A prompt of token ids can end inside a character, which the answer then completes.
        _, pending = self._read_back(prompt[-3:])
        self._open = {
            index: ChoiceText(
                tokenizer,
                Detokenizer(tokenizer, new_turn, pending),
                StopMatcher(request.stop + end_strings),
                request,
                TurnParser(self._shape),
            )
            for index in range(request.n)
        }

    @property
    def needs_tokens(self) -> bool:
        return bool(self._open)

    def replay(self, resume: Resume, stop_tokens: Container[int]) -> None:
        """Come to where another replica left off, and say nothing of the way there."""
        self._owes_echo &= not resume.echoed
        for index, made in enumerate(resume.choices):
            self.replayed.append(delta := Delta(index))
            for token in made.tokens:
                if index not in self._open:
                    raise refusal(index, "goes on past a stop")
                self._extend(delta, TokenMade(index, token, finish="stop" if token in stop_tokens else None))
            if index not in self._open and not made.finished:
                raise refusal(index, "ends with a stop, but is not marked as finished")
            if index in self._open and made.finished:
                self._extend(delta, TokenMade(index, None, finish="length"))

    def fold(self, events: list[TokenEvent]) -> list[AnswerEvent]:
        """At most one delta for each choice, however many of its tokens came. The usage ends the answer."""
        echoes: list[Echo] = []
        deltas: dict[int, Delta] = {}
        for event in events:
            if isinstance(event, PromptRead):
                self._usage.cached_tokens = event.cached_tokens
                if self._owes_echo:
                    echoes.append(self._echo(event))
            elif event.choice in self._open:  # the engine can run past a stop string
                if event.choice not in deltas:
                    deltas[event.choice] = Delta(event.choice)
                self._extend(deltas[event.choice], event)
        self.done = not self._open
        return [*echoes, *deltas.values(), self._usage] if self.done else [*echoes, *deltas.values()]

    def _extend(self, delta: Delta, event: TokenMade) -> None:
        if event.finish == "error":
            log.error("Request %r failed in the engine: %s", self._request.id, event.error)
            what = IMAGE_REFUSED if event.error.startswith(IMAGE_REFUSED) else "The model failed on this request"
            raise RequestError(f"{what}; the server's log says why.", reason=Reason.INTERNAL)
        if event.finish == "grammar_error":
            form = self._request.output_format
            name = f"output_format.{form.kind}" if form else "chat.tools"
            raise RequestError(f"`{name}` could not be enforced to the end: {event.error.splitlines()[0]}", name)
        choice = self._open[event.choice]
        if event.token is not None:
            self._usage.completion_tokens += 1
            delta.token_ids.append(event.token)
            delta.text += choice.feed(event.token, event.finish == "stop")
            if event.score is not None and self._request.logprobs is not None:
                del event.score.alternatives[self._request.logprobs :]  # the prompt may have been asked for more
                delta.scores.append(event.score)
        if event.finish and choice.stop_string is None:
            delta.text += choice.flush(cut=event.finish == "length")
        self._add_parts(delta, choice.parts)
        if (stop := choice.stop_string) is not None:
            delta.finish, delta.stop_string = "stop", stop if stop in self._request.stop else ""
        else:
            delta.finish = event.finish
        if delta.finish == "stop" and choice.parts.called:
            delta.finish, delta.stop_string = "tool_calls", ""
        elif delta.finish == "stop" and choice.parts.in_calls:
            delta.finish, delta.stop_string = "length", ""  # a call that was cut off must not pass for a whole one
        if delta.finish:
            self._usage.reasoning_tokens += choice.parts.thought_tokens
            del self._open[event.choice]

    def _add_parts(self, delta: Delta, parts: TurnParser) -> None:
        thought, pieces = parts.take()
        delta.reasoning += thought
        for piece in pieces:
            if delta.calls and delta.calls[-1].index == piece.index:
                delta.calls[-1].arguments += piece.arguments
            elif self._shape.tools:
                call_id = piece.name and self._shape.tools[0].call_id(self._request.id, delta.index, piece.index)
                delta.calls.append(CallDelta(piece.index, call_id, piece.name, piece.arguments))

    def _echo(self, event: PromptRead) -> Echo:
        given = self._request.prompt
        for score in event.scores or ():
            del score.alternatives[self._request.prompt_logprobs :]
        return Echo(given if isinstance(given, str) else self._read_back(self._prompt)[0], self._prompt, event.scores)

    def _read_back(self, ids: list[int]) -> tuple[str, bytes]:
        """The text of some tokens, and the bytes of its unfinished last character."""
        detokenizer = Detokenizer(self._tokenizer, starts_text=True)
        return "".join(map(detokenizer.feed, ids)), detokenizer.pending
