"""Runs the gateway on a socket."""

import socket
from collections.abc import Sequence

import uvicorn

from tokenport_gateway.app import create_app
from tokenport_gateway.native.shutdown import shutdown_route

_BACKLOG = 4096
_KEEP_ALIVE_SECONDS = 120  # longer than load balancers keep an idle connection, so that they close it first
_GRACE_SECONDS = 3


def listen(host: str, port: int) -> socket.socket:
    """Bind now, so that a taken port is known at once, and connections queue while the rest starts."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def create_server(
    backends: Sequence[str], cors_origins: Sequence[str], ping_seconds: float = 5.0, admin_key: str | None = None
) -> uvicorn.Server:
    """Start it with `run([listener])`, and stop it with a signal or by setting `should_exit`."""

    def stop() -> None:
        server.should_exit = True

    config = uvicorn.Config(
        create_app(backends, cors_origins, ping_seconds, shutdown_route(admin_key, stop)),
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_GRACE_SECONDS,
        lifespan="on",
        ws="none",
        log_level="warning",
        access_log=False,
        server_header=False,
    )
    server = uvicorn.Server(config)
    return server
