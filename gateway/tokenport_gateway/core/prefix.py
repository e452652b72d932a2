"""Serving under a path prefix. The pages link only by relative addresses, so nothing else needs to know of it."""

from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send


class PathPrefix:
    """A path without the prefix is served too: a proxy may have taken it off, and probes do not come through one."""

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app = app
        self._prefix = f"/{prefix.strip('/')}".rstrip("/")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            path = scope["path"]
            if path == self._prefix:  # without the slash, the playground's links would leave the prefix
                return await RedirectResponse(f"./{path.rpartition('/')[2]}/")(scope, receive, send)
            if path.startswith(f"{self._prefix}/"):
                path = path.removeprefix(self._prefix)
            scope["path"] = path.rstrip("/") or "/"  # a redirect for that slash would not know a proxy's prefix
        await self._app(scope, receive, send)
