"""The model servers that a caller can use, and which of them are ready."""

import asyncio
import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tokenport._errors import UnavailableError
from tokenport.v1.inference_pb2_grpc import InferenceServiceStub

CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),  # a long prompt's logprobs pass the default of 4 MiB
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.enable_http_proxy", 0),  # a machine's web proxy cannot reach its local servers
)
_RETRY_SECONDS = 0.1
_FIRST_CHECK_SECONDS = 1.0


class _Replica:
    def __init__(self, address: str) -> None:
        self.channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
        self.stub = InferenceServiceStub(self.channel)
        self.ready = False
        self.checked = asyncio.Event()

    async def watch(self) -> None:
        health = health_pb2_grpc.HealthStub(self.channel)
        while True:
            call = health.Watch(health_pb2.HealthCheckRequest())
            with suppress(grpc.RpcError):
                async for update in call:
                    if update.status != health_pb2.HealthCheckResponse.SERVING:
                        break
                    self.ready = True
                    self.checked.set()
            call.cancel()  # an open watch would hold up a server that drains
            self.ready = False
            self.checked.set()
            await asyncio.sleep(_RETRY_SECONDS)


class Pool:
    """One channel for each address, open inside `async with`. The servers may start later."""

    def __init__(self, addresses: Sequence[str]) -> None:
        self._addresses = addresses
        self._turns = itertools.count()

    async def __aenter__(self) -> Self:
        self._replicas = [_Replica(address) for address in self._addresses]
        self._watches = [asyncio.create_task(replica.watch()) for replica in self._replicas]
        with suppress(TimeoutError):  # so that a server that is already up gets the very first call
            async with asyncio.timeout(_FIRST_CHECK_SECONDS):
                for replica in self._replicas:
                    await replica.checked.wait()
        return self

    async def __aexit__(self, *_: object) -> None:
        for watch in self._watches:
            watch.cancel()
        await asyncio.wait(self._watches)
        for replica in self._replicas:
            await replica.channel.close()

    def pick(self) -> InferenceServiceStub:
        """Return the ready servers in turn."""
        ready = [replica for replica in self._replicas if replica.ready]
        if not ready:
            raise UnavailableError("No model server is ready.", reason="UNAVAILABLE")
        return ready[next(self._turns) % len(ready)].stub
