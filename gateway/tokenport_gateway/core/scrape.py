"""GET /metrics: this process's metrics, with those of the other workers and of a model server beside it."""

import asyncio
import os
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from prometheus_client import Metric
from prometheus_client.parser import text_string_to_metric_families
from starlette.requests import Request
from starlette.responses import Response

from tokenport._pool import Pool
from tokenport_gateway.core.metrics import Metrics
from tokenport_telemetry.metrics import CONTENT_TYPE, gauge, render

_SHARE_SECONDS = 1
_FETCH_SECONDS = 3


@dataclass(frozen=True)
class Neighbours:
    """The other processes that one /metrics speaks for."""

    workers_folder: Path | None = None  # each worker keeps its metrics in a file here
    model_server_port: int | None = None  # on the loopback, under `tokenport serve`


class Scrape:
    def __init__(self, metrics: Metrics, pool: Pool, neighbours: Neighbours) -> None:
        self._metrics = metrics
        self._pool = pool
        self._folder, self._port = neighbours.workers_folder, neighbours.model_server_port

    async def answer(self, _: Request) -> Response:
        if self._folder:
            self._share(self._folder)  # only files are added up, so no counter falls when another worker is asked
            families = await asyncio.to_thread(_add_up, self._folder)
        else:
            families = self._metrics.families()
        ready = gauge("tokenport_gateway_ready_replicas", "Model servers in use.", (), {(): self._pool.ready_replicas})
        beside = await asyncio.to_thread(_fetch, self._port) if self._port else b""
        return Response(render([*families, ready]) + beside, media_type=CONTENT_TYPE)

    async def run(self) -> None:
        """While this runs, the other workers see this one's metrics."""
        while self._folder:
            self._share(self._folder)
            await asyncio.sleep(_SHARE_SECONDS)

    def _share(self, folder: Path) -> None:
        draft = folder / f"{os.getpid()}.draft"
        with suppress(OSError):  # Windows cannot replace a file that is being read; the next turn will
            draft.write_bytes(render(self._metrics.families()))
            draft.replace(draft.with_suffix(".prom"))


def _add_up(folder: Path) -> list[Metric]:
    families: dict[str, Metric] = {}
    totals: Counter[tuple[str, str, tuple[tuple[str, str], ...]]] = Counter()
    for file in folder.glob("*.prom"):
        for family in text_string_to_metric_families(file.read_text(encoding="utf-8")):
            families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            for sample in family.samples:
                totals[family.name, sample.name, tuple(sample.labels.items())] += sample.value  # type: ignore[assignment]
    for (name, sample_name, labels), total in totals.items():
        families[name].add_sample(sample_name, dict(labels), total)
    return list(families.values())


def _fetch(port: int) -> bytes:
    with suppress(OSError, HTTPException), closing(HTTPConnection("127.0.0.1", port, _FETCH_SECONDS)) as http:
        http.request("GET", "/metrics")
        return http.getresponse().read()
    return b""
