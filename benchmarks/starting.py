"""From a server's command to its first answer, and the memory that it then takes.

    python benchmarks/starting.py --serve 'model.gguf --context-length 4096' \\
        --peer 'llama.cpp=llama-server -m model.gguf -c 4096 --port {port}'

The servers take turns. The first round fills the caches, and is shown apart. Memory is the PSS of all of a server's
processes after its answer, and the peak is the most that was seen until then. Figures are medians, with ranges. Last,
two replicas of each server run at once. For a true first start, point XDG_CACHE_HOME at an empty folder.
"""

import argparse
import json
import threading
import time
import urllib.request
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
from servers import Entrant, Server, add_arguments, in_groups, started
from speculation import spread

_BODY = {"prompt": "The capital of France is", "max_tokens": 1, "temperature": 0}


@contextmanager
def answered(entrant: Entrant) -> Iterator[tuple[Server, float]]:
    """A server that has given its first answer, and the seconds that this took."""
    began = time.perf_counter()
    with started(entrant) as server:
        url, headers = f"{server.url}/v1/completions", {"Content-Type": "application/json"}
        urllib.request.urlopen(urllib.request.Request(url, json.dumps(_BODY).encode(), headers)).close()
        yield server, time.perf_counter() - began


def start_once(entrant: Entrant) -> tuple[float, float]:
    """Seconds and megabytes."""
    with answered(entrant) as (server, seconds):
        return seconds, server.megabytes() or 0


def start_watched(entrant: Entrant) -> tuple[float, float]:
    """Seconds, and the peak of megabytes. Watching slows a start a little."""
    own, seen, done = Server("", "", process=psutil.Process()), [0.0], threading.Event()
    before = own.megabytes() or 0

    def watch() -> None:
        while not done.wait(0.25):
            seen.append((own.megabytes() or 0) - before)

    threading.Thread(target=watch, daemon=True).start()
    seconds, megabytes = start_once(entrant)
    done.set()
    return seconds, max(megabytes, *seen)


def megabytes_of_two(entrant: Entrant) -> float:
    with answered(entrant) as (first, _), answered(entrant) as (second, _):
        return (first.megabytes() or 0) + (second.megabytes() or 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_arguments(parser)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    entrants = [entrant for group in in_groups(options.entrants) for entrant in group]
    first, later = {entrant: start_watched(entrant) for entrant in entrants}, defaultdict(list)
    for _ in range(options.rounds):
        for entrant in entrants:
            later[entrant].append(start_once(entrant))
    print("| | First start, s | Its peak, MB | Later starts, s | Memory, MB | Of two, MB |\n" + "|---" * 6 + "|")
    for entrant, (seconds, peak) in first.items():
        times, sizes = map(list, zip(*later[entrant], strict=True))
        cells = f"{seconds:.1f} | {peak:,.0f} | {spread(times, 2)} | {spread(sizes, 0)}"
        print(f"| {entrant.name} | {cells} | {megabytes_of_two(entrant):,.0f} |")


if __name__ == "__main__":
    main()
