"""What a scenario's `server` can name. All are the real commands; all but `smollm` have a stand-in for the model."""

import json
import os
import re
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.request import urlopen

import grpc
import psutil
import pytest
from aiohttp.test_utils import unused_port
from dnslib.server import DNSLogger, DNSServer
from dnslib.zoneresolver import ZoneResolver

from tests.guard.stack import Certificates
from tests.processes import Command
from tests.programs import find_program
from tests.replicas.synthetic import write_checkpoint
from tests.waiting import wait_until
from tokenport import Tls
from tokenport.v1 import inference_pb2 as pb
from tokenport.v1.inference_pb2_grpc import InferenceServiceStub

NAME, HOSTS = "replicas.test", ("127.0.0.1", "127.0.0.2")
_KEY = "right-key"
_STAND_IN = Path(__file__).parents[1] / "replicas" / "stand_in"
_MODELS = """
default = "m"
models.m.model = "m"
models.short = { model = "m", context_length = 16 }
models.embedder.model = "embedder"
models.reranker.model = "reranker"
"""
_HAPROXY = """
defaults
    mode http
    retries 3
    option redispatch 1
    timeout connect 5s
    timeout client 1m
    timeout server 1m
listen replicas
    bind 127.0.0.1:{port} proto h2
    balance roundrobin
    server one {0.address} proto h2
    server other {1.address} proto h2
"""


class Replica:
    """One `tokenport model-server`, which can be killed and started again at the same address."""

    def __init__(self, stack, fault, *arguments, host="127.0.0.1", port=0):
        self._stack, self._fault, self._later = stack, fault, Path(f"{fault}.later")
        self._arguments = (*arguments, "--host", host, "--port", port, "--metrics-port", 0)
        self._command = None

    def start(self):
        if self._command is None:
            env = os.environ | {"PYTHONPATH": str(_STAND_IN), "STAND_IN_FAULT": str(self._fault)}
            self._command = self._stack.enter_context(Command("model-server", *self._arguments, env=env))
        return self

    @property
    def address(self):
        """Waits until it is ready."""
        return self._command.expect(r"gRPC +(\S+:\d+)\n")[1]

    @property
    def is_up(self):
        return self._command is not None

    def count(self, series):
        """The sum of the metrics that match a pattern."""
        with urlopen(self._command.expect(r"Metrics on (\S+)\n")[1]) as reply:
            return sum(map(float, re.findall(rf"^tokenport_{series}.* (\S+)$", reply.read().decode(), re.M)))

    def hang_in_mid_answer(self):
        self._later.write_text("hang")

    def hangs(self):
        """Whether it has obeyed `hang_in_mid_answer`."""
        return not (self._later.exists() or self._fault.exists())

    def spare(self):
        self._later.unlink(missing_ok=True)

    def freeze(self):
        psutil.Process(self._command.process.pid).suspend()

    def kill(self):
        for process in (psutil.Process(self._command.process.pid), *self._command.children()):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._command.process.wait()
        self._command = None


@dataclass
class Target:
    address: str  # for the client under test
    replicas: list[Replica] = field(default_factory=list)
    direct: str = ""  # for the bare stubs, if it differs
    tls: Tls | None = None

    @contextmanager
    def stub(self):
        address = self.direct or self.address
        channel = grpc.secure_channel(address, self.tls.credentials()) if self.tls else grpc.insecure_channel(address)
        with channel:
            yield InferenceServiceStub(channel)

    def ask(self, method, request):
        with self.stub() as stub:
            return getattr(stub, method)(request, metadata=[("authorization", f"Bearer {_KEY}")], timeout=60)


class Servers(ExitStack):
    """Each starts on its first use, and serves every language."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self._replicas = folder, {}
        for name, architecture in (("m", ""), ("embedder", "BertModel"), ("reranker", "BertForSequenceClassification")):
            (folder / name).mkdir()
            write_checkpoint(folder / name)
            if architecture:
                (folder / name / "config.json").write_text(json.dumps({"architectures": [architecture]}))
        (folder / "models.toml").write_text(_MODELS)
        (folder / "other").mkdir()
        self._pem = Certificates.make(folder)
        self.files = {**vars(self._pem), "other-ca": Certificates.make(folder / "other").ca}
        self._shared_port = unused_port()

    def names(self):
        """Serve `NAME` by DNS, and return the variables that tell a driver so."""
        zone = ZoneResolver("\n".join(f"{NAME}. 1 IN A {host}" for host in HOSTS))
        server = DNSServer(zone, "127.0.0.1", 0, logger=DNSLogger(logf=lambda _: None))
        server.start_thread()
        self.callback(server.server.server_close)
        self.callback(server.stop)
        return {"SCENARIO_DNS": f"127.0.0.1:{server.server.server_address[1]}", "SCENARIO_ADDRESSES": ",".join(HOSTS)}

    @contextmanager
    def plain(self):
        replica = self._replica("plain", "--config", self.folder / "models.toml")
        yield Target(replica.address, [replica])

    @contextmanager
    def guarded(self):
        pem = self._pem
        flags = ("--api-key", _KEY, "--tls-cert", pem.cert, "--tls-key", pem.key, "--tls-client-ca", pem.ca)
        yield Target(self._replica("guarded", self.folder / "m", *flags).address, tls=Tls(pem.ca, pem.cert, pem.key))

    @contextmanager
    def full(self):
        """One call has the only place in the batch, and another the only one in the queue."""
        replica = self._replica("full", self.folder / "m", "--max-sequences", 1, "--max-queue", 1)
        target, endless = Target(replica.address), pb.GenerateRequest(prompt="a", min_tokens=4000, max_tokens=4000)
        wait_until(lambda: not replica.count("waiting_requests"))
        with target.stub() as stub:
            running = stub.GenerateStream(endless)
            assert any(event.HasField("delta") for event in running)
            waiting = stub.GenerateStream(endless)
            next(waiting)
            yield target

    @contextmanager
    def absent(self):
        yield Target(f"127.0.0.1:{unused_port()}")

    @contextmanager
    def name(self):
        """Two replicas at one port of two addresses, as behind a headless service."""
        try:
            socket.create_server((HOSTS[1], 0)).close()
        except OSError:
            pytest.skip(f"This machine has no loopback address {HOSTS[1]}.")
        pair = [self._replica(host, self.folder / "m", host=host, port=self._shared_port) for host in HOSTS]
        direct, _ = (replica.address for replica in pair)
        yield Target(f"{NAME}:{self._shared_port}", pair, direct)

    @contextmanager
    def proxy(self):
        """The same two behind HAProxy, which picks one for each call."""
        program = find_program("haproxy")
        with self.name() as behind:
            config, port = self.folder / "haproxy.cfg", unused_port()
            config.write_text(_HAPROXY.format(*behind.replicas, port=port))
            with subprocess.Popen([program, "-f", config]) as proxy:
                try:
                    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.initial_reconnect_backoff_ms", 100)]) as to:
                        grpc.channel_ready_future(to).result(60)
                    yield Target(f"127.0.0.1:{port}", behind.replicas, behind.direct)
                finally:
                    proxy.kill()

    def _replica(self, name, *arguments, **place):
        replica = Replica(self, self.folder / f"{name}.fault", *arguments, **place)
        return self._replicas.setdefault(name, replica).start()
