"""The page that a browser gets at `/`. Its files are in `static/`, and it calls the same routes as any client."""

from dataclasses import asdict, dataclass
from pathlib import Path

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import FileResponse, JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_STATIC = Path(__file__).with_name("static")
# Named here, since Python's own table comes from the system, and Windows can call a script plain text.
_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml", ".txt": "text/plain"}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "connect")),
    "img-src 'self' data:",
    *(f"{directive} 'none'" for directive in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    "require-trusted-types-for 'script'",  # with no policy allowed, the browser refuses to parse any string as HTML
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",  # or an upgrade could mix old scripts with new
}


@dataclass(frozen=True)
class GrpcPort:
    """Where "Copy as grpcurl" points. It has no host: the page is open to all, and that may be an inner address."""

    port: int = 50051
    tls: bool = False


class Playground:
    """Comes before the key check: the page holds no secret, and must load in order to ask for the key."""

    def __init__(self, app: ASGIApp, grpc_port: GrpcPort) -> None:
        self._app = app
        self._grpc_port = grpc_port
        files = (file for file in _STATIC.rglob("*") if file.suffix in _TYPES)
        self._files = {f"/playground/{file.relative_to(_STATIC).as_posix()}": file for file in files}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"] if scope.get("method") in ("GET", "HEAD") else ""
        if file := self._files.get(path):
            return await FileResponse(file, headers=_HEADERS, media_type=_TYPES[file.suffix])(scope, receive, send)
        if path == "/playground/grpc.json":
            return await JSONResponse(asdict(self._grpc_port), headers=_HEADERS)(scope, receive, send)
        if path != "/":
            return await self._app(scope, receive, send)

        async def send_varying(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).add_vary_header("Accept")
            await send(message)

        # A browser puts HTML first. Java's own HTTP client does too, but follows it with GIF.
        accept = Headers(scope=scope).get("accept", "")
        is_browser = accept.startswith("text/html") and "image/gif" not in accept
        app = (
            FileResponse(_STATIC / "index.html", headers=_HEADERS, media_type="text/html") if is_browser else self._app
        )
        await app(scope, receive, send_varying)
