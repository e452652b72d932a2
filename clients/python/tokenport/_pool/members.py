"""The replicas behind some addresses, kept current: who is there, who is ready, and what each serves."""

import ipaddress
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tokenport._errors import TokenportError
from tokenport._pool.feed import Feed
from tokenport._pool.options import PoolOptions
from tokenport._pool.routing import Candidate
from tokenport._pool.waiting import Waiting, typed
from tokenport.v1 import inference_pb2 as pb
from tokenport.v1.inference_pb2_grpc import InferenceServiceStub

CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),  # a long prompt's logprobs pass the default of 4 MiB
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.min_reconnect_backoff_ms", 4000),  # despite its name, how long connecting may take
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.enable_http_proxy", 0),  # a machine's web proxy cannot reach its local servers
    ("grpc.use_local_subchannel_pool", 1),  # a new channel is a new connection
    # A frozen replica keeps its connections open, and only an unanswered ping gives it away.
    ("grpc.keepalive_time_ms", 1000),
    ("grpc.keepalive_timeout_ms", 3000),
    ("grpc.http2.ping_timeout_ms", 3000),
    ("grpc.http2.max_pings_without_data", 0),
)
_FIRST_LOOK_UP_SECONDS = 10.0
_FIRST_CHECK_SECONDS = 1.0
_REWATCH_SECONDS = 0.1
_LOOK_UP_SECONDS = 1.0
_RELIST_SECONDS = 5.0  # LoRAs come and go while a server runs
_LIST_TIMEOUT = 3.0


class Replica(Candidate):
    def __init__(self, address: str, channel: Any) -> None:
        super().__init__(address)
        self.channel = channel
        self.stub = InferenceServiceStub(channel)
        self.feed: Feed | None = None
        self.checked = False  # its health has been heard of, for better or worse
        self.refuses_key = False
        self.closed = False


class Members:
    """Lists are replaced and never changed, so any thread may read them."""

    def __init__(self, names: Sequence[str], options: PoolOptions, waiting: Waiting) -> None:
        self._by_name: dict[str, list[Replica] | None] = dict.fromkeys(names)  # None until it has been looked up
        self._open: set[Replica] = set()  # with those that have left, but still have calls
        self._options, self._credentials = options, options.credentials
        self._waiting = waiting
        self.closed = self.abandoned = False

    @property
    def replicas(self) -> list[Replica]:
        return [replica for replicas in self._by_name.values() for replica in replicas or ()]

    def start(self) -> None:
        for name in self._by_name:
            if self._options.mesh or _is_dns_name(name):
                self._waiting.spawn(self._follow(name))
            else:
                self._by_name[name] = [self._join(name, name)]
        self._waiting.spawn(self._relist())

    async def settle(self) -> None:
        """Wait for the first word of every replica, so that the very first call goes to the right one."""
        for is_known, seconds in (
            (lambda: None not in self._by_name.values(), _FIRST_LOOK_UP_SECONDS),
            (lambda: all(replica.checked for replica in self.replicas), _FIRST_CHECK_SECONDS),
        ):
            until = time.monotonic() + seconds
            while not (is_known() or self.closed) and time.monotonic() < until:
                await self._waiting.sleep(0.002)

    async def close(self) -> None:
        self.closed = True
        await self._waiting.stop()
        for replica in list(self._open):
            await self._hang_up(replica)

    def redial(self, credentials: grpc.ChannelCredentials) -> None:
        self._credentials = credentials
        for name, replicas in self._by_name.items():
            for replica in replicas or ():
                self._waiting.spawn(self._succeed(replica, name))

    async def _succeed(self, old: Replica, name: str) -> None:
        """The old connection serves for as long as only it works: the replica may get its new files later."""
        new, credentials = self._join(old.address, name), self._credentials
        while old.ready and not new.ready and credentials is self._credentials:
            await self._waiting.sleep(_REWATCH_SECONDS)
        leaving, replicas = new, self._by_name[name] or []
        if old in replicas and credentials is self._credentials:
            leaving, self._by_name[name] = old, [new if each is old else each for each in replicas]
        while leaving.calls:
            await self._waiting.sleep(_LOOK_UP_SECONDS)
        await self._hang_up(leaving)

    async def ask_for_models(self, replicas: Sequence[Replica]) -> list[Replica | TokenportError]:
        """Ask all at once. Each comes back with its `models` fresh, or as its error."""
        request, settings = pb.ListModelsRequest(), {"timeout": _LIST_TIMEOUT, "metadata": self._options.metadata()}
        calls = [self._waiting.begin(replica.stub.ListModels, request, **settings) for replica in replicas]
        outcomes: list[Replica | TokenportError] = []
        for replica, call in zip(replicas, calls, strict=True):
            replica.calls.add(call)
            try:
                replica.models = (await self._waiting.result(call)).models
                outcomes.append(replica)
            except (grpc.RpcError, TokenportError) as error:
                outcomes.append(typed(error))
            finally:
                replica.calls.discard(call)
        return outcomes

    async def _follow(self, name: str) -> None:
        """A channel looks its name up only when it has no connection, so it would never find a new replica."""
        leaving: list[Replica] = []
        while not self.closed:
            found = [name] if self._options.mesh else await self._waiting.aside(lambda: self._resolve(name))
            before = self._by_name[name] or []
            if self._options.mesh:  # a proxy of connections holds this one to a replica that may no longer serve
                staying = {each.address: each for each in before if each.ready or not each.checked}
            else:
                staying = {each.address: each for each in before}
            addresses = found or list(staying)
            if self.closed:
                return
            self._by_name[name] = now = [staying.get(address) or self._join(address, name) for address in addresses]
            for replica in leaving:
                if not replica.calls:
                    await self._hang_up(replica)
            leaving = [replica for replica in (*leaving, *before) if replica not in now and not replica.closed]
            await self._waiting.sleep(_LOOK_UP_SECONDS)

    def _resolve(self, name: str) -> list[str]:
        """Empty if the lookup fails: the replicas that are known then stay, and their health decides."""
        host, _, port = name.rpartition(":")
        try:
            found = sorted(set(self._options.resolve(host)))
        except (OSError, UnicodeError):
            return []
        return [f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}" for ip in found]

    def _join(self, address: str, name: str) -> Replica:
        authority = [("grpc.default_authority", name)] if address != name else []  # what its certificate must say
        channel = self._waiting.dial(address, self._credentials, [*CHANNEL_OPTIONS, *authority])
        self._open.add(replica := Replica(address, channel))
        self._waiting.spawn(self._watch(replica))
        return replica

    async def _hang_up(self, replica: Replica) -> None:
        replica.closed, replica.ready = True, False
        self._open.discard(replica)
        await self._waiting.hang_up(replica.channel)

    async def _watch(self, replica: Replica) -> None:
        health = health_pb2_grpc.HealthStub(replica.channel)
        while not replica.closed:
            call = health.Watch(health_pb2.HealthCheckRequest())
            with suppress(grpc.RpcError, TokenportError):
                while update := await self._waiting.read(call):
                    if serves := update.status == health_pb2.HealthCheckResponse.SERVING:
                        await self._try_key(replica)
                    replica.ready, replica.checked = serves and not replica.closed, True
                    if not serves:
                        break
            call.cancel()  # an open watch would hold up a server that stops
            replica.ready, replica.refuses_key, replica.checked = False, False, True
            await self._waiting.sleep(_REWATCH_SECONDS)

    async def _try_key(self, replica: Replica) -> None:
        """Unlike health, listing models needs the key. Either side's key file may change, so no refusal is final."""
        while not replica.closed:
            (outcome,) = await self.ask_for_models([replica])
            replica.refuses_key = isinstance(outcome, TokenportError) and outcome.reason == "INVALID_KEY"
            if not replica.refuses_key:
                return
            replica.ready, replica.checked = False, True
            await self._waiting.sleep(_LOOK_UP_SECONDS)

    async def _relist(self) -> None:
        await self._waiting.sleep(_RELIST_SECONDS)
        while not (self.closed or self.abandoned):
            await self.ask_for_models([replica for replica in self.replicas if replica.ready])
            await self._waiting.sleep(_RELIST_SECONDS)
        if not self.closed:
            await self.close()


def _is_dns_name(name: str) -> bool:
    """As opposed to an IP address, or a target in gRPC's own syntax, such as unix:PATH."""
    host, _, port = name.rpartition(":")
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return port.isdecimal() and ":" not in host
    return False
