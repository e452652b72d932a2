"""Figures are kept as plain numbers on one event loop, and become Prometheus families only at a scrape.

prometheus_client's own metrics take locks and search their buckets one by one, which is too slow for every token.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from time import perf_counter

import psutil
from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)

Labels = tuple[str, ...]


class Durations:
    """One histogram."""

    __slots__ = ("counts", "total")

    def __init__(self) -> None:
        self.counts = [0] * (len(_SECONDS) + 1)
        self.total = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(_SECONDS, seconds)] += 1
        self.total += seconds


class Pace:
    """Times one request's tokens: the wait for its first, and the gaps within each choice."""

    __slots__ = ("_first", "_gaps", "_last", "_start", "first_seconds")

    def __init__(self, start: float, first: Durations, gaps: Durations) -> None:
        self._start, self._first, self._gaps = start, first, gaps
        self._last: dict[object, float] = {}
        self.first_seconds: float | None = None

    def tick(self, choice: object) -> None:
        now = perf_counter()
        if last := self._last.get(choice):
            self._gaps.add(now - last)
        elif self.first_seconds is None:
            self.first_seconds = now - self._start
            self._first.add(self.first_seconds)
        self._last[choice] = now


def counter(name: str, meaning: str, labels: Labels, values: Mapping[Labels, float]) -> Metric:
    family = CounterMetricFamily(name, meaning, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family


def gauge(name: str, meaning: str, labels: Labels, values: Mapping[Labels, float]) -> Metric:
    family = GaugeMetricFamily(name, meaning, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family


def histogram(name: str, meaning: str, labels: Labels, values: Mapping[Labels, Durations]) -> Metric:
    family = HistogramMetricFamily(name, meaning, labels=labels)
    bounds = [*(str(float(bound)) for bound in _SECONDS), "+Inf"]
    for key, durations in values.items():
        family.add_metric(key, list(zip(bounds, accumulate(durations.counts), strict=True)), durations.total)
    return family


def footprint(prefix: str, labels: Labels, groups: Mapping[Labels, Sequence[psutil.Process]]) -> list[Metric]:
    """What each group of processes holds of the system."""
    memory, files = dict.fromkeys(groups, 0), dict.fromkeys(groups, 0)
    for key, processes in groups.items():
        for process in processes:
            with suppress(psutil.Error):  # it has just ended
                memory[key] += process.memory_info().rss
                files[key] += process.num_fds() if psutil.POSIX else process.num_handles()  # type: ignore[attr-defined,unused-ignore]
    return [
        gauge(f"{prefix}_memory_bytes", "Resident memory.", labels, memory),
        gauge(f"{prefix}_open_files", "Open files and sockets; on Windows, handles.", labels, files),
    ]


@dataclass
class _Collected:
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


class KeyCounts:
    """What each named key has used. A request is counted by the tier that checked its key, and so only once."""

    def __init__(self) -> None:
        self._requests: Counter[Labels] = Counter()
        self._tokens: Counter[Labels] = Counter()

    def count(self, name: str, status: str, prompt_tokens: int, completion_tokens: int) -> None:
        if name:
            self._requests[name, status] += 1
            self._tokens[name, "prompt"] += prompt_tokens
            self._tokens[name, "completion"] += completion_tokens

    def families(self, tier: str) -> list[Metric]:
        return [
            counter(
                f"{tier}_key_requests", "A named key's requests that have ended.", ("key", "status"), self._requests
            ),
            counter(f"{tier}_key_tokens", "Their tokens, of cancelled ones too.", ("key", "kind"), self._tokens),
        ]


def render(families: Iterable[Metric]) -> bytes:
    return generate_latest(_Collected(families))
