"""Several gateway processes that accept from one socket."""

import multiprocessing
import os
import signal
import socket
import tempfile
import threading
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import TYPE_CHECKING

from tokenport._access.reloading import on_hangup
from tokenport_telemetry.logs import set_up_logs

if TYPE_CHECKING:
    from uvicorn import Server

MakeServer = Callable[[Path | None], "Server"]  # picklable; takes the folder where workers share their figures


def run_workers(count: int, make_server: MakeServer, listener: socket.socket) -> int:
    """They stop together: on a signal, or when one has stopped. Returns that one's status, or 0 after a signal."""
    context = multiprocessing.get_context("spawn")  # fork breaks gRPC
    signals: list[int] = []
    with tempfile.TemporaryDirectory(prefix="tokenport-") as folder:
        workers = [context.Process(target=_work, args=(make_server, listener, Path(folder))) for _ in range(count)]

        def tell(number: int) -> None:
            for worker in workers:
                if worker.pid and worker.exitcode is None:
                    os.kill(worker.pid, number)

        def pass_on(number: int, _: object = None) -> None:
            signals.append(number)
            tell(number)

        with listener:
            for worker in workers:
                worker.start()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, pass_on)
        on_hangup(lambda: tell(signal.SIGHUP))
        ended = wait([worker.sentinel for worker in workers])
        first = next(worker for worker in workers if worker.sentinel in ended)
        first.join()
        status = 0 if signals else first.exitcode or 0
        pass_on(signal.SIGTERM)
        for worker in workers:
            worker.join()
    return status


def _work(make_server: MakeServer, listener: socket.socket, folder: Path) -> None:
    set_up_logs()
    server, parent = make_server(folder), multiprocessing.parent_process()
    assert parent

    def follow_parent() -> None:
        parent.join()
        server.should_exit = True

    threading.Thread(target=follow_parent, daemon=True).start()
    server.run([listener])
