"""The `tokenport` command."""

import sys
from importlib import import_module
from typing import Any

import click

_INTERRUPTED = 130  # as a shell reports Ctrl-C
# Each command's module and function. They import heavy libraries only once they run.
_COMMANDS = {
    "serve": ("serve", "serve"),
    "chat": ("chat", "chat"),
    "batch": ("batch", "batch"),
    "pull": ("pull", "pull"),
    "models": ("models", "models"),
    "model-server": ("serve", "model_server"),
    "gateway": ("gateway", "gateway"),
    "health": ("health", "health"),
    "bench": ("bench", "bench"),
}


class _LazyGroup(click.Group):
    """Imports only the command that runs, so that each tier works where the other's packages are absent."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module, function = _COMMANDS[cmd_name]
        return getattr(import_module(f"tokenport_cli.{module}"), function)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            sys.exit(_INTERRUPTED)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="tokenport")
def main() -> None:
    """Serve language models over gRPC and through an OpenAI-compatible gateway.

    Start with `tokenport serve`. `tokenport COMMAND --help` lists a command's flags.
    """
