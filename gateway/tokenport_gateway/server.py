"""Runs the gateway on a socket."""

import asyncio
import signal
import socket
import ssl
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from types import FrameType

import uvicorn

from tokenport._access.key_file import KeyFile
from tokenport._access.limiter import Limiter
from tokenport._access.reloading import Reloader
from tokenport._hosts import ANY_HOST, AllowedHosts
from tokenport._keys import Keys
from tokenport._pool import Pool
from tokenport._tls import read_identity
from tokenport_gateway.app import create_app
from tokenport_gateway.core.prefix import PathPrefix
from tokenport_gateway.core.scrape import Neighbours
from tokenport_gateway.core.stall import ImpatientProtocol
from tokenport_gateway.limits import HttpLimits
from tokenport_gateway.native.admin import admin_routes
from tokenport_gateway.playground import GrpcPort

_BACKLOG = 4096
_MOST_UNSENT_BYTES = 2**16
_KEEP_ALIVE_SECONDS = 120  # longer than load balancers keep an idle connection, so that they close it first
_HURRIED_SECONDS = 2  # the grace of every ending but SIGTERM
_LAST_WRITES_SECONDS = 1


def listen(host: str, port: int) -> socket.socket:
    """Bind now, so that a taken port is known at once, and connections queue while the rest starts."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    # Or the kernel queues megabytes, and a slow reader's progress shows only once it has read a third of them.
    if hasattr(socket, "TCP_NOTSENT_LOWAT"):
        with suppress(OSError):
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MOST_UNSENT_BYTES)
    return listener


class _DrainingServer(uvicorn.Server):
    """Turns not ready while it still listens, lets open requests finish, and ends the rest with an error."""

    def __init__(self, config: uvicorn.Config, pool: Pool, grace_seconds: float) -> None:
        super().__init__(config)
        self._pool = pool
        self._sigterm_grace = grace_seconds
        self._grace: float = _HURRIED_SECONDS

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGTERM and not self.should_exit:
            self._grace = self._sigterm_grace
        elif sig != signal.SIGTERM:
            self._grace = min(self._grace, _HURRIED_SECONDS)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._pool.drain()
        began = time.monotonic()
        while self.server_state.tasks and time.monotonic() < began + self._grace:  # noqa: ASYNC110 (uvicorn has no event)
            await asyncio.sleep(0.05)
        await self._pool.close()
        await super().shutdown(sockets)


def _follow_certificate(listening: ssl.SSLContext, cert: str, key: str | None, reloader: Reloader) -> None:
    """Each handshake moves to the newest context. Loading into the one in use would spoil it if that failed halfway."""

    def reload() -> None:
        read_identity(cert, key)
        newest = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        newest.load_cert_chain(cert, key, password="")
        listening.sni_callback = lambda connection, *_: setattr(connection, "context", newest)

    reloader.watch([cert, key], reload)


def create_server(
    pool: Pool,
    cors_origins: Sequence[str],
    ping_seconds: float = 5.0,
    admin_key: str | None = None,
    grace_seconds: float = _HURRIED_SECONDS,
    api_keys: Sequence[str] = (),
    tls_cert: str | None = None,
    tls_key: str | None = None,
    limits: HttpLimits | None = None,
    neighbours: Neighbours | None = None,
    hosts: AllowedHosts | None = None,
    grpc_port: GrpcPort | None = None,
    key_file: KeyFile | None = None,
    limiter: Limiter | None = None,
    reloader: Reloader | None = None,
    path_prefix: str = "",
) -> uvicorn.Server:
    """Start it with `run([listener])`, and stop it with a signal or by setting `should_exit`."""

    def stop() -> None:
        server.should_exit = True

    keys, limits = Keys(api_keys, key_file, admin_key), limits or HttpLimits()
    reloader = reloader or Reloader()
    hosts = ANY_HOST if tls_cert else hosts or AllowedHosts()  # a browser holds the name against the certificate
    app = create_app(
        pool,
        cors_origins,
        hosts,
        ping_seconds,
        admin_routes(admin_key, stop),
        keys,
        limits,
        neighbours or Neighbours(),
        grpc_port or GrpcPort(),
        limiter or Limiter(),
        reloader,
    )
    config = uvicorn.Config(
        PathPrefix(app, path_prefix),
        http=partial(ImpatientProtocol, limits),  # type: ignore[arg-type]
        ssl_certfile=tls_cert,
        ssl_keyfile=tls_key,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_LAST_WRITES_SECONDS,
        lifespan="on",
        ws="none",
        log_level="warning",
        access_log=False,
        server_header=False,
    )
    if key_file:
        reloader.watch([key_file.path], key_file.reload)
    if tls_cert:
        config.load()
        assert config.ssl
        _follow_certificate(config.ssl, tls_cert, tls_key, reloader)
    server = _DrainingServer(config, pool, grace_seconds)
    return server
