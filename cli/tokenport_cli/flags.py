"""The one way to declare a flag, so that each reads its environment variable."""

import dataclasses
import os
import re
from collections.abc import Callable
from functools import reduce
from typing import Any, TypeVar, cast, get_args

import click

from tokenport_cli.values import COUNT, WAIT, Guard, byte_size, listen_host

Command = TypeVar("Command", bound=Callable[..., Any])


class _Flag(click.Option):
    heading = "Options"

    def make_metavar(self, ctx: click.Context) -> str:
        if self.metavar is None and isinstance(self.type, click.IntRange | click.FloatRange):
            return "N" if isinstance(self.type, click.IntRange) else "NUMBER"
        return super().make_metavar(ctx)

    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        """click takes an empty variable for an unset one, which would leave a server open."""
        if isinstance(self.type, Guard) and self.envvar and not os.environ.get(str(self.envvar), "unset").strip():
            raise click.UsageError(f"{self.envvar} is set but empty. Give it a value, or unset it.", ctx)
        return super().resolve_envvar_value(ctx)

    def get_help_extra(self, ctx: click.Context) -> Any:
        """Only the default: the help names the variables by one rule, and an error gives a range."""
        default = super().get_help_extra(ctx).get("default")
        return {"default": default.strip("()")} if default else {}


class SectionedCommand(click.Command):
    """Its help lists the flags under their headings."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {_Flag.heading: []}
        for flag in self.get_params(ctx):
            if isinstance(flag, click.Option) and (record := flag.get_help_record(ctx)):
                sections.setdefault(getattr(flag, "heading", _Flag.heading), []).append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records, col_max=26)
        first = next(flag for flag in self.params if isinstance(flag, _Flag))
        formatter.write_paragraph()
        formatter.write_text(f"Each flag can be set by a variable, such as {first.envvar} for {first.opts[0]}.")


def takes_a_path(metavar: str | None) -> bool:
    return bool(re.search("FILE|PATH|MODEL|FOLDER", metavar or ""))


def option(*names: str, **settings: Any) -> Callable[[Command], Command]:
    """A `click.option` that also reads TOKENPORT_<FLAG>, and shows its default in the help."""
    flag = next(name for name in names if name.startswith("--")).split("/")[0]
    variable = "TOKENPORT_" + flag.removeprefix("--").replace("-", "_").upper()
    if takes_a_path(settings.get("metavar")):
        settings.setdefault("type", os.path.expanduser)  # no shell does it in --flag=~/file, or in a variable's file
    return click.option(*names, cls=_Flag, envvar=variable, show_envvar=True, **{"show_default": True, **settings})


def stacked(*flags: Callable[[Any], Any]) -> Callable[[Command], Command]:
    """Several flags as one decorator."""
    return lambda command: reduce(lambda decorated, flag: flag(decorated), reversed(flags), command)


def section(heading: str, *flags: Callable[[Any], Any]) -> Callable[[Command], Command]:
    """`stacked`, under a heading in the help."""

    def decorate(command: Any) -> Any:
        before = len(getattr(command, "__click_params__", ()))
        for flag in stacked(*flags)(command).__click_params__[before:]:
            flag.heading = heading
        return command

    return decorate


def parameters(*flags: Callable[[Any], Any]) -> list[click.Parameter]:
    """What these flags would add to a command."""
    return click.command()(stacked(*flags)(lambda: None)).params


def grace_period_option(meaning: str) -> Callable[[Command], Command]:
    return option("--grace-period", type=WAIT, default=25, metavar="SECONDS", help=meaning)


def host_option(meaning: str) -> Callable[[Command], Command]:
    return option("--host", type=listen_host, default="127.0.0.1", metavar="HOST", help=meaning)


model_argument = click.argument("model", type=os.path.expanduser, required=False, envvar="TOKENPORT_MODEL")

cors_origin_option = option(
    "--cors-origin",
    metavar="ORIGIN",
    multiple=True,
    help="A web origin that may call the API, besides localhost and editors; * means any. Repeat it for several.",
)

log_format_option = option(
    "--log-format",
    type=click.Choice(["text", "json"]),
    default="text",
    help="json makes every line an object, and adds one for each request.",
)


def _fetched_host(text: str) -> str:
    if not re.fullmatch(r"([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:[1-9][0-9]{0,4})?", host := text.strip().lower()):
        raise ValueError(f"{text!r} is not a host. Give one such as images.example or images.example:8080.")
    return host


def limit_flags(*kinds: type) -> Callable[[Command], Command]:
    """A flag for each field of these dataclasses, which are `Annotated[TYPE, HELP]`."""
    flags = {}
    for field in (field for kind in kinds for field in dataclasses.fields(kind)):
        settings: dict[str, Any] = {"type": COUNT, "metavar": "N", "default": field.default}
        if field.name.endswith("_size"):
            size = cast(int, field.default)
            default = f"{size >> 10}KiB" if size % 2**20 else f"{size >> 20}MiB"
            settings = {"type": byte_size, "metavar": "SIZE", "default": default}
        elif field.name.endswith("_host"):
            settings = {"type": _fetched_host, "metavar": "HOST[:PORT]", "multiple": True}
        flags[field.name] = option("--" + field.name.replace("_", "-"), help=get_args(field.type)[1], **settings)
    return section("Limits", *flags.values())
