"""Each request's metrics, span and log line. None of them holds anything that a caller wrote."""

import logging
from collections.abc import Awaitable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from time import perf_counter

from starlette.datastructures import Headers
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenport._keys import ANYONE, NAME_METADATA
from tokenport._pool import PoolOptions
from tokenport_gateway.core.metrics import Metrics
from tokenport_telemetry.logs import json_logs
from tokenport_telemetry.metrics import Pace
from tokenport_telemetry.tracing import start_tracing

log = logging.getLogger("tokenport_gateway.requests")

_PROBES = ("/health", "/live", "/metrics")
_CALLER_LEFT = 499  # as nginx has it


class Visit:
    """One request. The pool's hooks are given no arguments, so they find it through the task's context."""

    def __init__(self, scope: Scope, watch: "Watch") -> None:
        self.scope, self.metrics = scope, watch.metrics
        self.start = perf_counter()
        self.pace = Pace(self.start, self.metrics.first_tokens, self.metrics.gaps)
        self.span = watch.tracer.begin("HTTP", Headers(scope=scope)) if watch.tracer else None
        self.status = _CALLER_LEFT
        self.finished = False
        self.error = ""
        self.resumes = self.prompt_tokens = self.completion_tokens = 0

    @property
    def key_name(self) -> str:
        return self.scope.get("key", ANYONE).name


_visit: ContextVar[Visit] = ContextVar("visit")


def current_pace() -> Pace:
    return _visit.get().pace


def note_error(code: str) -> None:
    if visit := _visit.get(None):
        visit.error = code


def note_tokens(prompt: int, completion: int) -> None:
    if visit := _visit.get(None):
        visit.prompt_tokens, visit.completion_tokens = prompt, completion


def watched(options: PoolOptions) -> PoolOptions:
    """Make a pool count its resumes, and tie a model server's log line and span to the request's."""
    return replace(options, metadata=lambda: (*options.metadata(), *_hop_metadata()), on_resume=_note_resume)


def _note_resume() -> None:
    visit = _visit.get()
    visit.resumes += 1
    visit.metrics.resumes += 1
    if visit.span:
        visit.span.mark("resumed")


def _hop_metadata() -> tuple[tuple[str, str], ...]:
    if not (visit := _visit.get(None)):
        return ()
    trace = visit.span.headers() if visit.span else {}
    name = {NAME_METADATA: visit.key_name} if visit.key_name else {}
    return ("x-request-id", visit.scope["request_id"]), *trace.items(), *name.items()


class Watch:
    """Goes around `Edge`, so that it sees the requests which that refuses."""

    def __init__(self, app: ASGIApp, routes: Sequence[BaseRoute], metrics: Metrics) -> None:
        self._app = app
        self._routes = [route for route in routes if isinstance(route, Route)]
        self._logged = json_logs()
        self.metrics = metrics
        self.tracer = start_tracing("tokenport-gateway")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] not in _PROBES:
            return await self._follow(Visit(scope, self), receive, send)
        await self._app(scope, receive, send)
        if scope["type"] == "lifespan" and self.tracer:
            self.tracer.close()

    async def _follow(self, visit: Visit, receive: Receive, send: Send) -> None:
        def noting(message: Message) -> Awaitable[None]:
            if "status" in message:
                visit.status = message["status"]
            elif not message.get("more_body"):
                visit.finished = True
            return send(message)

        token = _visit.set(visit)
        self.metrics.open_requests += 1
        try:
            await self._app(visit.scope, receive, noting)
        finally:
            self.metrics.open_requests -= 1
            _visit.reset(token)
            self._end(visit)

    def _end(self, visit: Visit) -> None:
        scope, span, seconds = visit.scope, visit.span, perf_counter() - visit.start
        route = next((each.path for each in self._routes if each.path_regex.match(scope["path"])), "other")
        status = visit.status if visit.finished or visit.error else _CALLER_LEFT
        self.metrics.count(route, status, visit.error, seconds)
        self.metrics.keys.count(visit.key_name, str(status), visit.prompt_tokens, visit.completion_tokens)
        if span:
            attributes = {
                "http.request.method": scope["method"],
                "http.route": route,
                "http.response.status_code": status,
                "error.type": visit.error,
                "tokenport.request_id": scope["request_id"],
            }
            failed = status >= 500 or (status == 200 and bool(visit.error))
            span.end(f"{scope['method']} {route}", attributes, failed)
        if self._logged:
            first = visit.pace.first_seconds
            timings = {"first_token_ms": round(first * 1000, 1)} if first else {}
            fields = {
                "request_id": scope["request_id"],
                **({"trace_id": span.trace_id} if span else {}),
                **({"key": visit.key_name} if visit.key_name else {}),
                "route": route,
                "status": status,
                "error": visit.error or None,
                "resumes": visit.resumes,
                "usage": {"prompt_tokens": visit.prompt_tokens, "completion_tokens": visit.completion_tokens},
                "timings": timings | {"total_ms": round(seconds * 1000, 1)},
            }
            log.info("%s %s %d", scope["method"], route, status, extra={"fields": fields})
