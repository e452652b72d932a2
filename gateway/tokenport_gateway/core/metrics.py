"""What one gateway process counts."""

from collections import Counter, defaultdict

import psutil
from prometheus_client import Metric

from tokenport_telemetry.metrics import Durations, KeyCounts, Labels, counter, footprint, gauge, histogram

_NAME = "tokenport_gateway"


class Metrics:
    def __init__(self) -> None:
        self._requests: Counter[Labels] = Counter()
        self._errors: Counter[Labels] = Counter()
        self._durations: defaultdict[Labels, Durations] = defaultdict(Durations)
        self.first_tokens, self.gaps = Durations(), Durations()
        self.keys = KeyCounts()
        self.open_requests = self.resumes = 0

    def count(self, route: str, status: int, error: str, seconds: float) -> None:
        self._requests[route, str(status)] += 1
        self._durations[route,].add(seconds)
        if error:
            self._errors[error,] += 1

    def families(self) -> list[Metric]:
        """Each of these can be added up over workers."""
        return [
            counter(f"{_NAME}_requests", "Requests that have ended.", ("route", "status"), self._requests),
            counter(f"{_NAME}_errors", "Errors, in mid-stream too.", ("code",), self._errors),
            counter(f"{_NAME}_resumes", "Calls that went on at another replica.", (), {(): self.resumes}),
            gauge(f"{_NAME}_open_requests", "Requests being answered.", (), {(): self.open_requests}),
            histogram(f"{_NAME}_request_seconds", "The length of a request.", ("route",), self._durations),
            histogram(f"{_NAME}_first_token_seconds", "Until a stream's first token.", (), {(): self.first_tokens}),
            histogram(f"{_NAME}_inter_token_seconds", "Between a streamed choice's chunks.", (), {(): self.gaps}),
            *self.keys.families(_NAME),
            *footprint(_NAME, (), {(): [psutil.Process()]}),
        ]
