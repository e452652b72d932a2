"""What the model server exports. A `model` label is a name that the operator gave, or empty."""

from collections import Counter, defaultdict
from contextlib import suppress
from typing import get_args

import psutil
from prometheus_client import Metric

from tokenport_server.backends.contract import ReportingBackend
from tokenport_server.catalog.catalog import Listing
from tokenport_server.engine.messages import Tier
from tokenport_telemetry.metrics import Durations, KeyCounts, Labels, counter, footprint, gauge, histogram

_MODEL = ("model",)
_OF_AN_ENGINE = (
    (gauge, "queue_sequences", "waiting", "Sequences that wait for a place in the batch."),
    (gauge, "running_sequences", "running", "Sequences in the batch."),
    (gauge, "kv_blocks_used", "blocks_used", "KV blocks that running sequences hold."),
    (gauge, "kv_blocks", "blocks", "KV blocks in all."),
    (gauge, "kv_window_blocks_used", "window_blocks_used", "Blocks of layers with a window that sequences hold."),
    (gauge, "kv_window_blocks", "window_blocks", "Blocks of layers with a window in all."),
    (gauge, "state_slots_used", "states_used", "Slots of recurrent state that running sequences hold."),
    (gauge, "state_slots", "states", "Slots of recurrent state in all."),
    (counter, "steps", "steps", "Passes through the model."),
    (counter, "step_tokens", "step_tokens", "Tokens that the model has computed, of prompts and of answers."),
    (counter, "preemptions", "preemptions", "Sequences that gave up their blocks, to be computed again."),
    (counter, "drafted_tokens", "drafted_tokens", "Guessed tokens that the model has computed."),
    (counter, "accepted_tokens", "accepted_tokens", "Those that were right, each of which saved its sequence a step."),
)


class Metrics:
    """Each is keyed by its labels, the model first."""

    def __init__(self) -> None:
        self.requests: Counter[Labels] = Counter()
        self.keys = KeyCounts()
        self.prompt_tokens: Counter[Labels] = Counter()
        self.cached_tokens: Counter[Labels] = Counter()
        self.generated_tokens: Counter[Labels] = Counter()
        self.durations: defaultdict[Labels, Durations] = defaultdict(Durations)
        self.first_tokens: defaultdict[Labels, Durations] = defaultdict(Durations)
        self.gaps: defaultdict[Labels, Durations] = defaultdict(Durations)

    def families(self, listings: list[Listing], waiting: int) -> list[Metric]:
        models = [(listing.name,) for listing in listings]

        def from_zero(values: Counter[Labels]) -> dict[Labels, int]:
            return {model: values[model] for model in (*models, *values)}  # or a rate would miss the first request

        return [
            gauge("tokenport_waiting_requests", "Accepted requests that have no token yet.", (), {(): waiting}),
            gauge(
                "tokenport_model_loaded",
                "1 while the model is in memory.",
                _MODEL,
                {(listing.name,): listing.model is not None for listing in listings},
            ),
            *_engines(listings),
            counter("tokenport_requests", "Calls that have ended.", ("model", "call", "status"), self.requests),
            counter("tokenport_prompt_tokens", "Tokens in answered prompts.", _MODEL, from_zero(self.prompt_tokens)),
            counter("tokenport_cached_prompt_tokens", "Those that were cached.", _MODEL, from_zero(self.cached_tokens)),
            counter("tokenport_generated_tokens", "Tokens of answers.", _MODEL, from_zero(self.generated_tokens)),
            *self.keys.families("tokenport"),
            histogram("tokenport_request_seconds", "The length of a call.", ("model", "call"), self.durations),
            histogram("tokenport_first_token_seconds", "From a call to its first token.", _MODEL, self.first_tokens),
            histogram("tokenport_inter_token_seconds", "Between the pieces of a choice.", _MODEL, self.gaps),
        ]


def _engines(listings: list[Listing]) -> list[Metric]:
    backends = {each.name: each.model.backend for each in listings if each.model and not each.parent}
    stats = {name: backend.stats() for name, backend in backends.items() if isinstance(backend, ReportingBackend)}
    plain = [
        kind(f"tokenport_{name}", meaning, _MODEL, {(model,): getattr(s, field) for model, s in stats.items() if s})
        for kind, name, field, meaning in _OF_AN_ENGINE
    ]
    hits: dict[Labels, int] = {
        (model, tier): s.hit_tokens.get(tier, 0) for model, s in stats.items() if s for tier in get_args(Tier)
    }
    meaning = "Tokens that sequences did not compute as they started, by the tier that had them."
    return [*plain, counter("tokenport_prefix_hit_tokens", meaning, ("model", "tier"), hits)]


def processes() -> list[Metric]:
    """Blocks, since it lists the system's processes. A gateway that is a child too counts itself."""
    server, engines = psutil.Process(), []
    for child in server.children():
        with suppress(psutil.Error):
            if any(word.startswith("tokenport_server.") for word in child.cmdline()):
                engines += [child, *child.children(recursive=True)]
    return footprint("tokenport", ("process",), {("server",): [server], ("engine",): engines})
