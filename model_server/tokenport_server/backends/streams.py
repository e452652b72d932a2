"""Hands an engine's events to the requests that wait for them. All of it runs on one event loop."""

import asyncio
import itertools
from collections.abc import Callable
from time import monotonic
from typing import Any

from tokenport_server.backends.wire import Add, Cancel, Stepped
from tokenport_server.engine.encoding import Encoded, EncodeRequest
from tokenport_server.engine.messages import EngineStats, TokenEvent, TokenMade, TokenRequest
from tokenport_server.errors import Reason, RequestError

# A message costs this process and its reader about the same however many tokens it holds. Up to this rate, which a
# gateway's core can relay, a step's tokens are sent at once, provided that those of the step before have gone out.
_PROMPT_MESSAGES_A_SECOND = 20_000
_BURST_SECONDS = 0.25  # steps may run ahead of that rate by so much
# Otherwise no time would be left for new requests, and the engine would run half empty. So tokens share messages.
_PACED_MESSAGES_A_SECOND = 5000
# A request that comes meanwhile earns the time to take in the next, so that a crowd of them gets to the engine first.
_REQUEST_SECONDS, _MOST_REQUESTS = 0.004, 64  # in one wait
_MOST_EVENTS = 512  # in one read: a slow reader's whole backlog, with logprobs, would hold up the event loop


def lost_engine() -> RequestError:
    return RequestError("The model's engine has stopped.", reason=Reason.UNAVAILABLE)


def _is_failure(event: TokenEvent | Encoded) -> bool:
    return isinstance(event, TokenMade) and event.finish in ("error", "grammar_error")


class _Stream:
    def __init__(self, cancel: Callable[[int | None], None]) -> None:
        self._cancel = cancel
        self._events: list[Any] = []  # of the kind that its request makes
        self._due = asyncio.Event()
        self._lost = self._failed = False
        self._reading = False

    @property
    def idle(self) -> bool:
        """Whether its reader has passed on all that it was given, and waits for more."""
        return self._reading and not self._due.is_set()

    def put(self, event: TokenEvent | Encoded) -> None:
        """It waits for `release`, unless it begins or ends an answer."""
        self._events.append(event)
        if not isinstance(event, TokenMade) or event.finish:
            self._failed |= _is_failure(event)
            self._due.set()

    def release(self) -> None:
        if self._events:
            self._due.set()

    def lose(self) -> None:
        self._lost = True
        self._due.set()

    async def read(self) -> list[Any]:
        if not self._lost:
            self._reading = True
            await self._due.wait()
            self._reading = False
            self._due.clear()
        if not self._events:
            raise lost_engine()
        events = self._events[:_MOST_EVENTS]
        if self._failed:  # a failure makes its reader drop what came with it, so what came before is read alone
            events = list(itertools.takewhile(lambda event: not _is_failure(event), events)) or events
        del self._events[: len(events)]
        if self._events:
            self._due.set()
        return events

    def stop(self, choice: int) -> None:
        self._cancel(choice)

    def close(self) -> None:
        self._cancel(None)


class Streams:
    """The open requests of one engine. Where steps come faster than messages should, tokens wait and share one."""

    def __init__(self, send: Callable[[Add | Cancel], None]) -> None:
        self._send = send
        self._ids = itertools.count()
        self._open: dict[int, _Stream] = {}
        self._held: dict[tuple[int, int], _Stream] = {}  # by request and choice: each will be one message
        self._woken: list[_Stream] = []  # by the last release
        self._next_release = 0.0
        self._requests = 0  # that have put it off
        self._caught_up_at = 0.0  # when a message for every step's tokens would have been sent, at the prompt rate
        self._timer: asyncio.TimerHandle | None = None
        self.stats: EngineStats | None = None
        self._lost = False

    def open(self, request: TokenRequest | EncodeRequest) -> _Stream:
        if self._lost:
            raise lost_engine()
        request_id = next(self._ids)
        self._send(Add(request_id, request))
        stream = self._open[request_id] = _Stream(lambda choice: self._cancel(request_id, choice))
        if self._timer and self._requests < _MOST_REQUESTS:
            self._timer.cancel()
            self._requests += 1
            self._next_release += _REQUEST_SECONDS
            self._release_later()
        return stream

    def deliver(self, step: Stepped) -> None:
        self.stats = step.stats
        made: dict[tuple[int, int], _Stream] = {}
        for request_id, event in step.events:
            if stream := self._open.get(request_id):
                stream.put(event)
                if isinstance(event, TokenMade):
                    made[request_id, event.choice] = stream
        self._held |= made
        now = monotonic()
        behind = min(max(self._caught_up_at - now, 0), 2 * _BURST_SECONDS)
        self._caught_up_at = now + behind + len(made) / _PROMPT_MESSAGES_A_SECOND
        if self._held and not self._timer:
            if self._next_release > now and (behind > _BURST_SECONDS or self._still_sending()):
                self._release_later()
            else:
                self._release()

    def lose(self) -> None:
        """Fail every request, open or to come. Events that have arrived can still be read."""
        self._lost = True
        for stream in self._open.values():
            stream.lose()
        self._open.clear()

    def _still_sending(self) -> bool:
        """Whether most of the last messages wait for this process or for their readers. A stalled one counts once."""
        return 2 * sum(stream.idle for stream in self._woken) < len(self._woken)

    def _release_later(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._next_release - monotonic(), self._release)

    def _release(self) -> None:
        self._woken = [stream for stream in self._held.values() if stream.idle]
        for stream in self._held.values():
            stream.release()
        self._next_release, self._timer = monotonic() + len(self._held) / _PACED_MESSAGES_A_SECOND, None
        self._held.clear()
        self._requests = 0

    def _cancel(self, request_id: int, choice: int | None) -> None:
        if request_id in self._open:
            self._send(Cancel(request_id, choice))
            if choice is None:
                del self._open[request_id]
