"""One span for each request that a tier serves. This module needs the `tracing` extra."""

import threading
from collections.abc import Mapping

from opentelemetry import propagate, trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter

_FLUSH_SECONDS = 2


class Span:
    def __init__(self, span: trace.Span) -> None:
        self._span = span
        self.trace_id = trace.format_trace_id(span.get_span_context().trace_id)

    def headers(self) -> dict[str, str]:
        """These make the next hop's span a child of this one."""
        headers: dict[str, str] = {}
        propagate.inject(headers, trace.set_span_in_context(self._span))
        return headers

    def mark(self, event: str) -> None:
        self._span.add_event(event)

    def end(self, name: str, attributes: Mapping[str, str | float | None], failed: bool) -> None:
        self._span.update_name(name)
        self._span.set_attributes({key: value for key, value in attributes.items() if value not in (None, "")})
        if failed:
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end()


class Tracer:
    """Its provider is its own: the global one belongs to a program that embeds the server."""

    def __init__(self, service: str, transport: str) -> None:
        resource = Resource.create({SERVICE_NAME: service}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(transport)))
        self._tracer = self._provider.get_tracer("tokenport")

    def begin(self, name: str, headers: Mapping[str, str]) -> Span:
        """Continues the caller's trace, if its headers name one."""
        parent = propagate.extract(headers, Context())
        return Span(self._tracer.start_span(name, parent, trace.SpanKind.SERVER))

    def close(self) -> None:
        """Blocks while the last spans are sent, but not through all the retries that a collector which is down gets."""
        flush = threading.Thread(target=self._provider.shutdown, daemon=True)
        flush.start()
        flush.join(_FLUSH_SECONDS)


def _exporter(transport: str) -> SpanExporter:
    if transport == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as OverHttp

        return OverHttp()
    if transport == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as OverGrpc

        return OverGrpc()
    if transport == "console":
        return ConsoleSpanExporter(formatter=lambda span: span.to_json(indent=None) + "\n")
    raise ValueError(f"{transport!r} is not supported. Use the console exporter, or otlp by http/protobuf or grpc.")
