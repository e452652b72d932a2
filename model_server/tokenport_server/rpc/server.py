"""The gRPC server: its ports, health and reflection."""

import asyncio
from collections.abc import Sequence
from functools import partial

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tokenport._access.key_file import KeyFile
from tokenport._access.limiter import Limiter
from tokenport._keys import Keys
from tokenport.v1 import inference_pb2, inference_pb2_grpc
from tokenport_server.catalog.catalog import Catalog
from tokenport_server.errors import Reason, StartupError
from tokenport_server.limits import RequestLimits
from tokenport_server.rpc.access import Callers, KeyCheck
from tokenport_server.rpc.admission import Admission
from tokenport_server.rpc.intake import Intake
from tokenport_server.rpc.metrics import processes
from tokenport_server.rpc.request_log import RequestLog
from tokenport_server.rpc.service import InferenceService
from tokenport_server.rpc.watch import Watch
from tokenport_telemetry.metrics import render

_SERVICE = inference_pb2.DESCRIPTOR.services_by_name["InferenceService"].full_name
_OWN_PORT = ("grpc.so_reuseport", 0)  # or a second server shares the port without a word
# Callers find a frozen server by pinging it. By default gRPC hangs up on one that pings through a long quiet call.
_ANY_PINGS = (("grpc.keepalive_permit_without_calls", 1), ("grpc.http2.max_ping_strikes", 0))
# gRPC drops the calls of a burst past 1,000 that have not reached their handler. Our own queue refuses with a reason.
_ANY_BURST = (("grpc.server.max_pending_requests", 2**16), ("grpc.server.max_pending_requests_hard_limit", 2**16))
# On a fast link gRPC would widen its windows until it buffers whole messages that `Intake` has not asked for.
_SMALL_WINDOWS = (("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 2**20))
_LIVENESS = "liveness"  # a health service that is SERVING for as long as the event loop answers
_GRACE_SECONDS = 1


class RpcServer:
    """Answers from `start` on, on one port or several. Its health is the catalog's."""

    def __init__(
        self,
        catalog: Catalog,
        admin_key: str | None = None,
        request_log: RequestLog | None = None,
        limits: RequestLimits | None = None,
        limiter: Limiter | None = None,
    ) -> None:
        self._catalog = catalog
        self._admin_key = admin_key
        self._limiter = limiter or Limiter()
        self._limits = limits = limits or RequestLimits()
        self._watch, self._admission = Watch(request_log), Admission(limits.max_queue)
        self._service = partial(InferenceService, catalog, admin_key, self._watch, limits, self._admission)
        self._intake = Intake(limits.max_total_rpc_size, partial(self._watch.count_refusal, Reason.OVERLOADED))
        self._health = health.aio.HealthServicer()
        self._servers: list[grpc.aio.Server] = []  # one for each port, since keys are checked for a whole server

    async def start(
        self,
        address: str,
        api_keys: Sequence[str] = (),
        tls: grpc.ServerCredentials | None = None,
        *,
        key_file: KeyFile | None = None,
        behind_gateways: bool = True,
        for_gateway: bool = False,
    ) -> int:
        """Listen on HOST:PORT, and return the port, which the system picks if it is 0.

        The key of a port `for_gateway` lasts one run. It is no part of a tenant, whose cached prefixes may last longer.
        """
        keys = Keys(api_keys, key_file, self._admin_key)
        largest = ("grpc.max_receive_message_length", min(self._limits.max_rpc_size, 2**31 - 1))
        options = (_OWN_PORT, largest, *_ANY_PINGS, *_ANY_BURST, *_SMALL_WINDOWS)
        checks = [KeyCheck(keys, partial(self._watch.count_refusal, Reason.INVALID_KEY))] if keys else []
        server = grpc.aio.server(options=options, interceptors=[*checks, self._intake])
        callers = Callers(Keys(()) if for_gateway else keys, self._limiter, behind_gateways)
        inference_pb2_grpc.add_InferenceServiceServicer_to_server(self._service(callers), server)
        reflection.enable_server_reflection([_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
        return await self._listen(server, address, tls)

    async def start_health(self, address: str) -> int:
        """Serve nothing but health, without TLS, for probes that cannot use it."""
        return await self._listen(grpc.aio.server(options=(_OWN_PORT,)), address, None)

    async def scrape(self) -> bytes:
        """Every metric, in Prometheus's text format."""
        footprint = await asyncio.to_thread(processes)
        return render([*self._watch.metrics.families(self._catalog.listings(), self._admission.waiting), *footprint])

    async def stop(self) -> None:
        await asyncio.gather(*(server.stop(_GRACE_SECONDS) for server in self._servers))
        self._reporter.cancel()
        self._limiting.cancel()
        await asyncio.wait([self._limiting])
        await self._watch.close()

    async def _listen(self, server: grpc.aio.Server, address: str, tls: grpc.ServerCredentials | None) -> int:
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        try:
            port = server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
        except RuntimeError as error:
            raise StartupError(f"Cannot listen for gRPC on {address}. Choose another address.") from error
        if not self._servers:
            await self._health.set(_LIVENESS, health_pb2.HealthCheckResponse.SERVING)
            await self._report_health()
            self._reporter = asyncio.create_task(self._follow_health())
            self._limiting = asyncio.create_task(self._limiter.run())
        self._servers.append(server)
        await server.start()
        return port

    async def _follow_health(self) -> None:
        while await self._catalog.serving_changed.wait():
            self._catalog.serving_changed.clear()
            await self._report_health()

    async def _report_health(self) -> None:
        statuses = health_pb2.HealthCheckResponse
        for service in ("", _SERVICE):
            await self._health.set(service, statuses.SERVING if self._catalog.serving else statuses.NOT_SERVING)
