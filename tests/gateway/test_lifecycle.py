import socket
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest
from click.testing import CliRunner

from tests.gateway.scripted import Http, running_backend, running_gateway
from tests.waiting import wait_until
from tokenport_cli.gateway import gateway


def wait_for_health(api, status):
    wait_until(lambda: api.get("/health").status == status)


def test_the_command_waits_for_a_backend_and_ends_with_its_stdin():
    with running_backend() as gone:
        address = gone.address
    command = [sys.executable, "-m", "tokenport_cli", "gateway", "--backend", address, "--port=0", "--exit-with-stdin"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        api = Http(process.stdout.readline().removeprefix("Gateway listening on ").strip())
        for reply in (api.get("/health"), api.get("/v1/models"), api.chat(stream=True)):
            assert (reply.refusal, reply.headers["retry-after"]) == ((503, "unavailable", None), "1")
            assert reply.headers["connection"] == "close"
        with running_backend(address):
            wait_for_health(api, 200)
            assert api.chat().status == 200
        wait_for_health(api, 503)
        process.stdin.close()
        assert process.wait(10) == 0


@pytest.mark.skipif(sys.platform == "win32", reason="has no such limit")
def test_the_command_holds_more_connections_than_its_shell_allowed():
    limited = ["sh", "-c", 'ulimit -Sn 64 && exec "$@"', "sh", sys.executable, "-m", "tokenport_cli", "gateway"]
    with running_backend() as backend, ExitStack() as stack:
        command = [*limited, "--backend", backend.address, "--port=0", "--exit-with-stdin"]
        process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        api = Http(process.stdout.readline().decode().removeprefix("Gateway listening on ").strip())
        connections = [stack.enter_context(closing(api.open("GET", "/live"))) for _ in range(100)]
        assert {connection.getresponse().status for connection in connections} == {200}


def test_calls_spread_over_the_backends_that_are_ready():
    with running_backend() as a, running_backend() as b, running_backend() as loading:
        loading.set_ready(False)
        with running_gateway(a.address, loading.address, b.address) as api:
            assert {api.chat(messages=f"Hi {turn}").status for turn in range(30)} == {200}
            assert [bool(backend.requests) for backend in (a, b, loading)] == [True, True, False]
            a.set_ready(False)
            b.set_ready(False)
            wait_for_health(api, 503)
            assert api.get("/live").status == 200
            loading.set_ready(True)
            wait_for_health(api, 200)


def test_a_taken_port_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = CliRunner().invoke(gateway, ["--port", str(port)])
    assert result.exit_code == 1
    (line,) = result.output.splitlines()
    assert f"Cannot listen on 127.0.0.1:{port}" in line


@pytest.mark.parametrize("address", ["localhost", "http://localhost:50051", "localhost:99999"])
def test_a_backend_must_be_a_host_and_a_port(address):
    result = CliRunner().invoke(gateway, ["--backend", address])
    assert (result.exit_code, "is not HOST:PORT" in result.output) == (2, True)
