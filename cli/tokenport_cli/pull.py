"""`tokenport pull`: fetch a model and prepare it."""

import os

import click

from tokenport_cli.flags import SectionedCommand, option
from tokenport_cli.own_server import own_server, server_flags_argument
from tokenport_cli.screen import harmless


@click.command(cls=SectionedCommand)
@click.argument("model", type=os.path.expanduser)
@server_flags_argument
@option("--revision", help="A branch, tag or commit on the hub.")
@option("--prepare/--no-prepare", default=True, help="Load it once, so that its next start is a quick one.")
def pull(model: str, server_flags: tuple[str, ...], revision: str | None, prepare: bool) -> None:
    """Fetch a model, so that it starts quickly and with no network.

    MODEL is a hub id, or a GGUF file as org/name:Q4_K_M or org/name:file.gguf. SERVER_FLAGS, after --, are the flags of
    `tokenport serve` that it will be served with.
    """
    from tokenport_server.errors import StartupError
    from tokenport_server.files.locating import locate
    from tokenport_server.files.peft_adapter import is_adapter, locate_base

    with_code = "--trust-remote-code" in server_flags
    try:
        path = locate(model, revision, with_code=with_code)
        if is_adapter(path) and not any(flag.startswith("--base") for flag in server_flags):
            locate_base(path, None, with_code)
    except StartupError as error:
        raise click.ClickException(harmless(str(error))) from None
    if prepare:
        flags = (*server_flags, f"--revision={revision}") if revision else server_flags
        try:
            with own_server("model-server", model, flags):
                pass
        except ValueError as error:
            raise click.ClickException(harmless(f"{model} is on this machine, but does not start. {error}")) from None
    click.echo(harmless(f"{model} is ready, in {path}"))
