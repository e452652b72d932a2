"""The model servers as one request's key may use them: only its models, within its limits, and with a tally."""

from typing import Any

from tokenport._access.limiter import Lease, Limiter, RateLimited
from tokenport._keys import Key, ModelNotAllowed
from tokenport._pool import Generation, Pool
from tokenport.v1 import inference_pb2 as pb
from tokenport_gateway.core.errors import ApiError
from tokenport_gateway.core.watch import note_tokens


class KeyedPool:
    """Lasts one request, however many prompts that has. `pool` is for what no key restricts, such as health."""

    def __init__(self, pool: Pool, limiter: Limiter, key: Key) -> None:
        self.pool, self._limiter, self._key = pool, limiter, key
        self._lease: Lease | None = None
        self._generations: list[Generation] = []
        self._encoded_tokens = 0

    async def admit(self) -> dict[str, str]:
        """The reply's rate-limit headers. Raises ApiError."""
        if not self._key.is_limited:
            return {}
        try:
            self._lease = await self._limiter.admit(self._key, lambda: sum(self._tokens()))
        except RateLimited as error:
            raise ApiError(429, "rate_limit_exceeded", str(error), headers=error.headers) from None
        return self._lease.headers

    def close(self) -> None:
        """May be called again and again."""
        note_tokens(*self._tokens())
        if self._lease:
            self._limiter.release(self._lease)
            self._lease = None  # it is in a cycle with this, which holds the request

    async def stream(self, request: pb.GenerateRequest) -> Generation:
        self._check_model(request)
        self._generations.append(generation := await self.pool.stream(request))
        return generation

    async def generate(self, request: pb.GenerateRequest) -> pb.GenerateResponse:
        return await (await self.stream(request)).whole()

    async def call(self, method: str, request: Any) -> Any:
        self._check_model(request)
        response = await self.pool.call(method, request)
        if usage := getattr(response, "usage", None):
            self._encoded_tokens += usage.prompt_tokens
        return response

    async def models(self) -> list[pb.Model]:
        return self._key.among(await self.pool.models())

    def _check_model(self, request: Any) -> None:
        try:
            request.model = self._key.model_for(request.model)
        except ModelNotAllowed as error:
            raise ApiError(403, "model_not_allowed", str(error), "model") from None

    def _tokens(self) -> tuple[int, int]:
        prompt, completion = self._encoded_tokens, 0
        for generation in self._generations:
            read, made = generation.tokens
            prompt, completion = prompt + read, completion + made
        return prompt, completion
