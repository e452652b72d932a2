"""The commands that load a model: `serve` and `model-server`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from tokenport_cli.config import Config, read_config
from tokenport_cli.flags import SectionedCommand, model_argument, option, section
from tokenport_cli.model_settings import MODEL_SETTINGS, model_options
from tokenport_cli.other_servers import advice
from tokenport_cli.settings import flags_for, pick, settings_of
from tokenport_cli.site import PROCESS_SETTINGS, SITE_SETTINGS, Process, Site
from tokenport_cli.values import file_path
from tokenport_gateway.limits import HttpLimits
from tokenport_server.backends.spawning import Spawner
from tokenport_server.limits import RequestLimits
from tokenport_telemetry.logs import set_up_logs

_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_OF_THE_GATEWAY = {"port", "cors_origin", "path_prefix", *(setting.field for setting in settings_of(HttpLimits))}
_OF_THE_GATEWAY -= {setting.field for setting in settings_of(RequestLimits)}
_OF_A_MODEL_SERVER = [
    replace(pick(SITE_SETTINGS, "grpc_port"), key="port"),
    *(setting for setting in SITE_SETTINGS if setting.field not in {*_OF_THE_GATEWAY, "grpc_port"}),
]

_config_option = section(
    "Several models",
    option("--config", type=file_path, metavar="FILE", help="A TOML file that lists several models, instead of MODEL."),
)


class _ServerCommand(SectionedCommand):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        given = list(args)
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption:
            for word in given:  # the error names only one letter of a flag such as -ngl
                if instead := advice(word):
                    raise click.UsageError(
                        f"{word.partition('=')[0]} is another server's flag. {instead}", ctx
                    ) from None
            raise


def _check_preload(preload: list[str], names: list[str], most: int | None) -> None:
    if preload and not names:
        raise click.UsageError("--preload names the models of a --config. A lone MODEL is always loaded at the start.")
    if absent := [name for name in preload if name not in names]:
        raise click.UsageError(f"{absent[0]!r} cannot be preloaded. The models are: {', '.join(names)}.")
    if most and len(preload) > most:
        raise click.UsageError(f"{len(preload)} models are to be preloaded, but --max-loaded is {most}.")


def _run(config: Path | None, model: str | None, **given: Any) -> None:
    """`given` has no port if there is no gateway."""
    shared = {setting.field: given.pop(setting.field) for setting in MODEL_SETTINGS}
    if config and (model or shared["name"]):
        raise click.UsageError("--config names the models, so give neither MODEL nor --name with it.")
    try:
        read = read_config(config) if config else Config({}, [{"model": model or _DEFAULT_MODEL}])
    except ValueError as error:
        raise click.ClickException(f"{config}: {error}") from None
    if "port" not in given and "port" in read.server:  # a file that is not meant for `serve` too has only one port
        read.server.setdefault("grpc_port", read.server["port"])
    source = click.get_current_context().get_parameter_source
    given |= {field: value for field, value in read.server.items() if source(field) is ParameterSource.DEFAULT}
    process = Process(**{setting.field: given.pop(setting.field) for setting in PROCESS_SETTINGS})
    site = Site(port=given.pop("port", None), **given)
    set_up_logs(process.log_format)
    if site.log_content and not site.request_log:
        raise click.UsageError("--log-content needs --request-log.")
    if shared["adapters"] and len(read.models) > 1:
        raise click.UsageError('An adapter has one base. In that model\'s table, write adapter = { NAME = "PATH" }.')
    preload = list(dict.fromkeys(process.preload))
    _check_preload(preload, [table["name"] for table in read.models] if config else [], process.max_loaded)
    spawner = Spawner(ahead=config is None and shared["engine"] != "llama.cpp" and not shared["llama_url"])
    from tokenport_cli.running import run
    from tokenport_server.catalog.residency import Limits

    models = [model_options(**shared | table) for table in read.models]
    limits = Limits(process.max_loaded, process.idle_unload)
    run(models, spawner, limits, preload=preload if config else True, grace_seconds=process.grace_period, site=site)


@click.command(cls=_ServerCommand)
@model_argument
@flags_for(MODEL_SETTINGS)
@_config_option
@flags_for([*SITE_SETTINGS, *PROCESS_SETTINGS])
def serve(**given: Any) -> None:
    """Serve a model over gRPC and HTTP, with a playground.

    MODEL is a hub id, a folder, a PEFT adapter, or a GGUF file: a path, org/name:file.gguf or org/name:Q4_K_M.
    It may also be in TOKENPORT_MODEL. The default is HuggingFaceTB/SmolLM2-360M-Instruct.
    """
    _run(**given)


@click.command("model-server", cls=_ServerCommand)
@model_argument
@flags_for(MODEL_SETTINGS)
@_config_option
@flags_for([*_OF_A_MODEL_SERVER, *PROCESS_SETTINGS])
def model_server(**given: Any) -> None:
    """Serve a model over gRPC only.

    MODEL is a hub id, a folder, a PEFT adapter, or a GGUF file: a path, org/name:file.gguf or org/name:Q4_K_M.
    It may also be in TOKENPORT_MODEL.
    """
    if not (given["model"] or given["config"]):
        raise click.UsageError("Give a MODEL, or --config.")
    _run(**given)
