"""`tokenport batch`: answer a file of requests."""

import asyncio
import os
from contextlib import ExitStack
from pathlib import Path

import click

from tokenport_cli.access import caller_key_option
from tokenport_cli.flags import SectionedCommand, option
from tokenport_cli.own_server import own_server, server_flags_argument
from tokenport_cli.screen import harmless
from tokenport_cli.values import COUNT, TIMEOUT, file_path


@click.command(cls=SectionedCommand)
@click.argument("file", type=file_path)
@server_flags_argument
@option("--output", type=file_path, required=True, metavar="FILE", help="Where the results go, a line for each.")
@option("--url", metavar="URL", help="A running server, such as http://127.0.0.1:8000.", show_default="start one")
@option(
    "--model",
    type=os.path.expanduser,
    metavar="MODEL",
    help="The model for every row.",
    show_default="the one that the rows name",
)
@option("--concurrency", type=COUNT, default=256, help="Requests at once.")
@option("--patience", type=TIMEOUT, default=120, metavar="SECONDS", help="How long to wait for a server that is down.")
@caller_key_option
def batch(
    file: Path,
    server_flags: tuple[str, ...],
    output: Path,
    url: str | None,
    model: str | None,
    concurrency: int,
    patience: float,
    api_key: str | None,
) -> None:
    """Answer a file of requests in OpenAI's batch format.

    FILE has a JSON object on each line, with a custom_id, a url and a body. Each result is written as it comes. Run the
    same command again to go on after a stop: rows that have a result are not sent again.

    Without --url, a server is started for the run. SERVER_FLAGS, after --, are flags of `tokenport serve` for it.
    """
    from tqdm import tqdm

    from tokenport_cli.batch.files import Request, open_results, read_rows
    from tokenport_cli.batch.sending import Sender

    if url and server_flags:
        raise click.UsageError(f"{server_flags[0]} is for a server that this command starts, so not with --url.")
    if url and not url.startswith(("http://", "https://")):
        raise click.UsageError("--url must begin with http:// or https://.")
    try:
        ids = [row.id for row in read_rows(file)]
        total = len(ids)
        with open_results(output) as results, ExitStack() as cleanup:
            waiting = sum(each not in results.done for each in ids)
            rows = (row for row in read_rows(file) if row.id not in results.done)
            if waiting and not url:
                bodies = (row.body for row in read_rows(file) if isinstance(row, Request))
                if not (served := model or next((body["model"] for body in bodies if body.get("model")), None)):
                    raise ValueError(f"No row of {file} names a model. Give --model or --url.")
                flags = (*server_flags, f"--name={served}")  # a folder or a file would go by less than its path
                url, api_key = cleanup.enter_context(own_server("serve", str(served), flags))
            with tqdm(total=total, initial=total - waiting, unit="row", disable=None) as bar:
                if waiting:
                    sender = Sender(str(url), api_key, model, patience, results, bar.update)
                    asyncio.run(sender.send_all(rows, concurrency))
    except (OSError, ValueError) as error:
        raise click.ClickException(harmless(str(error))) from None
    click.echo(f"{output} has {len(results.done):,} results, of which {results.failed:,} are errors.", err=True)
