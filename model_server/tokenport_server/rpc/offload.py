"""Where a request's own work runs: on the event loop if it is small, and else in a thread."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from google.protobuf.message import Message

Result = TypeVar("Result")

# A request of this size takes about a millisecond to tokenize, which is little more than handing it to a thread.
_MOST_BYTES_ON_THE_LOOP = 2048


async def compute(request: Message, work: Callable[[], Result]) -> Result:
    """Do work that grows with the request's size, without holding up the open streams."""
    return work() if request.ByteSize() <= _MOST_BYTES_ON_THE_LOOP else await asyncio.to_thread(work)
