"""Where a request's own work runs: on the event loop if it is small, and else in a thread."""

from collections.abc import Callable
from typing import TypeVar

from google.protobuf.message import Message

from tokenport._load import in_thread
from tokenport_server.text.answer import Echo

Result = TypeVar("Result")

# A request of this size takes about a millisecond to tokenize, which is little more than handing it to a thread.
_MOST_BYTES_ON_THE_LOOP = 2048
_LOGPROB_BYTES = 16  # in a message


async def compute(request: Message, work: Callable[[], Result]) -> Result:
    """Do work that grows with the request's size, without holding up the open streams."""
    return await _by_size(request.ByteSize(), work)


async def compute_echo(echo: Echo, work: Callable[[], Result]) -> Result:
    """The same for work on an echo's logprobs, which may be a hundred times the size of the request."""
    scores = echo.scores or []
    return await _by_size(len(scores) * (1 + len(scores[0].alternatives)) * _LOGPROB_BYTES if scores else 0, work)


async def _by_size(size: int, work: Callable[[], Result]) -> Result:
    return work() if size <= _MOST_BYTES_ON_THE_LOOP else await in_thread(size, work)
