"""Checks a request's API key, and puts it in the scope."""

from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenport._keys import ANYONE, Keys
from tokenport_gateway.core.errors import ApiError, ErrorShape
from tokenport_gateway.core.intake import Refusal

_OPEN = frozenset({"/health", "/live", "/metrics", "/docs", "/openapi.json"})


class KeyCheck:
    """Comes after CORS, so that a preflight needs no key and a page can read its refusal."""

    def __init__(self, app: ASGIApp, keys: Keys, error_shape: Callable[[str], ErrorShape]) -> None:
        self._app = app
        self._keys = keys
        self._error_shape = error_shape

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, scope["key"] = self._app, ANYONE
        if self._keys and scope["type"] == "http" and scope["path"] not in _OPEN:
            if key := self._keys.identify(Headers(scope=scope)):
                scope["key"] = key
            else:
                message = "This server needs a valid API key, in the header `Authorization: Bearer KEY` or `x-api-key`."
                app = Refusal(ApiError(401, "invalid_api_key", message), self._error_shape(scope["path"]))
        await app(scope, receive, send)
