"""One answer's events, from however many replicas it takes."""

import time
from array import array
from collections import defaultdict
from contextlib import suppress
from typing import Any

import grpc

from tokenport._errors import DeadlineExceededError, TokenportError, UnavailableError
from tokenport._pool.dispatch import Dispatcher, is_lost
from tokenport._pool.feed import Feed, FeedReader
from tokenport._pool.members import Replica
from tokenport._pool.routing import conversation_key
from tokenport._pool.waiting import typed
from tokenport._whole import WholeAnswer
from tokenport.v1 import inference_pb2 as pb

_PAUSE_SECONDS = 0.1
_CALLS_WITHOUT_A_FEED = 8  # so few have too little to share


class Progress:
    """What the caller has been given. With the request, that is all that another replica needs."""

    def __init__(self, request: pb.GenerateRequest, accepted: pb.Accepted) -> None:
        self._request = request
        self._accepted = accepted
        self._echoed = False
        self._tokens: defaultdict[int, array[int]] = defaultdict(lambda: array("i"))
        self._finished: set[int] = set()
        self._usage: pb.Usage | None = None

    def note(self, event: pb.GenerateStreamResponse) -> None:
        if event.HasField("delta"):
            delta = event.delta
            self._tokens[delta.index].extend(delta.token_ids[:])
            if delta.finish_reason:
                self._finished.add(delta.index)
        elif event.HasField("echo"):
            self._echoed = True
        elif event.HasField("usage"):
            self._usage = event.usage

    def tokens(self) -> tuple[int, int]:
        if self._usage:
            return self._usage.prompt_tokens, self._usage.completion_tokens
        return len(self._accepted.prompt_token_ids), sum(map(len, self._tokens.values()))

    def request(self) -> pb.GenerateRequest:
        """The request that goes on from here."""
        accepted = self._accepted
        request = pb.GenerateRequest()
        request.CopyFrom(self._request)
        request.model, request.request_id, request.seed = accepted.model, accepted.request_id, accepted.seed
        resume = request.resume
        resume.fingerprint, resume.echoed = accepted.fingerprint, self._echoed
        resume.prompt_token_ids.extend(accepted.prompt_token_ids)
        for index in range(request.n or 1):
            resume.choices.add(token_ids=self._tokens[index], finished=index in self._finished)
        return request


class Generation:
    """After `start`, read it to its end or cancel it."""

    accepted: pb.Accepted
    _progress: Progress

    def __init__(self, dispatcher: Dispatcher, request: pb.GenerateRequest, deadline: float | None) -> None:
        self._dispatcher = dispatcher
        self._read = dispatcher.waiting.read
        self._feed_reader: FeedReader | None = None
        self._request = request
        self._key = conversation_key(request)
        self._deadline = deadline
        self._resumes = 0
        self._replica: Replica | None = None
        self._call: Any = None
        self._over = False

    async def start(self) -> None:
        self.accepted = await self._dispatcher.first(
            self._request.model, self._key, lambda replica: self._begin(replica, self._request)
        )
        self._progress = Progress(self._request, self.accepted)

    async def read(self) -> pb.GenerateStreamResponse | None:
        """The next event after `accepted`. The usage is the last. Raises TokenportError."""
        while not self._over:
            try:
                event = await self._read(self._call)
                if event is None:
                    raise _cut_short()
            except (grpc.RpcError, TokenportError) as error:
                lost_at = self._replica
                self._leave()
                if lost_at and not self._over:
                    await self._resume_or_end(typed(error), lost_at)
                continue
            self._progress.note(event)
            if event.HasField("usage"):
                with suppress(grpc.RpcError, TokenportError):  # wait for the status, or the server sees a cancel
                    await self._read(self._call)
                self.cancel()
            return event
        return None

    async def whole(self) -> pb.GenerateResponse:
        """The fold of all its events."""
        whole = WholeAnswer()
        try:
            await whole.write(pb.GenerateStreamResponse(accepted=self.accepted))
            while event := await self.read():
                await whole.write(event)
        finally:
            self.cancel()
        return whole.response()

    @property
    def tokens(self) -> tuple[int, int]:
        """Of the prompt, and of the answer so far."""
        return self._progress.tokens()

    def cancel(self) -> None:
        self._over = True
        self._leave()

    def _leave(self) -> None:
        replica, self._replica = self._replica, None  # first, since cancelling wakes a reader in another thread
        if replica:
            self._call.cancel()
            replica.calls.discard(self)
            if self._feed_reader:
                self._feed_reader.leave()

    async def _begin(self, replica: Replica, request: pb.GenerateRequest) -> pb.Accepted:
        settings = self._dispatcher.settings(self._deadline)
        self._feed_reader = reader = self._join_feed(replica)
        self._read = reader.read if reader else self._dispatcher.waiting.read
        if reader:
            settings["metadata"] = (*settings["metadata"], reader.metadata)
        self._call = replica.stub.GenerateStream(request, **settings)
        replica.calls.add(self)
        self._replica = replica
        try:
            if event := await self._read(self._call):
                return event.accepted
            raise _cut_short()
        except BaseException:
            self._leave()
            raise

    def _join_feed(self, replica: Replica) -> FeedReader | None:
        """A proxy might take the feed to another replica than the call, and end a call that looks idle."""
        options = self._dispatcher.options
        if not options.feeds or options.mesh or len(replica.calls) < _CALLS_WITHOUT_A_FEED:
            return None
        if replica.feed is None or replica.feed.ended:
            replica.feed = Feed(replica.stub, options.metadata(), self._dispatcher.waiting)
        return replica.feed.join()

    async def _resume_or_end(self, loss: TokenportError, lost_at: Replica) -> None:
        try:
            await self._resume(loss, lost_at)
        except BaseException:
            self.cancel()
            raise

    async def _resume(self, loss: TokenportError, lost_at: Replica) -> None:
        options = self._dispatcher.options
        if not is_lost(loss) or not self.accepted.fingerprint or self._dispatcher.members.closed:
            raise loss
        if self._resumes >= options.max_resumes:
            message = f"The model server was lost, and the call has had its {options.max_resumes} resumes."
            raise UnavailableError(message, reason="UNAVAILABLE") from loss
        self._resumes += 1
        request, give_up_at = self._progress.request(), time.monotonic() + options.resume_seconds
        tried = {lost_at}  # with other models it stays ready, and would hold the call until its engine is back
        while time.monotonic() < give_up_at and not (self._over or self._dispatcher.members.closed):
            if self._deadline is not None and time.monotonic() >= self._deadline:
                raise DeadlineExceededError("Deadline Exceeded", reason="DEADLINE_EXCEEDED") from loss
            if (replica := self._dispatcher.pick(request.model, self._key, tried, only_ready=True)) is None:
                tried.clear()
                await self._dispatcher.waiting.sleep(_PAUSE_SECONDS)
                continue
            tried.add(replica)
            try:
                await self._begin(replica, request)
            except (grpc.RpcError, TokenportError) as error:
                # The request was valid once, so any refusal is about this replica: its weights, limits or queue.
                loss = typed(error)
            else:
                options.on_resume()
                return self._leave() if self._over else None
        if not self._over:
            message = f"The model server was lost, and no other took the call over in time. The last said: {loss}"
            raise UnavailableError(message, reason="UNAVAILABLE") from loss


def _cut_short() -> UnavailableError:
    return UnavailableError("The stream ended before its answer did.", reason="UNAVAILABLE")
