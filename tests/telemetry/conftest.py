import os
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from types import SimpleNamespace

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.gateway.scripted import Http
from tests.processes import Command
from tests.replicas.synthetic import write_checkpoint
from tests.telemetry.reading import KEY


@pytest.fixture(scope="package")
def collector():
    """An OTLP collector on the loopback. `spans` gets a pair of a service's name and a span for each."""
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            export = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
            for source in export.resource_spans:
                (name,) = (each.value.string_value for each in source.resource.attributes if each.key == "service.name")
                spans.extend((name, span) for scope in source.scope_spans for span in scope.spans)
            self.send_response_only(200)
            self.end_headers()

    with ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_address[1]}", spans=spans)
        server.shutdown()


@pytest.fixture(scope="package")
def watched(tmp_path_factory, collector):
    """A real `tokenport serve` over a stand-in for the model, with JSON logs and traces."""
    folder = write_checkpoint(tmp_path_factory.mktemp("watched"))
    env = os.environ | {
        "PYTHONPATH": str(Path(__file__).parents[1] / "replicas" / "stand_in"),
        "STAND_IN_FAULT": str(folder / "fault"),
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
        "OTEL_BSP_SCHEDULE_DELAY": "50",
        "NO_PROXY": "127.0.0.1",
    }
    ports = ("--port=0", "--grpc-port=0", "--metrics-port=0")
    with Command("serve", folder, "--name=m", "--log-format=json", f"--api-key={KEY}", *ports, env=env) as command:
        yield SimpleNamespace(
            command=command,
            api=Http(command.expect(r"OpenAI API +(\S+)/v1")[1]),
            grpc_address=command.expect(r"gRPC +([\d.:]+)")[1],
            metrics_port=Http(command.expect(r"Metrics on (\S+)/metrics")[1]),
            fault=folder / "fault",
        )
