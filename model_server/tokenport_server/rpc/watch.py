"""Each call's metrics, span and line in the request log."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

import grpc
from google.protobuf.message import Message

from tokenport.v1 import inference_pb2 as pb
from tokenport_server.errors import Reason, RequestError
from tokenport_server.rpc.metrics import Metrics
from tokenport_server.rpc.request_log import Record, RequestLog
from tokenport_server.rpc.status import Context
from tokenport_server.text.answer import AnswerEvent, Delta, Usage
from tokenport_telemetry.metrics import Pace
from tokenport_telemetry.tracing import start_tracing

_SERVICE = pb.DESCRIPTOR.services_by_name["InferenceService"].full_name
_OUR_FAULTS = (Reason.INTERNAL, Reason.UNAVAILABLE, Reason.MODEL_LOAD_FAILED)
_LONGEST_ID = 256


class Call:
    """One call. The service sets `model` once the catalog has found it, so it is never a caller's own text."""

    def __init__(self, metrics: Metrics, request_id: str, record: Record | None) -> None:
        self._metrics = metrics
        self._pace: Pace | None = None
        self.start = perf_counter()
        self.request_id = request_id
        self.record = record
        self.model = ""
        self.key_name = ""  # of a key that this server has checked
        self.logged_name = ""  # that, or the one that a gateway has checked and counts
        self.usage = Usage(0)
        self.prompt_tokens = self._made_tokens = 0  # for a call that ends before its usage

    @property
    def tokens(self) -> tuple[int, int]:
        """Of the prompt, and of the answer so far."""
        return self.usage.prompt_tokens or self.prompt_tokens, self.usage.completion_tokens or self._made_tokens

    def note(self, events: list[AnswerEvent]) -> None:
        metrics, model = self._metrics, (self.model,)
        if self._pace is None:
            self._pace = Pace(self.start, metrics.first_tokens[model], metrics.gaps[model])
        for event in events:
            if isinstance(event, Delta):
                if event.token_ids:
                    self._pace.tick(event.index)
                    metrics.generated_tokens[model] += len(event.token_ids)
                    self._made_tokens += len(event.token_ids)
            elif isinstance(event, Usage):
                self.usage = event

    @property
    def first_token_seconds(self) -> float | None:
        return self._pace.first_seconds if self._pace else None


class Watch:
    def __init__(self, request_log: RequestLog | None) -> None:
        self._request_log = request_log
        self._tracer = start_tracing("tokenport-model-server")
        self.metrics = Metrics()

    @contextmanager
    def call(self, name: str, request: Message, context: Context) -> Iterator[Call]:
        """A gateway sends its request's id as metadata, for the calls that have no field for one."""
        metadata = dict(context.invocation_metadata() or ())
        request_id = (getattr(request, "request_id", "") or metadata.get("x-request-id", ""))[:_LONGEST_ID]
        span = self._tracer.begin(name, metadata) if self._tracer else None
        trace_id = span.trace_id if span else None
        record = self._request_log.record(name, request, request_id, trace_id) if self._request_log else None
        call, status = Call(self.metrics, request_id, record), "OK"
        try:
            yield call
        except BaseException as error:
            left = isinstance(error, asyncio.CancelledError | grpc.aio.BaseError)
            status = error.reason if isinstance(error, RequestError) else "CANCELLED" if left else "INTERNAL"
            raise
        finally:
            self._count(name, call, status)
            if span:
                span.end(f"{_SERVICE}/{name}", _attributes(call, status), failed=status in _OUR_FAULTS)
            if self._request_log and record:
                record.key_name, record.tokens = call.logged_name, call.tokens
                self._request_log.finish(record, status)

    def count_refusal(self, reason: Reason) -> None:
        """Of a call whose request was never read."""
        self.metrics.requests["", "", reason] += 1

    async def close(self) -> None:
        if self._tracer:
            await asyncio.to_thread(self._tracer.close)

    def _count(self, name: str, call: Call, status: str) -> None:
        metrics = self.metrics
        metrics.requests[call.model, name, status] += 1
        metrics.keys.count(call.key_name, status, *call.tokens)
        metrics.durations[call.model, name].add(perf_counter() - call.start)
        if call.usage.prompt_tokens:
            metrics.prompt_tokens[call.model,] += call.usage.prompt_tokens
            metrics.cached_tokens[call.model,] += call.usage.cached_tokens


def _attributes(call: Call, status: str) -> dict[str, str | float | None]:
    return {
        "rpc.system": "grpc",
        "error.type": None if status == "OK" else str(status),
        "gen_ai.response.model": call.model,
        "gen_ai.usage.input_tokens": call.usage.prompt_tokens or None,
        "gen_ai.usage.output_tokens": call.usage.completion_tokens or None,
        "tokenport.cached_tokens": call.usage.cached_tokens or None,
        "tokenport.first_token_seconds": call.first_token_seconds,
        "tokenport.request_id": call.request_id,
    }
