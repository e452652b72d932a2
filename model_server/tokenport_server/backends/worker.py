"""Drives an engine, whatever carries its commands and replies."""

from collections.abc import Callable
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from tokenport_server.backends.vitals import Engine, Probed
from tokenport_server.backends.wire import AdapterLoaded, Add, Cancel, LoadAdapter, Ping, Stepped, UnloadAdapter
from tokenport_server.engine import loop
from tokenport_server.engine.constraint import Grammars
from tokenport_server.engine.messages import TokenRequest, Vocabulary
from tokenport_server.errors import StartupError

if TYPE_CHECKING:  # they bring torch
    from tokenport_server.runners.adapters import Adapters
    from tokenport_server.startup.start import Started

Inbox = SimpleQueue[Add | Cancel | Ping | LoadAdapter | UnloadAdapter | None]


def make_engine(started: "Started", vocabulary: Vocabulary) -> Engine:
    grammars = Grammars(vocabulary.pieces, vocabulary.end_tokens)
    engine = loop.Engine(started.runner, started.limits, grammars, started.tiers, started.tower, started.draft_model)
    return Probed(engine, TokenRequest(prompt=[0], max_tokens=1, choices={0: []}))


def run_engine(
    engine: Engine, inbox: Inbox, send: Callable[[Stepped | AdapterLoaded], None], adapters: "Adapters | None" = None
) -> None:
    """Step until the inbox gives None. All commands that have come take effect before the next step."""
    reported = None

    def report(events: list[tuple[int, Any]]) -> None:
        nonlocal reported
        if (stats := engine.stats()) != reported or events:
            send(Stepped(events, reported := stats))

    while True:
        while not (engine.busy and inbox.empty()):
            if inbox.empty():  # it is idle, perhaps since a cancel, which no step follows
                report([])
            match inbox.get():
                case Add(request_id, request):
                    engine.add(request_id, request)
                case Cancel(request_id, choice):
                    engine.cancel(request_id, choice)
                case Ping():
                    send(Stepped([], engine.stats()))
                case LoadAdapter(path) if adapters:
                    try:
                        send(AdapterLoaded(adapters.load(path)))
                    except StartupError as error:
                        send(AdapterLoaded("", str(error)))
                case UnloadAdapter(digest) if adapters:
                    adapters.unload(digest)
                case None:
                    return
        report(engine.step())
