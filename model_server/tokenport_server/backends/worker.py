"""Drives an engine, whatever carries its commands and replies."""

from collections.abc import Callable
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from tokenport_server.backends.vitals import Engine, Probed
from tokenport_server.backends.wire import (
    AdapterLoaded,
    Add,
    Cancel,
    LoadAdapter,
    Order,
    Ping,
    Stepped,
    SwapWeights,
    UnloadAdapter,
)
from tokenport_server.engine import loop
from tokenport_server.engine.constraint import Grammars
from tokenport_server.engine.messages import TokenRequest, Vocabulary
from tokenport_server.errors import StartupError

if TYPE_CHECKING:  # they bring torch
    from tokenport_server.runners.adapters import Adapters
    from tokenport_server.startup.start import Started

Inbox = SimpleQueue[Order | None]


def make_engine(started: "Started", vocabulary: Vocabulary) -> Engine:
    grammars = Grammars(vocabulary.pieces, vocabulary.end_tokens)
    engine = loop.Engine(started.runner, started.limits, grammars, started.tiers, started.tower, started.draft_model)
    return Probed(engine, TokenRequest(prompt=[0], max_tokens=1, choices={0: []}))


def run_engine(
    engine: Engine, inbox: Inbox, send: Callable[[Stepped | AdapterLoaded], None], adapters: "Adapters | None" = None
) -> SwapWeights | None:
    """Step until the inbox gives None, or until it has given new weights and every request has ended.

    All commands that have come take effect before the next step.
    """
    reported = None
    swap: SwapWeights | None = None

    def report(events: list[tuple[int, Any]]) -> None:
        nonlocal reported
        if (stats := engine.stats()) != reported or events:
            send(Stepped(events, reported := stats))

    while True:
        while not (engine.busy and inbox.empty()):
            if inbox.empty():  # it is idle, perhaps since a cancel, which no step follows
                report([])
                if swap:
                    return swap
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
                case SwapWeights() as swap:
                    pass
                case None:
                    return None
        report(engine.step())
