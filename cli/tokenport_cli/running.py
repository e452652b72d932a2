"""A model server's life, from its first port to the signal that ends it."""

import asyncio
import logging
import os
import signal
import sys
from contextlib import AsyncExitStack
from typing import NoReturn

import click

from tokenport_cli.addresses import Address
from tokenport_cli.banner import banner
from tokenport_cli.gateway_process import GatewayProcess
from tokenport_server.backends.process import ProcessBackend
from tokenport_server.errors import StartupError
from tokenport_server.loading import ModelOptions, load_model
from tokenport_server.rpc.server import RpcServer

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop


def run(options: ModelOptions, address: Address, gateway: GatewayProcess | None) -> NoReturn:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("tokenport_server").setLevel(logging.INFO)
    status = 0
    try:
        new_event_loop().run_until_complete(_serve(options, address, gateway))
    except StartupError as error:
        click.echo(f"Error: {error}", err=True)
        status = 1
    # All is closed by now, but a download may still run in a thread, which an ordinary exit would wait for.
    sys.stdout.flush()
    os._exit(status)


async def _serve(options: ModelOptions, address: Address, gateway: GatewayProcess | None) -> None:
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(stopping.set))

    async with AsyncExitStack() as cleanup:
        address.check_free("--grpc-port" if gateway else "--port")
        server = RpcServer(options.name)
        address = address._replace(port=await server.start(str(address)))
        cleanup.push_async_callback(server.stop)
        tasks: list[asyncio.Task[object]] = [asyncio.create_task(stopping.wait())]
        if gateway:
            gateway.start(backend=address.reachable())
            cleanup.push_async_callback(gateway.stop)
            tasks.append(asyncio.create_task(gateway.watch()))
        tasks.append(asyncio.create_task(_serve_model(options, server, address, gateway)))

        done, running = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
        if not stopping.is_set():
            done.pop().result()


async def _serve_model(options: ModelOptions, server: RpcServer, grpc: Address, gateway: GatewayProcess | None) -> None:
    """Runs until it is cancelled. The server outlives its engine, to tell callers that it is not serving."""
    model = await load_model(options, ProcessBackend)
    try:
        await server.offer(model)
        async with asyncio.TaskGroup() as group:
            group.create_task(server.watch(model))
            if gateway:
                await gateway.ready()
            click.echo(banner(model, grpc, gateway.address if gateway else None))
            await asyncio.Future()
    finally:
        await server.withdraw("The server is shutting down.")
        await model.backend.close()
