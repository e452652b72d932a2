"""The calls that a pool offers."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import grpc

from tokenport._errors import TokenportError
from tokenport._pool.dispatch import Dispatcher, nobody
from tokenport._pool.generation import Generation
from tokenport._pool.members import Replica
from tokenport._pool.options import PoolOptions
from tokenport._pool.routing import serving
from tokenport._pool.waiting import OnLoop, Waiting, closed, typed
from tokenport.v1 import inference_pb2 as pb


class Pool:
    """The replicas at some addresses and DNS names, which may start later. Failures raise TokenportError.

    It connects on entering or on its first call. `seconds` limits a whole call, with its retries and resumes.
    """

    def __init__(
        self, addresses: Sequence[str], options: PoolOptions | None = None, waiting: Waiting | None = None
    ) -> None:
        self._dispatcher = Dispatcher(addresses, options or PoolOptions(), waiting or OnLoop())
        self._members = self._dispatcher.members
        self._first_call = threading.Lock()  # taken once, and never given back
        self._connected = False
        self._draining = False

    async def __aenter__(self) -> Self:
        if not self._draining:  # a gateway may be told to drain while it is still starting
            await self._connect()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Open streams end with UnavailableError."""
        await self._members.close()

    def abandon(self) -> None:
        """Close within a few seconds. It takes no lock, so a finalizer may call it, in whatever thread that runs."""
        self._members.abandoned = True

    def drain(self) -> None:
        """Refuse new calls. The open ones go on, and may still resume."""
        self._draining = True

    def use_credentials(self, credentials: grpc.ChannelCredentials) -> None:
        """Connect anew. Open calls end on the connections that they began on."""
        self._members.redial(credentials)

    @property
    def draining(self) -> bool:
        return self._draining

    @property
    def ready(self) -> bool:
        return not self._draining and any(replica.ready for replica in self._members.replicas)

    @property
    def key_refused(self) -> bool:
        return any(replica.refuses_key for replica in self._members.replicas)

    @property
    def ready_replicas(self) -> int:
        return sum(replica.ready for replica in self._members.replicas)

    async def stream(self, request: pb.GenerateRequest, seconds: float | None = None) -> Generation:
        """Return once a replica has accepted the request."""
        generation = Generation(self._dispatcher, request, _deadline(seconds))
        await self._connect()
        await generation.start()
        return generation

    async def generate(self, request: pb.GenerateRequest, seconds: float | None = None) -> pb.GenerateResponse:
        """The fold of a stream, so that a lost replica does not take the work so far with it."""
        return await (await self.stream(request, seconds)).whole()

    async def call(self, method: str, request: Any, seconds: float | None = None) -> Any:
        """A unary call that names a model and changes nothing, such as Embed."""
        deadline, waiting = _deadline(seconds), self._dispatcher.waiting

        async def offer(replica: Replica) -> Any:
            with self._begun(replica, method, request, self._dispatcher.settings(deadline)) as call:
                return await waiting.result(call)

        await self._connect()
        return await self._dispatcher.first(request.model, None, offer)

    async def tell_all(self, method: str, request: Any, seconds: float | None = None, **settings: Any) -> Any:
        """An admin's call, made on every replica of its model. A failure is raised once all have answered."""
        settings = self._dispatcher.settings(_deadline(seconds)) | settings
        await self._connect()
        model = request.parent if getattr(request, "adapter_path", "") else request.model
        replicas, answers, failures = serving(self._members.replicas, model), [], []
        if not replicas:
            raise nobody()
        with ExitStack() as held:
            for call in [held.enter_context(self._begun(each, method, request, settings)) for each in replicas]:
                try:
                    answers.append(await self._dispatcher.waiting.result(call))
                except (grpc.RpcError, TokenportError) as error:
                    failures.append(typed(error))
        await self._members.ask_for_models(replicas)
        if failures:
            if answers:
                failures[0].args = (f"{failures[0]} {len(answers)} of {len(replicas)} replicas have made the change.",)
            raise failures[0]
        return answers[0]

    async def models(self) -> list[pb.Model]:
        """Every model of every ready replica, the default one first."""
        await self._connect()
        replicas = self._members.replicas
        outcomes = await self._members.ask_for_models([replica for replica in replicas if replica.ready] or replicas)
        if not (answered := [outcome for outcome in outcomes if isinstance(outcome, Replica)]):
            raise next((outcome for outcome in outcomes if isinstance(outcome, TokenportError)), nobody())
        union: dict[str, pb.Model] = {}
        for model in (model for replica in answered for model in replica.models):
            if union.setdefault(model.name, model).state != pb.MODEL_STATE_LOADED == model.state:
                union[model.name] = model  # only a loaded model is described in full
        return list(union.values())

    @contextmanager
    def _begun(self, replica: Replica, method: str, request: Any, settings: dict[str, Any]) -> Iterator[Any]:
        call = self._dispatcher.waiting.begin(getattr(replica.stub, method), request, **settings)
        replica.calls.add(call)
        try:
            yield call
        finally:
            replica.calls.discard(call)
            call.cancel()

    async def _connect(self) -> None:
        if self._draining or self._members.closed:
            raise closed()
        if not self._connected:
            if self._first_call.acquire(blocking=False):
                self._members.start()
            await self._members.settle()
            self._connected = True


def _deadline(seconds: float | None) -> float | None:
    return None if seconds is None else time.monotonic() + seconds
