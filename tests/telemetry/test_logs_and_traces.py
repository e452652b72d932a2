import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from tests.gateway.scripted import HELLO, Backend, running_backend, running_gateway
from tests.telemetry.reading import KEY, Scraped, complete, post
from tests.waiting import wait_until
from tokenport._pool import PoolOptions
from tokenport.v1 import inference_pb2 as pb
from tokenport_gateway.core import watch

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


def lines(watched, **fields):
    """Every line of every process must be an object."""
    found = map(json.loads, watched.command.output.splitlines())
    return [line for line in found if fields.items() <= line.items()]


def both_tiers(watched, reply):
    request_id = reply.headers["x-request-id"]
    wait_until(lambda: len(lines(watched, request_id=request_id)) == 2)
    return sorted(lines(watched, request_id=request_id), key=lambda line: line["logger"])


def run(code, **env):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True, check=True)


@pytest.mark.parametrize(("path", "call"), [("/v1/completions", "GenerateStream"), ("/tokenize", "Tokenize")])
def test_each_tier_logs_one_line_under_the_id_that_the_caller_gets(watched, path, call):
    gateway, server = both_tiers(watched, post(watched.api, path, prompt="confidential", max_tokens=2))
    assert (gateway["route"], gateway["status"], server["call"], server["status"]) == (path, 200, call, "OK")
    assert "confidential" not in watched.command.output
    assert KEY not in watched.command.output


def test_a_callers_text_cannot_forge_a_line(watched):
    name = 'x"}\n{"level": "forged"} %s \x1b[2J'
    gateway, server = both_tiers(watched, post(watched.api, prompt="a", model=name))
    assert (gateway["error"], server["status"], server["model"]) == ("model_not_found", "MODEL_NOT_FOUND", name)
    assert not lines(watched, level="forged")


def test_a_callers_trace_goes_on_through_both_tiers(watched, collector):
    def spans():
        return {service: span for service, span in collector.spans if span.trace_id.hex() == TRACE}

    reply = complete(watched.api, 2, stream=True, headers={"traceparent": f"00-{TRACE}-{PARENT}-01"})
    wait_until(lambda: len(spans()) == 2)
    outer, inner = spans()["tokenport-gateway"], spans()["tokenport-model-server"]
    assert (outer.name, inner.name) == ("POST /v1/completions", "tokenport.v1.InferenceService/GenerateStream")
    assert (outer.parent_span_id.hex(), inner.parent_span_id) == (PARENT, outer.span_id)
    attributes = {each.key: each.value for each in inner.attributes}
    assert attributes["gen_ai.usage.output_tokens"].int_value == 2
    assert attributes["tokenport.request_id"].string_value == reply.headers["x-request-id"]
    assert [line["trace_id"] for line in both_tiers(watched, reply)] == [TRACE, TRACE]


def test_a_malformed_traceparent_starts_a_new_trace(watched):
    reply = complete(watched.api, 1, headers={"traceparent": "00-é", "tracestate": "é=é"})
    gateway, server = both_tiers(watched, reply)
    assert (reply.status, gateway["trace_id"]) == (200, server["trace_id"])


def test_the_engines_own_failures_are_json_too(watched, collector):
    watched.fault.write_text("break")
    complete(watched.api, 1)
    wait_until(lambda: any("illegal memory" in line.get("exception", "") for line in lines(watched, level="error")))
    wait_until(lambda: any(span.status.code == span.status.STATUS_CODE_ERROR for _, span in collector.spans))
    wait_until(lambda: complete(watched.api, 1).status == 200)


def test_a_library_with_its_own_handler_writes_json_and_only_once():
    code = """
import logging, warnings, tokenport_telemetry.logs as logs
logs.set_up_logs("json")
logging.getLogger("library").addHandler(logging.StreamHandler())
logging.getLogger("library.part").warning("one")
warnings.warn("two")
"""
    assert [json.loads(line)["logger"] for line in run(code).stderr.splitlines()] == ["library.part", "py.warnings"]


@pytest.mark.parametrize(
    ("env", "before", "warning"),
    [
        ({}, "", ""),
        ({"OTEL_TRACES_EXPORTER": "console", "OTEL_SDK_DISABLED": "true"}, "", ""),
        ({"OTEL_TRACES_EXPORTER": "console"}, "sys.modules['opentelemetry'] = None", "tokenport[tracing]"),
        ({"OTEL_TRACES_EXPORTER": "pigeon"}, "", "'pigeon' is not supported"),
    ],
)
def test_tracing_is_off_unless_it_is_asked_for_and_possible(env, before, warning):
    code = f"import sys; from tokenport_telemetry.tracing import start_tracing\n{before}\n"
    result = run(code + "print(start_tracing('x'), 'opentelemetry' in sys.modules)", **env)
    assert result.stdout.split() == ["None", str(bool(warning))]
    assert warning in result.stderr if warning else not result.stderr


def half_an_answer(_, request, context):
    resumed = request.HasField("resume")
    yield pb.GenerateStreamResponse(accepted={"fingerprint": "same"})
    yield pb.GenerateStreamResponse(delta=HELLO[resumed])
    if resumed:
        yield pb.GenerateStreamResponse(usage={"completion_tokens": 2})


def test_a_resume_is_in_the_span_that_goes_to_a_grpc_collector(monkeypatch):
    spans = []

    class Collector(otlp_grpc.TraceServiceServicer):
        def Export(self, request, context):
            spans.extend(request.resource_spans[0].scope_spans[0].spans)
            return ExportTraceServiceResponse()

    collector = grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(Collector(), collector)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{collector.add_insecure_port('127.0.0.1:0')}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    collector.start()
    monkeypatch.setattr(Backend, "GenerateStream", half_an_answer)
    with running_backend() as backend, running_gateway(backend.address, options=watch.watched(PoolOptions())) as api:
        assert api.chat().json["choices"][0]["message"]["content"] == "Hello"
        assert Scraped(api)("gateway_resumes_total") == 1
    collector.stop(None).wait()
    assert [[event.name for event in span.events] for span in spans] == [["resumed"]]
