"""Offers a call to one replica after another, until one takes it."""

import time
from collections.abc import Awaitable, Callable, Container, Sequence
from typing import Any, TypeVar

import grpc

from tokenport._errors import ModelNotFoundError, TokenportError, UnavailableError
from tokenport._pool.members import Members, Replica
from tokenport._pool.options import PoolOptions
from tokenport._pool.routing import choose, serving
from tokenport._pool.waiting import Waiting, closed, typed

T = TypeVar("T")
_MOST_OFFERS = 3
_RESET = ("RST_STREAM", "Stream removed")  # gRPC's words for a stream that ended with no status


def is_lost(error: TokenportError) -> bool:
    """The replica is at fault. A server that stops cancels what it has not begun, and a proxy resets the stream."""
    reset = error.reason in ("INTERNAL", "UNKNOWN") and any(words in str(error) for words in _RESET)
    return isinstance(error, UnavailableError) or error.reason == "CANCELLED" or reset


def nobody() -> UnavailableError:
    return UnavailableError("The address has no model server: its name does not resolve.", reason="UNAVAILABLE")


class Dispatcher:
    def __init__(self, names: Sequence[str], options: PoolOptions, waiting: Waiting) -> None:
        self.options = options
        self.waiting = waiting
        self.members = Members(names, options, waiting)

    def settings(self, deadline: float | None) -> dict[str, Any]:
        """The keywords of a gRPC call."""
        timeout = None if deadline is None else max(deadline - time.monotonic(), 0)
        return {"timeout": timeout, "metadata": self.options.metadata()}

    def pick(self, model: str, key: bytes | None, tried: Container[Replica], only_ready: bool) -> Replica | None:
        """With none ready, another may yet be: its health can lag, and its own refusal says the most."""
        able = serving(self.members.replicas, model)
        ready = [replica for replica in able if replica.ready]
        if not ready and (self.options.mesh or not only_ready):
            ready = list(able)
        untried = [replica for replica in ready if replica not in tried]
        return choose(untried, key) if untried else None

    async def first(self, model: str, key: bytes | None, offer: Callable[[Replica], Awaitable[T]]) -> T:
        """A request that is invalid or too large is offered only once. Raises TokenportError."""
        tried: set[Replica] = set()
        overloaded = lost = not_found = None
        for _ in range(_MOST_OFFERS):
            if self.members.closed:
                raise closed()
            if (replica := self.pick(model, key, tried, only_ready=False)) is None:
                break
            if not self.options.mesh:  # a proxy may pick another replica next time
                tried.add(replica)
            try:
                return await offer(replica)
            except (grpc.RpcError, TokenportError) as caught:
                error = typed(caught)
            if error.reason in ("OVERLOADED", "MODEL_ASLEEP"):
                overloaded = error
            elif is_lost(error):
                lost = UnavailableError(str(error), reason="UNAVAILABLE")
            elif isinstance(error, ModelNotFoundError):
                not_found = self._with_all_names(error, model, replica)
            else:
                raise error
        raise overloaded or lost or not_found or nobody()

    def _with_all_names(self, error: ModelNotFoundError, model: str, asked: Replica) -> ModelNotFoundError:
        """A replica names only its own models."""
        names = dict.fromkeys(listed.name for each in self.members.replicas if each.ready for listed in each.models)
        if model in names or len(names) <= len(asked.models):
            return error
        message = f"There is no model {model[:100]!r}. The served models are: {', '.join(names)}."
        return ModelNotFoundError(message, reason=error.reason, field=error.field)
