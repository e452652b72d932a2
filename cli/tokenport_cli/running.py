"""A model server's life, from its first port to whatever ends it."""

import asyncio
import logging
import os
import secrets
import signal
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

import click

from tokenport._access.key_file import KeyFile
from tokenport._access.limiter import Limiter
from tokenport._access.reloading import Reloader, in_background, on_hangup
from tokenport._access.stores import open_store
from tokenport._hosts import AllowedHosts
from tokenport_cli.access import allowed_hosts, warn_if_public
from tokenport_cli.addresses import Address
from tokenport_cli.banner import banner
from tokenport_cli.gateway_process import GatewayProcess
from tokenport_cli.lifeline import DRAIN, RELOAD
from tokenport_cli.site import Site
from tokenport_server.backends.process import ProcessBackend
from tokenport_server.backends.spawning import Spawner
from tokenport_server.catalog.catalog import Catalog
from tokenport_server.catalog.load_model import load_model
from tokenport_server.catalog.loras import Loras
from tokenport_server.catalog.residency import Limits
from tokenport_server.errors import StartupError
from tokenport_server.files.locating import check_findable
from tokenport_server.options import ModelOptions
from tokenport_server.rpc.access import server_credentials
from tokenport_server.rpc.metrics_port import metrics_port
from tokenport_server.rpc.request_log import RequestLog
from tokenport_server.rpc.server import RpcServer
from tokenport_server.text.model import ServedModel
from tokenport_telemetry.logs import as_line, json_logs

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop

# Gets the model that was loaded at the start, if one was, and the real addresses of gRPC and of HTTP.
OnReady = Callable[[ServedModel | None, Address, Address | None], None]


def run(
    models: Sequence[ModelOptions],
    spawner: Spawner,
    limits: Limits,
    preload: bool | Sequence[str],
    site: Site,
    grace_seconds: float,
) -> NoReturn:
    """Serve as this process's one job, until a signal. SIGTERM first lets the open calls finish."""
    logging.basicConfig(format="%(message)s")  # unless they are JSON
    for name in ("tokenport", "tokenport_server"):
        logging.getLogger(name).setLevel(logging.INFO)
    make_backend = partial(ProcessBackend, spawner=spawner, neighbours=set())
    loaders = {options.name: partial(load_model, options, make_backend) for options in models}
    loop, stopping = new_event_loop(), asyncio.Event()
    signal.signal(signal.SIGINT, lambda *_: loop.call_soon_threadsafe(stopping.set))

    orders: asyncio.Queue[bytes] = asyncio.Queue()
    on_hangup(lambda: loop.call_soon_threadsafe(orders.put_nowait, RELOAD))

    async def drain() -> None:
        orders.put_nowait(DRAIN)
        with suppress(TimeoutError):
            await asyncio.wait_for(catalog.drain(), grace_seconds)
        stopping.set()

    signal.signal(signal.SIGTERM, lambda *_: asyncio.run_coroutine_threadsafe(drain(), loop))

    def announce(model: ServedModel | None, grpc: Address, http: Address | None) -> None:
        click.echo(as_line(banner(model or list(loaders), grpc, http, site)))

    status = 0
    try:
        for options in () if preload is True else models:
            _check_paths(options)
        catalog = Catalog(loaders, limits, preload, Loras(models))
        loop.run_until_complete(serve_until(stopping, catalog, site, announce, orders))
    except StartupError as error:
        click.echo(as_line(f"Error: {error}", "ERROR"), err=True)
        status = 1
    # All is closed by now, but a download may still run in a thread, which an ordinary exit would wait for.
    with suppress(OSError):  # such as a full disk under the output
        sys.stdout.flush()
    os._exit(status)


def _check_paths(options: ModelOptions) -> None:
    """Of a model that loads on demand, which would otherwise leave a healthy server that cannot answer for it."""
    others = [options.base, options.engine.draft_model, *(path for _, path in options.adapters)]
    try:
        check_findable(options.engine.path, options.revision)
        for path in filter(None, others):
            check_findable(path)
    except StartupError as error:
        raise StartupError(f"In [models.{options.name}]: {error}") from None


async def _follow(orders: asyncio.Queue[bytes], reloader: Reloader, gateway: GatewayProcess | None) -> None:
    while order := await orders.get():
        if order == RELOAD:
            reloader.hurry()
        if gateway:
            gateway.tell(order)


async def serve_until(
    stopping: asyncio.Event, catalog: Catalog, site: Site, on_ready: OnReady, orders: asyncio.Queue[bytes] | None = None
) -> None:
    """POST /shutdown ends it too. `orders` are for both tiers. Raises StartupError."""
    reloader = Reloader()
    tls = server_credentials(site.tls_cert, site.tls_key, site.tls_client_ca, reloader)
    async with AsyncExitStack() as cleanup:
        counts_folder = None
        if site.api_key_file and site.port is not None:  # so that a key's limits hold over both ports together
            counts_folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tokenport-")))
        try:
            key_file = KeyFile(site.api_key_file) if site.api_key_file else None
            limiter = Limiter(open_store(site.redis_url, counts_folder))
        except ValueError as error:
            raise StartupError(str(error)) from None
        if key_file:
            reloader.watch([key_file.path], key_file.reload)
        if not (site.has_keys or site.tls_client_ca):
            warn_if_public(site.host, "gRPC")
        await cleanup.enter_async_context(in_background(reloader.run()))
        address = Address(site.host, site.grpc_port)
        address.check_free("--port" if site.port is None else "--grpc-port")
        request_log = RequestLog(site.request_log, site.log_content) if site.request_log or json_logs() else None
        if request_log:
            cleanup.push_async_callback(asyncio.to_thread, request_log.close)
        server = RpcServer(catalog, site.admin_key, request_log, limits=site, limiter=limiter)
        port = await server.start(str(address), site.api_key, tls, key_file=key_file, behind_gateways=site.port is None)
        address = address._replace(port=port)
        cleanup.push_async_callback(server.stop)
        if site.health_port is not None:
            probed = Address(site.host, site.health_port)
            probed.check_free("--health-port")
            click.echo(as_line(f"Health on {probed._replace(port=await server.start_health(str(probed)))}"))
        if site.metrics_port is not None:
            scraped = Address(site.host, site.metrics_port)
            scraped.check_free("--metrics-port")
            hosts = allowed_hosts(site.host, site.allowed_host, site.cors_origin)
            port = await cleanup.enter_async_context(metrics_port(*scraped, server.scrape, hosts))
            click.echo(as_line(f"Metrics on http://{scraped._replace(port=port)}/metrics"))
        tasks: list[asyncio.Task[object]] = [asyncio.create_task(stopping.wait())]
        gateway = None
        if site.port is not None:
            backend, backend_key = address.reachable(), ""
            if site.has_keys or tls:  # a port of its own, so that the gateway needs no caller's key and no certificate
                backend_key = secrets.token_urlsafe()
                backend = Address("127.0.0.1", await server.start("127.0.0.1:0", [backend_key], for_gateway=True))
            gateway = GatewayProcess(Address(site.host, site.port), site, key_file, counts_folder)
            # Through this, the gateway's /metrics speaks for both tiers.
            port = await cleanup.enter_async_context(metrics_port("127.0.0.1", 0, server.scrape, AllowedHosts()))
            gateway.start(backend, backend_key, port, address.port)
            cleanup.push_async_callback(gateway.stop)
            tasks.append(asyncio.create_task(gateway.watch()))
        cleanup.push_async_callback(catalog.close)
        if gateway:
            cleanup.callback(gateway.tell, DRAIN)  # first, so that it can say why its streams end
        if orders:
            await cleanup.enter_async_context(in_background(_follow(orders, reloader, gateway)))

        async def get_ready() -> None:
            model = await catalog.start()
            if gateway:
                await gateway.ready()
            on_ready(model, address, gateway.address if gateway else None)
            del model  # it may be unloaded long before the server ends
            await asyncio.Future()

        tasks.append(asyncio.create_task(get_ready()))
        done, running = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
        if not stopping.is_set():
            done.pop().result()
