"""The gRPC server: its port, health and reflection."""

import asyncio

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tokenport.v1 import inference_pb2, inference_pb2_grpc
from tokenport_server.errors import StartupError
from tokenport_server.rpc.catalog import Catalog
from tokenport_server.rpc.request_log import RequestLog
from tokenport_server.rpc.service import InferenceService

_SERVICE = inference_pb2.DESCRIPTOR.services_by_name["InferenceService"].full_name
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # or a second server shares the port without a word
    ("grpc.max_receive_message_length", 64 * 2**20),
)
_GRACE_SECONDS = 1


class RpcServer:
    """Answers from `start` on. Its health is the catalog's."""

    def __init__(self, catalog: Catalog, admin_key: str | None = None, request_log: RequestLog | None = None) -> None:
        self._catalog = catalog
        self._health = health.aio.HealthServicer()
        self._server = grpc.aio.server(options=_OPTIONS)
        service = InferenceService(catalog, admin_key, request_log)
        inference_pb2_grpc.add_InferenceServiceServicer_to_server(service, self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection([_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server)

    async def start(self, address: str) -> int:
        """Listen on HOST:PORT, and return the port, which the system picks if it is 0."""
        try:
            port = self._server.add_insecure_port(address)
        except RuntimeError as error:
            raise StartupError(f"Cannot listen for gRPC on {address}. Choose another address.") from error
        await self._report_health()
        await self._server.start()
        self._reporter = asyncio.create_task(self._follow_health())
        return port

    async def stop(self) -> None:
        await self._server.stop(_GRACE_SECONDS)
        self._reporter.cancel()

    async def _follow_health(self) -> None:
        while await self._catalog.serving_changed.wait():
            self._catalog.serving_changed.clear()
            await self._report_health()

    async def _report_health(self) -> None:
        statuses = health_pb2.HealthCheckResponse
        for service in ("", _SERVICE):
            await self._health.set(service, statuses.SERVING if self._catalog.serving else statuses.NOT_SERVING)
