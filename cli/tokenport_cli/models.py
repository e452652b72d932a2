"""`tokenport models`: what is on this machine, or what a server offers."""

from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING

import click

from tokenport_cli.access import caller_key_option, caller_tls_flags, read_caller_tls
from tokenport_cli.flags import SectionedCommand, option
from tokenport_cli.screen import harmless
from tokenport_cli.values import host_and_port

if TYPE_CHECKING:
    from tokenport import Tls


@click.command(cls=SectionedCommand)
@option("--remove", metavar="NAME", help="Delete this model's files, by the name that the list gives it.")
@option("--server", type=host_and_port, metavar="HOST:PORT", help="List what the server at this gRPC address offers.")
@caller_key_option
@caller_tls_flags
def models(
    remove: str | None,
    server: str | None,
    api_key: str | None,
    tls: bool,
    ca: str | None,
    cert: str | None,
    cert_key: str | None,
) -> None:
    """List or remove the models on this machine, or list a server's."""
    from tokenport import TokenportError
    from tokenport_server.errors import StartupError
    from tokenport_server.files.downloads import downloaded_models, remove_model

    try:
        if remove:  # whatever TOKENPORT_SERVER says, since a server's files are not ours to delete
            if click.get_current_context().get_parameter_source("server") is click.core.ParameterSource.COMMANDLINE:
                raise click.UsageError("--remove deletes files on this machine, so it does not go with --server.")
            click.echo(harmless(f"Removed {remove}, which frees {_size(remove_model(remove))}."))
        elif server:
            _show(
                ("NAME", "STATE", "KIND", "CONTEXT", "DEVICE", "WEIGHTS"),
                _offered(server, api_key, read_caller_tls(tls, ca, cert, cert_key)),
            )
        else:
            rows = [
                (m.name, _size(m.bytes), f"{datetime.fromtimestamp(m.fetched):%Y-%m-%d}") for m in downloaded_models()
            ]
            _show(("NAME", "SIZE", "FETCHED"), rows)
    except (OSError, StartupError, TokenportError, ValueError) as error:
        raise click.ClickException(harmless(str(error))) from None


def _offered(server: str, key: str | None, tls: "Tls | None") -> list[tuple[str, ...]]:
    from tokenport import Client, UnavailableError

    try:
        with Client(server, api_key=key, tls=tls) as client:
            found = client.models()
    except UnavailableError as error:
        raise ValueError(f"No server answers at {server}. Is that its gRPC port, and is --tls right? {error}") from None
    return [(m.name, m.state, m.kind, f"{m.context_length or ''}", m.device, m.quantization or m.dtype) for m in found]


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def _show(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    for row in headings, *rows:
        click.echo(harmless("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()))
