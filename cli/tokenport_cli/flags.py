"""The one way to declare a flag, so that each reads its environment variable."""

import os
from collections.abc import Callable
from functools import reduce
from typing import Any, TypeVar

import click

from tokenport_cli.values import Guard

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
        for heading, records in sorted(sections.items(), key=lambda each: each[0] == "Limits"):
            with formatter.section(heading):
                formatter.write_dl(records, col_max=26)
        first = next(flag for flag in self.params if isinstance(flag, _Flag) and not flag.is_flag)
        formatter.write_paragraph()
        formatter.write_text(f"Each flag can be set by a variable, such as {first.envvar} for {first.opts[0]}.")


def variable_for(key: str) -> str:
    return "TOKENPORT_" + key.replace("-", "_").upper()


def option(*names: str, **settings: Any) -> Callable[[Command], Command]:
    """A `click.option` that also reads TOKENPORT_<FLAG>, and shows its default in the help."""
    flag = next(name for name in names if name.startswith("--")).split("/")[0]
    variable = variable_for(flag.removeprefix("--"))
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


model_argument = click.argument("model", type=os.path.expanduser, required=False, envvar="TOKENPORT_MODEL")
