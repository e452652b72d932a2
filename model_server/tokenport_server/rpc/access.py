"""Who may call, and whose request it is."""

import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import grpc
from grpc_health.v1 import health

from tokenport._access.limiter import Limiter, RateLimited
from tokenport._access.reloading import Reloader
from tokenport._keys import ANYONE, KEY_NAME, NAME_METADATA, Key, Keys, ModelNotAllowed, bears_key
from tokenport._tls import read_certificates, read_identity
from tokenport_server.errors import Reason, RequestError, StartupError
from tokenport_server.rpc.status import Context, LimitError, abort
from tokenport_server.rpc.watch import Call

_NO_KEY = "This server needs a valid API key, in the metadata `authorization: Bearer KEY`."


class KeyCheck(grpc.aio.ServerInterceptor):
    """Refuses any call without a known key, except for health."""

    def __init__(self, keys: Keys, on_refusal: Callable[[], None]) -> None:
        self._keys = keys
        self._on_refusal = on_refusal

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        is_health = handler_call_details.method.startswith(f"/{health.SERVICE_NAME}/")
        if is_health or self._keys.identify(dict(handler_call_details.invocation_metadata)):
            return await continuation(handler_call_details)
        self._on_refusal()
        return grpc.stream_stream_rpc_method_handler(_refuse)  # it suits any call, and reads no message


async def _refuse(_: object, context: Context) -> None:
    await abort(context, RequestError(_NO_KEY, reason=Reason.INVALID_KEY))


def check_admin(context: Context, key: str | None) -> None:
    """For the calls that load and unload models."""
    if not key:
        raise RequestError("This call is off. Start the server with --admin-key.", reason=Reason.ADMIN_OFF)
    given = next((value for name, value in context.invocation_metadata() or () if name == "authorization"), "")
    if not bears_key(str(given), key):
        message = "This call needs the admin key, in the metadata `authorization: Bearer KEY`."
        raise RequestError(message, reason=Reason.INVALID_KEY)


@dataclass(frozen=True)
class Callers:
    """Those of one port."""

    keys: Keys
    limiter: Limiter
    behind_gateways: bool  # so a caller whose own key has no name may say whose request it relays

    def key_of(self, context: Context) -> Key:
        key = self.keys.identify(dict(context.invocation_metadata())) if self.keys else ANYONE
        if key is None:  # it was taken out while the request was on its way
            raise RequestError(_NO_KEY, reason=Reason.INVALID_KEY)
        return key

    @asynccontextmanager
    async def admit(self, request: Any, context: Context, call: Call) -> AsyncIterator[bytes]:
        """Hold a call to its key's models and limits. Gives its tenant, which is empty with no key and none named."""
        key = self.key_of(context)
        call.key_name = call.logged_name = key.name
        if self.behind_gateways and not key.name:
            relayed = dict(context.invocation_metadata() or ()).get(NAME_METADATA, "")
            call.logged_name = relayed if KEY_NAME.fullmatch(relayed) else ""
        try:
            request.model = key.model_for(request.model)
            lease = await self.limiter.admit(key, lambda: sum(call.tokens)) if key.is_limited else None
        except ModelNotAllowed as error:
            raise RequestError(str(error), "model", Reason.MODEL_NOT_ALLOWED) from None
        except RateLimited as error:
            raise LimitError(error) from None
        named = getattr(request, "tenant", "")
        try:
            yield hashlib.sha256((key.digest or bytes(32)) + named.encode()).digest() if key.digest or named else b""
        except RequestError as error:
            if error.reason != Reason.MODEL_NOT_FOUND:
                raise
            raise RequestError(key.not_found(str(error)), error.field, error.reason) from None
        finally:
            if lease:
                self.limiter.release(lease)


def server_credentials(
    cert: str | None, key: str | None, client_ca: str | None, reloader: Reloader | None = None
) -> grpc.ServerCredentials | None:
    """None without TLS. Raises StartupError."""
    if not (cert or key):
        if client_ca:
            raise StartupError("--tls-client-ca needs --tls-cert and --tls-key.")
        return None

    def read() -> grpc.ServerCertificateConfiguration:
        identity, authorities = read_identity(cert, key), read_certificates(client_ca) if client_ca else None
        return grpc.ssl_server_certificate_configuration([identity], authorities)

    try:
        first = read()
    except ValueError as error:
        raise StartupError(str(error)) from None
    # gRPC asks at each handshake, and None keeps what it has. A port may have several listeners, which each must hear.
    newest = None

    def reload() -> None:
        nonlocal newest
        newest = read()

    if reloader:
        reloader.watch([cert, key, client_ca], reload)
    return grpc.dynamic_ssl_server_credentials(first, lambda: newest, require_client_authentication=bool(client_ca))
