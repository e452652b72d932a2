"""`tokenport chat`: talk to a model in a terminal."""

import errno
import os
import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from tokenport_cli.access import caller_key_option, caller_tls_flags, read_caller_tls
from tokenport_cli.flags import SectionedCommand, model_argument, option
from tokenport_cli.values import COUNT, host_and_port

if TYPE_CHECKING:
    from tokenport import Client, Model

_SHARE = click.FloatRange(0, 1)
_OWN = "the model's own"


@click.command(cls=SectionedCommand)
@model_argument
@option(
    "--server",
    type=host_and_port,
    metavar="HOST:PORT",
    default="127.0.0.1:50051",
    help="A server's gRPC address. If this is given, no server is started.",
)
@option("--system", help="The system prompt.", show_default=_OWN)
@option(
    "--image",
    type=os.path.expanduser,
    metavar="FILE",
    multiple=True,
    help="An image for the first message. Repeat it for several.",
)
@option("--max-tokens", type=COUNT, help="The most tokens in an answer.", show_default="all that fit")
@option("--temperature", type=click.FloatRange(min=0), help="0 always takes the likeliest token.", show_default=_OWN)
@option("--top-p", type=_SHARE, help="Draw from the likeliest tokens that add up to this.", show_default=_OWN)
@option("--top-k", type=click.IntRange(min=0), help="Draw from this many tokens; 0 means all.", show_default=_OWN)
@option("--min-p", type=_SHARE, help="Skip tokens below this share of the likeliest's chance.", show_default=_OWN)
@option(
    "--repetition-penalty",
    type=click.FloatRange(min=0, min_open=True),
    help="Above 1, tokens that have come are less likely to come again.",
    show_default=_OWN,
)
@option("--seed", type=int, metavar="N", help="Makes the answers repeatable.")
@option("--thinking-budget", type=click.IntRange(min=0), help="The most tokens that a model may think for.")
@caller_key_option
@caller_tls_flags
def chat(
    model: str | None,
    server: str,
    system: str | None,
    image: tuple[str, ...],
    api_key: str | None,
    tls: bool,
    ca: str | None,
    cert: str | None,
    cert_key: str | None,
    **sampling: Any,
) -> None:
    """Talk to a model in the terminal, or pipe a message to it.

    MODEL is one that the server has, by default its first that can chat. It may also be in TOKENPORT_MODEL. If no
    server at the default address has MODEL, one is started for as long as the chat lasts. That server reads the
    variables of the model flags of `tokenport serve`, such as TOKENPORT_QUANTIZE.

    Ctrl-C stops an answer, and Ctrl-D leaves. Up recalls a line, Alt+Enter adds one, and /clear starts again.
    /image FILE attaches an image to the next message.
    Piped input is one message, and only its answer goes to the output.
    """
    from tokenport import AuthenticationError, Client, TokenportError
    from tokenport_cli.chat.conversation import Conversation, read_image
    from tokenport_cli.chat.piped import read_message
    from tokenport_cli.own_server import own_server
    from tokenport_cli.screen import harmless

    source = click.get_current_context().get_parameter_source("server")
    may_start = source not in (ParameterSource.COMMANDLINE, ParameterSource.ENVIRONMENT)
    if not (sys.stdin and sys.stdout):
        raise click.UsageError("The input or the output is closed.")
    try:
        piped = None if sys.stdin.isatty() else read_message(sys.stdin.buffer)
        images = list(map(read_image, image))
        with ExitStack() as cleanup:
            client = cleanup.enter_context(
                Client(server, api_key=api_key, tls=read_caller_tls(tls, ca, cert, cert_key))
            )
            if not (models := _find_models(client, server, model, may_start)):
                address, key = cleanup.enter_context(own_server("model-server", str(model)))
                client = cleanup.enter_context(Client(address, api_key=key))
                models = client.models()
            name = _first_that_chats(models)
            conversation = Conversation(client, system, {"model": name, **sampling})
            conversation.images = images
            if piped:
                conversation.answer(piped)
            else:
                from tokenport_cli.chat.prompt import take_turns

                take_turns(conversation, name)
    except AuthenticationError:
        problem = "refuses this key" if api_key else "needs a key"
        raise click.ClickException(f"The server {problem}. Give its key with --api-key or TOKENPORT_API_KEY.") from None
    except (TokenportError, ValueError) as error:
        raise click.ClickException(harmless(str(error))) from None
    except OSError as error:
        if error.errno == errno.EPIPE:  # the reader has had enough, and click then leaves quietly
            raise
        raise click.ClickException(str(error)) from None


def _find_models(client: "Client", server: str, model: str | None, may_start: bool) -> list["Model"]:
    """The server's models of that name, or all of them. An empty list means that a server must be started."""
    from tokenport import UnavailableError

    try:
        models = client.models()
    except UnavailableError as error:
        if model and may_start:
            return []
        check = f"Is that its gRPC port, and is --tls right? {error}"
        advice = "Give a MODEL, or start `tokenport serve`." if may_start else check
        raise ValueError(f"No server answers at {server}. {advice}") from None
    found = [each for each in models if not model or each.name == model]
    if found or (model and may_start):
        return found
    raise ValueError(f"The server has no model {model!r}. It has: {', '.join(each.name for each in models)}.")


def _first_that_chats(models: list["Model"]) -> str:
    for model in models:
        if model.kind in ("generation", ""):  # one that has not loaded yet has no kind
            return model.name
    raise ValueError(f"{models[0].name} is for {models[0].kind}, and cannot chat. Give a MODEL that generates text.")
