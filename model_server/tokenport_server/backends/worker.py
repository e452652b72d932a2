"""Drives an engine, whatever carries its commands and replies."""

from collections.abc import Callable
from queue import SimpleQueue
from typing import TYPE_CHECKING

from tokenport_server.backends.wire import AdapterLoaded, Add, Cancel, LoadAdapter, Stepped, UnloadAdapter
from tokenport_server.engine.loop import Engine
from tokenport_server.errors import StartupError

if TYPE_CHECKING:  # it brings torch
    from tokenport_server.runners.adapters import Adapters

Inbox = SimpleQueue[Add | Cancel | LoadAdapter | UnloadAdapter | None]


def run_engine(
    engine: Engine, inbox: Inbox, send: Callable[[Stepped | AdapterLoaded], None], adapters: "Adapters | None" = None
) -> None:
    """Step until the inbox gives None. All commands that have come take effect before the next step."""
    while True:
        while not (engine.busy and inbox.empty()):
            match inbox.get():
                case Add(request_id, request):
                    engine.add(request_id, request)
                case Cancel(request_id, choice):
                    engine.cancel(request_id, choice)
                case LoadAdapter(path) if adapters:
                    try:
                        send(AdapterLoaded(adapters.load(path)))
                    except StartupError as error:
                        send(AdapterLoaded("", str(error)))
                case UnloadAdapter(digest) if adapters:
                    adapters.unload(digest)
                case None:
                    return
        if events := engine.step():
            send(Stepped(events))
