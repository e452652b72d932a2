"""Cuts off a caller that has stopped reading its stream."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tokenport.v1 import inference_pb2 as pb
from tokenport_server.errors import Reason, RequestError
from tokenport_server.rpc.feeds import FeedWriter
from tokenport_server.rpc.request_log import Write
from tokenport_server.rpc.status import Context

# gRPC shows no progress within a message, and a reader may still be busy with a large one while later ones wait.
_BYTES_A_TIMEOUT = 2**18  # so each time that the largest message has this size, the reader gets one more timeout


@asynccontextmanager
async def impatient_writer(stream: Context | FeedWriter, seconds: float) -> AsyncIterator[Write]:
    """A write waits only while the buffers are full. One timer serves the stream: one for each token is costly."""
    loop = asyncio.get_running_loop()
    patience = seconds
    due: float | None = None  # of the write that is under way
    timer: asyncio.TimerHandle

    async def write(event: pb.GenerateStreamResponse) -> None:
        nonlocal due, patience
        if not event.HasField("delta"):  # those are small
            patience = max(patience, seconds * (1 + event.ByteSize() // _BYTES_A_TIMEOUT))
        due = loop.time() + patience
        await stream.write(event)
        due = None

    def check() -> None:
        nonlocal timer
        if due is not None and due <= loop.time():
            cutoff.reschedule(due)
        else:
            timer = loop.call_at(due or loop.time() + seconds, check)

    timer = loop.call_later(seconds, check)
    try:
        async with asyncio.timeout(None) as cutoff:
            yield write
    except TimeoutError:
        if not cutoff.expired():
            raise
        message = f"The stream was not read for {patience} seconds, so it has been cut off."
        raise RequestError(message, reason=Reason.READER_STALLED) from None
    finally:
        timer.cancel()
