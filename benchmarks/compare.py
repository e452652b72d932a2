"""Compare tokenport with other servers on this machine, in alternating rounds.

    python benchmarks/compare.py --peer 'llama.cpp=llama-server -m model.gguf -np 16 -c 8192 --port {port}'
    python benchmarks/compare.py --serve 'MODEL --quantize q8' --peer ... --serve 'MODEL --quantize q4' --peer ...
    python benchmarks/compare.py --show first.json second.json --picture speed.svg

All servers stay up for the whole run and take turns, so that a change in the machine's speed falls on all alike.
Prompts are fresh random token ids, tokenport does not speculate, and an answer counts only if it has all its tokens.
Figures are medians over the rounds, with their ranges. A size such as 64:2 runs in the first two rounds only.
"""

import argparse
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from results import CONTEXT, FIRST_TOKEN, PER_TOKEN, RATE, STREAMS, Table, draw, read, save
from servers import NO_SPECULATION, Server, add_arguments, in_groups, settle, started

from tokenport_cli.load import LoadError, Report, Target, Workload, run

_ARRIVING = "tokens in each arriving prompt"
_FIGURES: dict[str, dict[str, Callable[[Report], float | None]]] = {
    STREAMS: {RATE: lambda report: report.tokens_per_second, PER_TOKEN: lambda report: report.per_token_ms.p50},
    CONTEXT: {FIRST_TOKEN: lambda report: report.first_token_ms.p50, PER_TOKEN: lambda report: report.per_token_ms.p50},
    _ARRIVING: {
        "inter-token p99 ms": lambda report: report.inter_token_ms.p99,
        "its first-token ms": lambda report: report.long_first_token_ms.p99,
    },
}


@dataclass(frozen=True)
class Size:
    value: int
    rounds: int = sys.maxsize


def size(text: str) -> Size:
    numbers = [int(part) for part in text.split(":", 1)]
    if min(numbers) < 1:
        raise ValueError(text)
    return Size(*numbers)


def _workloads(options: argparse.Namespace) -> list[tuple[str, Size, Workload]]:
    tokens, few = options.output_tokens, min(options.output_tokens, 32)
    return [
        *((STREAMS, n, Workload(n.value, n.value, options.input_tokens, tokens)) for n in options.streams),
        *((CONTEXT, n, Workload(1, 1, input_tokens=n.value, output_tokens=few)) for n in options.contexts),
        # Short prompts, so that the steady streams do not delay each other.
        *((_ARRIVING, n, Workload(4, 4, 16, tokens, long_prompts=2, long_tokens=n.value)) for n in options.arriving),
    ]


def _load(server: Server, workload: Workload) -> Report | None:
    """A run with a failed or short answer says nothing of the server's speed, so it is made again."""
    for _ in range(3):
        try:
            report = run(Target(server.url), workload)
            wanted = report.completed * workload.output_tokens
            if not report.failed and report.output_tokens == wanted:
                return report
            fault = "; ".join(report.errors) or f"it made {report.output_tokens:,} tokens, not {wanted:,}"
        except LoadError as error:
            fault = str(error)
        print(f"{server.name} failed: {fault}", file=sys.stderr)
    return None


def _compare(options: argparse.Namespace) -> tuple[list[Table], bool]:
    """The tables, and whether they are whole. A server that fails a workload sits it out from then on."""
    groups, workloads = in_groups(options.entrants), _workloads(options)
    tables = [Table({entrant.name: entrant.how for entrant in group}) for group in groups]
    table_of = {name: table for table in tables for name in table.servers}
    failed: set[tuple[str, Workload]] = set()
    with ExitStack() as stack:
        servers: list[Server] = []
        for entrant in (entrant for group in groups for entrant in group):
            settle(servers)
            servers.append(server := stack.enter_context(started(entrant, NO_SPECULATION)))
            if not _load(server, Workload(streams=4, requests=4, output_tokens=min(options.output_tokens, 4))):
                sys.exit(f"{server.name} cannot be measured.")
            if server.ready_seconds:
                table_of[server.name].row(None, "Ready", "s").rounds[server.name] = [server.ready_seconds]
        for number in range(options.rounds):
            began = time.perf_counter()
            for kind, scale, workload in workloads:
                for server in servers[:: -1 if number % 2 else 1]:
                    if number >= scale.rounds or (server.name, workload) in failed:
                        continue
                    settle(servers)
                    if report := _load(server, workload):
                        _record(table_of[server.name], server.name, kind, scale.value, report)
                    else:
                        failed.add((server.name, workload))
            for server in servers:
                if megabytes := server.megabytes():
                    table_of[server.name].row(None, "Memory", "MB").rounds[server.name] = [megabytes]
            save(tables, options.json)
            print(f"Round {number + 1} took {time.perf_counter() - began:.0f} s.", file=sys.stderr)
    return tables, not failed


def _record(table: Table, server: str, kind: str, scale: int, report: Report) -> None:
    figures = {unit: value for unit, figure in _FIGURES[kind].items() if (value := figure(report))}
    for unit, value in figures.items():
        table.row(scale, kind, unit).rounds.setdefault(server, []).append(value)
    said = ", ".join(f"{value:,.1f} {unit}" for unit, value in figures.items())
    print(f"{server}, {scale:,} {kind}: {said}, in {report.seconds:.1f} s", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_arguments(parser)
    add = parser.add_argument
    add("--streams", type=size, nargs="*", default=[Size(1), Size(4), Size(16)], help="how many at once")
    add("--contexts", type=size, nargs="*", default=[], help="one stream with a prompt of this length, and 32 out")
    add("--arriving", type=size, nargs="*", default=[], help="two prompts of this length arrive while 4 streams run")
    add("--input-tokens", type=int, default=128, help="for each stream")
    add("--output-tokens", type=int, default=128, help="for each stream")
    add("--rounds", type=int, default=5)
    add("--json", type=Path, default=Path("bench.json"), help="every round's figures, written as it ends")
    add("--picture", type=Path, default=Path("bench.svg"))
    add("--show", type=Path, nargs="+", metavar="JSON", help="print and draw earlier runs, and measure nothing")
    options = parser.parse_args()
    if options.rounds < 1 or options.output_tokens < 2:
        parser.error("it takes at least one round and two output tokens")

    tables, whole = (read(options.show), True) if options.show else _compare(options)
    print("\n\n".join(table.markdown() for table in tables))
    draw(tables, options.picture)
    if not whole:
        sys.exit("Some workloads failed, so their cells are empty or have fewer rounds.")


if __name__ == "__main__":
    main()
