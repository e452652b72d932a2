"""What every request passes first: it gets an id, and its host and a web page's origin are checked."""

import re
import uuid
from collections.abc import Callable, Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenport._access.limiter import RATE_LIMIT_HEADERS
from tokenport._hosts import AllowedHosts
from tokenport_gateway.core.errors import ApiError, ErrorShape
from tokenport_gateway.core.intake import Refusal

_LOCAL_ORIGIN = re.compile(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?|vscode-(webview|file):.*")
_ID_HEADERS = ("x-request-id", "request-id")  # Anthropic's SDK reads the second


class Edge:
    """Bodies are read whatever their label, so a page could post without a preflight: CORS alone would not stop it."""

    def __init__(
        self,
        app: ASGIApp,
        origins: Sequence[str],
        hosts: AllowedHosts,
        error_shape: Callable[[str], ErrorShape],
        *,
        has_keys: bool,
    ) -> None:
        self._app = app
        self._hosts, self._has_keys = hosts, has_keys
        self._with_cors = CORSMiddleware(
            app,
            allow_origin_regex=".*",  # only allowed origins get this far
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[*_ID_HEADERS, "retry-after", *RATE_LIMIT_HEADERS],
        )
        self._origins = {origin.lower().rstrip("/") for origin in origins}
        self._error_shape = error_shape

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        scope["request_id"] = request_id = uuid.uuid4().hex

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                ours = dict.fromkeys(_ID_HEADERS, request_id) | scope.get("rate_limit_headers", {})
                added = [(name.encode(), value.encode()) for name, value in ours.items()]
                message["headers"] = [*message.get("headers", ()), *added]
            await send(message)

        await self._pick(Headers(scope=scope), scope["path"])(scope, receive, send_with_id)

    def _pick(self, headers: Headers, path: str) -> ASGIApp:
        host = headers.get("host", "").lower()
        # Keys keep a page out under any name, such as a tunnel's. Of the routes that need none, only one has data.
        if (not self._has_keys or path == "/metrics") and (refusal := self._hosts.refusal(host)):
            return Refusal(ApiError(403, "host_not_allowed", refusal), self._error_shape(path))
        if "origin" not in headers:
            return self._app
        origin = headers["origin"].lower()
        own = origin in (f"http://{host}", f"https://{host}")
        if own or _LOCAL_ORIGIN.fullmatch(origin) or self._origins & {origin, "*"}:
            return self._with_cors
        message = f"Requests from the origin {origin!r} are refused. To allow it, start the gateway with --cors-origin."
        return Refusal(ApiError(403, "origin_not_allowed", message), self._error_shape(path))
