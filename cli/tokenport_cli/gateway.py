"""`tokenport gateway`: the API tier alone."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

import click

from tokenport_cli.flags import admin_key_option, option


def _addresses(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> list[str]:
    addresses = [address for value in values for address in value.split(",") if address]
    for address in addresses:
        host, _colon, port = address.rpartition(":")
        if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 2**16:
            raise click.BadParameter(f"{address!r} is not HOST:PORT, such as 127.0.0.1:50051.")
    return addresses


@click.command()
@option(
    "--backend",
    "backends",
    metavar="HOST:PORT",
    multiple=True,
    default=["127.0.0.1:50051"],
    callback=_addresses,
    help="A model server, which may start later. Repeat it for several.",
)
@option("--host", default="127.0.0.1", help="The address to listen on.")
@option("--port", type=click.IntRange(0, 65535), default=8000, help="The port to listen on; 0 picks a free one.")
@option(
    "--cors-origin",
    "cors_origins",
    metavar="ORIGIN",
    multiple=True,
    help="A web origin that may call the API, besides localhost and editors; * means any. Repeat it for several.",
)
@admin_key_option("Allows POST /shutdown, which stops this gateway.")
@click.option("--exit-with-stdin", is_flag=True, hidden=True)
def gateway(
    backends: list[str],
    host: str,
    port: int,
    cors_origins: tuple[str, ...],
    admin_key: str | None,
    exit_with_stdin: bool,
) -> None:
    """Serve the OpenAI-compatible HTTP API in front of model servers."""
    from tokenport_gateway.server import create_server, listen

    try:
        listener = listen(host, port)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise click.ClickException(f"Cannot listen on {host}:{port}: {cause}. Try another --port or --host.") from None
    server = create_server(backends, cors_origins, admin_key=admin_key)
    if exit_with_stdin:
        _at_end_of_input(lambda: setattr(server, "should_exit", True))
    shown = f"[{host}]" if ":" in host else host
    click.echo(f"Gateway listening on http://{shown}:{listener.getsockname()[1]}")
    with suppress(KeyboardInterrupt):  # uvicorn raises the signal again once it has stopped
        server.run([listener])


def _at_end_of_input(action: Callable[[], None]) -> None:
    """A parent's end of a pipe closes however it dies, on every platform."""

    def wait() -> None:
        while os.read(sys.stdin.fileno(), 4096):  # unbuffered: a thread that holds stdin's lock would abort the exit
            pass
        action()

    threading.Thread(target=wait, daemon=True).start()
