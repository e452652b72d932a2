"""Drives an engine, whatever carries its commands and replies."""

from collections.abc import Callable
from queue import SimpleQueue

from tokenport_server.backends.wire import Add, Cancel, Stepped
from tokenport_server.engine.loop import Engine

Inbox = SimpleQueue[Add | Cancel | None]


def run_engine(engine: Engine, inbox: Inbox, send: Callable[[Stepped], None]) -> None:
    """Step until the inbox gives None. All commands that have come take effect before the next step."""
    while True:
        while not (engine.busy and inbox.empty()):
            match inbox.get():
                case Add(request_id, request):
                    engine.add(request_id, request)
                case Cancel(request_id, choice):
                    engine.cancel(request_id, choice)
                case None:
                    return
        if events := engine.step():
            send(Stepped(events))
