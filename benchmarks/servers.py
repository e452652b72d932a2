"""The servers of a comparison: how a command line names them, and how they are started and stopped."""

import argparse
import shlex
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from subprocess import STDOUT

import psutil
from aiohttp.test_utils import unused_port
from fleet import SMALL_MODEL

NO_SPECULATION = "--no-speculation"
_READY_SECONDS = 900
_URLS = ("http://", "https://")


@dataclass(frozen=True)
class Entrant:
    """`how` is a URL; or else a peer's command, or the arguments of `tokenport serve`."""

    name: str
    how: str
    ours: bool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared = {"dest": "entrants", "action": "append", "default": []}
    ours = f"arguments of tokenport serve, or a running one's URL; the peers that follow are its own ({SMALL_MODEL})"
    for flag, kind, metavar, text in [
        ("--serve", _ours, "'MODEL FLAGS'", ours),
        ("--peer", _peer, "NAME=COMMAND|URL", "a command has {port} in it, and may begin with `env NAME=VALUE`"),
    ]:
        parser.add_argument(flag, type=kind, metavar=metavar, help=text, **shared)  # type: ignore[arg-type]


def _ours(text: str) -> Entrant:
    return Entrant(" ".join(["tokenport", *shlex.split(text)[1:]]), text, ours=True)


def _peer(text: str) -> Entrant:
    name, _, how = text.partition("=")
    if not name or not (how.startswith(_URLS) or "{port}" in how):
        raise argparse.ArgumentTypeError("give NAME=URL, or NAME=COMMAND with {port} in the command")
    return Entrant(name, how, ours=False)


def in_groups(entrants: Sequence[Entrant]) -> list[list[Entrant]]:
    """Each tokenport, followed by its peers."""
    if not entrants or not entrants[0].ours:
        entrants = [_ours(SMALL_MODEL), *entrants]
    groups: list[list[Entrant]] = []
    for entrant in entrants:
        if [each.name for each in entrants].count(entrant.name) > 1:
            sys.exit(f"Two servers are called {entrant.name!r}. A tokenport is named after its flags.")
        if entrant.ours:
            groups.append([])
        groups[-1].append(entrant)
    return groups


@dataclass(frozen=True)
class Server:
    name: str
    url: str
    grpc_address: str | None = None
    process: psutil.Process | None = None
    ready_seconds: float | None = None

    def family(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            return [self.process, *self.process.children(recursive=True)] if self.process else []
        return []

    def megabytes(self) -> float | None:
        """The proportional set size of all its processes, or their unique one where the system lacks that."""
        usage = []
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                usage.append(process.memory_full_info())
        return sum(getattr(each, "pss", each.uss) for each in usage) / 1e6 or None


@contextmanager
def started(entrant: Entrant, *flags: str) -> Iterator[Server]:
    """`flags` go to a tokenport."""
    if entrant.how.startswith(_URLS):
        yield Server(entrant.name, entrant.how.rstrip("/"))
        return
    port, grpc_port = unused_port(), unused_port()
    command = shlex.split(entrant.how.replace("{port}", str(port)))
    if entrant.ours:
        ports = [f"--port={port}", f"--grpc-port={grpc_port}"]
        command = [sys.executable, "-m", "tokenport_cli", "serve", *flags, *command, *ports]
    url, began = f"http://127.0.0.1:{port}", time.perf_counter()
    with tempfile.TemporaryFile() as log:
        try:
            process = psutil.Popen(command, stdout=log, stderr=STDOUT)
        except OSError as error:
            sys.exit(f"{entrant.name} did not start: {error}")
        try:
            while not _healthy(url):
                if process.poll() is not None or time.perf_counter() - began > _READY_SECONDS:
                    log.seek(0)
                    sys.exit(f"{entrant.name} did not start:\n{log.read()[-2000:].decode(errors='replace')}")
                time.sleep(0.1)
            grpc_address = f"127.0.0.1:{grpc_port}" if entrant.ours else None
            yield Server(entrant.name, url, grpc_address, process, time.perf_counter() - began)
        finally:
            _stop(Server(entrant.name, url, process=process).family())


def settle(servers: Sequence[Server]) -> None:
    """Some servers' threads spin for a while after their work, which would slow the next server."""
    processes = [(server.name, process) for server in servers for process in server.family()]

    def used() -> dict[tuple[str, int], float]:
        seconds = {}
        for name, process in processes:
            with suppress(psutil.NoSuchProcess):
                seconds[name, process.pid] = sum(process.cpu_times()[:2])
        return seconds

    for _ in range(30 if processes else 0):
        before = used()
        time.sleep(0.1)
        busy = {key[0] for key, seconds in used().items() if seconds - before[key] > 0.025}
        if not busy:
            return
    if processes:
        print(f"Busy with no request, at the cost of the others: {', '.join(busy)}", file=sys.stderr)


def _healthy(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
        return True
    return False


def _stop(family: list[psutil.Process]) -> None:
    """Some servers leave their workers behind."""
    for parent in family[:1]:
        with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
            parent.terminate()
            parent.wait(30)
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()
