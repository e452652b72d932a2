"""The gRPC server: its port, health and reflection."""

import logging

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tokenport.v1 import inference_pb2, inference_pb2_grpc
from tokenport_server.errors import StartupError
from tokenport_server.rpc.catalog import Catalog
from tokenport_server.rpc.service import InferenceService
from tokenport_server.text.model import ServedModel

log = logging.getLogger(__name__)

_SERVICE = inference_pb2.DESCRIPTOR.services_by_name["InferenceService"].full_name
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # or a second server shares the port without a word
    ("grpc.max_receive_message_length", 64 * 2**20),
)
_GRACE_SECONDS = 1


class RpcServer:
    """Answers from `start` on, with UNAVAILABLE until it is offered its model."""

    def __init__(self, model_name: str) -> None:
        self._catalog = Catalog(model_name)
        self._health = health.aio.HealthServicer()
        self._server = grpc.aio.server(options=_OPTIONS)
        inference_pb2_grpc.add_InferenceServiceServicer_to_server(InferenceService(self._catalog), self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection([_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server)

    async def start(self, address: str) -> int:
        """Listen on HOST:PORT, and return the port, which the system picks if it is 0."""
        try:
            port = self._server.add_insecure_port(address)
        except RuntimeError as error:
            raise StartupError(f"Cannot listen for gRPC on {address}. Choose another address.") from error
        await self._set_health(serving=False)
        await self._server.start()
        return port

    async def offer(self, model: ServedModel) -> None:
        self._catalog.offer(model)
        await self._set_health(serving=True)

    async def watch(self, model: ServedModel) -> None:
        """Return once the model's engine is lost and callers are told so."""
        await model.backend.lost()
        log.error("The engine of %s has stopped. Restart the server.", model.name)
        await self.withdraw("The model's engine has stopped.")

    async def withdraw(self, why: str) -> None:
        self._catalog.withdraw(why)
        await self._set_health(serving=False)

    async def stop(self) -> None:
        await self._server.stop(_GRACE_SECONDS)

    async def _set_health(self, serving: bool) -> None:
        status = health_pb2.HealthCheckResponse.SERVING if serving else health_pb2.HealthCheckResponse.NOT_SERVING
        for service in ("", _SERVICE):
            await self._health.set(service, status)
