"""A gateway over two addresses, at which model servers come and go. All are real processes."""

import re
import socket
from contextlib import ExitStack, suppress

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.gateway.scripted import Http
from tests.processes import Command
from tests.replicas.batch import BODIES, Batch
from tests.waiting import wait_until


def is_serving(address, service=""):
    with grpc.insecure_channel(address) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service), timeout=10)
    return reply.status == health_pb2.HealthCheckResponse.SERVING


def start_gateway(stack, addresses, *flags):
    command = stack.enter_context(Command("gateway", "--backend", ",".join(addresses), "--port", 0, *flags))
    return command, Http(command.expect(r"listening on (\S+)")[1])


class Cluster(ExitStack):
    """One replica at a time is ready, so that a fault hits every request of a batch."""

    def __init__(self, *server_arguments, tokens, env=None):
        super().__init__()
        self._arguments, self._tokens, self._env = server_arguments, tokens, env
        with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
            self.addresses = [f"127.0.0.1:{each.getsockname()[1]}" for each in (one, other)]

    def start(self):
        self.start_next_replica()
        self.gateway, self.api = start_gateway(self, self.addresses)
        self.replica.expect("gRPC")
        wait_until(lambda: self.api.get("/health").status == 200)
        self.undisturbed = Batch(self.api, self.addresses, self._tokens).answers()

    def start_next_replica(self):
        self.addresses.reverse()
        port = self.addresses[0].rpartition(":")[2]
        self.replica = self.enter_context(Command("model-server", *self._arguments, "--port", port, env=self._env))

    def engine(self):
        (engine,) = (child for child in self.replica.children() if "backends.child" in child.cmdline()[-1])
        return engine

    def resumes(self):
        return float(re.search(r"^tokenport_gateway_resumes_total (\S+)", self.api.get("/metrics").text, re.M)[1])

    def survives(self, fault, replace=False):
        """Every request of a batch must be resumed, and end as it would have."""
        before, victim, batch = self.resumes(), self.replica, Batch(self.api, self.addresses, self._tokens)
        family = [psutil.Process(victim.process.pid), *victim.children()]
        batch.wait_until_under_way()
        fault()
        if replace:
            self.start_next_replica()
        try:
            for key, answer in batch.answers().items():
                assert answer == self.undisturbed[key], f"{key} gave\n{answer}\ninstead of\n{self.undisturbed[key]}"
        finally:
            for process in family if replace else ():
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        resumed = self.resumes() - before
        assert resumed == len(BODIES), f"{resumed} of {len(BODIES)} were resumed"
