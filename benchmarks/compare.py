"""Compare tokenport with other servers on this machine, in alternating rounds.

    python benchmarks/compare.py --peer 'llama.cpp=llama-server -m model.gguf -np 16 -c 8192 --port {port}'

A server is NAME=URL, or NAME=COMMAND with {port} in it. All stay up for the whole run and take turns, so that a
change in the machine's speed falls on all alike. Figures are medians over the rounds, with their ranges.
"""

import argparse
import json
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tokenport_cli.load import Report, Target, Workload, run

_READY_SECONDS = 900


@dataclass(frozen=True)
class Server:
    name: str
    url: str
    process: psutil.Process | None = None
    ready_seconds: float | None = None

    def load(self, workload: Workload) -> Report:
        """A run with a failed request would understate the server's speed, so it is made again."""
        for _ in range(3):
            report = run(Target(self.url), workload)
            if not report.failed:
                return report
            print(f"{self.name} failed {report.failed} requests: {report.errors}", file=sys.stderr)
        sys.exit(1)

    def megabytes(self) -> float | None:
        """The proportional set size of all its processes, or their unique one where the system lacks that."""
        if self.process is None:
            return None
        usage = [each.memory_full_info() for each in (self.process, *self.process.children(recursive=True))]
        return sum(getattr(each, "pss", each.uss) for each in usage) / 1e6


@contextmanager
def started(name: str, how: str) -> Iterator[Server]:
    if how.startswith(("http://", "https://")):
        yield Server(name, how)
        return
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, began = f"http://127.0.0.1:{port}", time.perf_counter()
    with tempfile.TemporaryFile() as log:
        process = psutil.Popen(shlex.split(how.replace("{port}", str(port))), stdout=log, stderr=subprocess.STDOUT)
        try:
            while not _healthy(url):
                if process.poll() is not None or time.perf_counter() - began > _READY_SECONDS:
                    log.seek(0)
                    sys.exit(f"{name} did not start:\n{log.read()[-2000:].decode(errors='replace')}")
                time.sleep(0.1)
            yield Server(name, url, process, time.perf_counter() - began)
        finally:
            process.terminate()
            process.wait()


def _healthy(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
        return True
    return False


Figures = dict[str, float]


def streams(count: int) -> Callable[[Server], Figures]:
    def measure(server: Server) -> Figures:
        report = server.load(Workload(streams=count, requests=max(count, 2)))
        return {"tokens/s": report.tokens_per_second, "inter-token ms": report.inter_token_ms.p50 or 0}

    return measure


def context(tokens: int) -> Callable[[Server], Figures]:
    def measure(server: Server) -> Figures:
        report = server.load(Workload(requests=1, input_tokens=tokens, output_tokens=64))
        return {"first-token ms": report.first_token_ms.p50 or 0, "inter-token ms": report.inter_token_ms.p50 or 0}

    return measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--serve", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="arguments of tokenport serve")
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=COMMAND|URL")
    parser.add_argument("--streams", type=int, nargs="*", default=[1, 16], help="128 tokens in and 128 out for each")
    parser.add_argument("--contexts", type=int, nargs="*", default=[], help="one stream with a prompt of this length")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="write every round's figures here")
    options = parser.parse_args()

    ours = f"{shlex.quote(sys.executable)} -m tokenport_cli serve {options.serve} --port {{port}} --grpc-port 0"
    workloads = {f"{count} streams": streams(count) for count in options.streams}
    workloads |= {f"{tokens} prompt tokens": context(tokens) for tokens in options.contexts}
    rounds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        given = [("tokenport", ours), *(peer.split("=", 1) for peer in options.peer)]
        servers = [stack.enter_context(started(name, how)) for name, how in given]
        for server in servers:
            server.load(Workload(streams=2, requests=2, output_tokens=8))
        for number in range(options.rounds):
            for workload, measure in workloads.items():
                for server in servers[:: -1 if number % 2 else 1]:
                    for unit, value in measure(server).items():
                        rounds[f"{workload}, {unit}"][server.name].append(value)
        for server in servers:
            for row, once in (("ready, s", server.ready_seconds), ("memory, MB", server.megabytes())):
                if once is not None:
                    rounds[row][server.name].append(once)

    print(_table([server.name for server in servers], rounds))
    if options.json:
        options.json.write_text(json.dumps(rounds, indent=1))


def _table(names: list[str], rounds: dict[str, dict[str, list[float]]]) -> str:
    """Markdown. The ratio is above 1 where tokenport does better than the best peer."""
    lines = [["", *names, "ratio"], ["---"] * (len(names) + 2)]
    for row, by_name in rounds.items():
        ours, *peers = (statistics.median(values) for values in by_name.values())
        ratio = "" if not peers else f"{ours / max(peers) if row.endswith('/s') else min(peers) / ours:.2f}"
        lines.append([row, *(_cell(by_name.get(name, [])) for name in names), ratio])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(values: list[float]) -> str:
    if not values:
        return ""
    middle = statistics.median(values)
    digits = 1 if middle < 100 else 0
    spread = f" ({min(values):,.{digits}f}–{max(values):,.{digits}f})" if len(values) > 1 else ""
    return f"{middle:,.{digits}f}{spread}"


if __name__ == "__main__":
    main()
