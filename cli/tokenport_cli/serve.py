"""The commands that load a model: `serve` and `model-server`."""

from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from tokenport_cli.access import access_flags, admin_key_option
from tokenport_cli.config import read_config, read_settings
from tokenport_cli.flags import (
    SectionedCommand,
    cors_origin_option,
    grace_period_option,
    host_option,
    limit_flags,
    log_format_option,
    model_argument,
    option,
    parameters,
    section,
    stacked,
)
from tokenport_cli.model_settings import model_flags, model_options, with_model_flags
from tokenport_cli.site import Site
from tokenport_cli.values import COUNT, GUARD_FILE, PORT, file_path
from tokenport_gateway.limits import HttpLimits
from tokenport_server.backends.spawning import Spawner
from tokenport_server.limits import RequestLimits
from tokenport_telemetry.logs import set_up_logs

_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


_residency_flags = stacked(
    option("--max-loaded", type=COUNT, help="The most models in memory at once.", show_default="all that fit"),
    option(
        "--idle-unload",
        type=COUNT,
        metavar="SECONDS",
        help="Unload a model that has had no request for this long.",
        show_default="never",
    ),
)

_server_flags = stacked(
    grace_period_option("How long open calls get to finish after SIGTERM. The rest then move to another replica."),
    section(
        "Several models",
        option(
            "--config", type=file_path, metavar="FILE", help="A TOML file that lists several models, instead of MODEL."
        ),
        _residency_flags,
    ),
    section(
        "Logs and metrics",
        option("--request-log", metavar="FILE", help="Write a JSON line for each request; rotated daily, 30 are kept."),
        option("--log-content", is_flag=True, help="Put prompts, grammars and answers in the request log too."),
        log_format_option,
        option("--metrics-port", type=PORT, help="Serve the model server's metrics on this port, at /metrics."),
    ),
    admin_key_option("Allows loading and unloading by RPC, and POST /shutdown."),
)


_guard_flags = section(
    "Access",
    access_flags,
    option(
        "--tls-client-ca",
        type=GUARD_FILE,
        metavar="FILE",
        help="Mutual TLS: gRPC callers must have a certificate that it signed.",
    ),
    option("--health-port", type=PORT, help="Also serve gRPC health, and nothing else, on this port without TLS."),
)


def _top_flags() -> list[click.Parameter]:
    """Those that the top of a TOML file may set."""
    return parameters(_residency_flags, _guard_flags, limit_flags(RequestLimits, HttpLimits))


def _run(config: Path | None, grace_period: float, log_format: str, **given: Any) -> None:
    set_up_logs(log_format)
    if given["log_content"] and not given["request_log"]:
        raise click.UsageError("--log-content needs --request-log.")
    shared = {key: given.pop(key) for key in ("model", *(str(flag.name) for flag in model_flags()))}
    if config is None:
        tables: list[dict[str, Any]] = [{"model": shared["model"] or _DEFAULT_MODEL}]
    elif shared["model"] or shared["name"]:
        raise click.UsageError("--config names the models, so give neither MODEL nor --name with it.")
    else:
        try:
            tables = read_config(config, model_flags(), _top_flags())
            source = click.get_current_context().get_parameter_source
            settings = read_settings(config, _top_flags())
            given |= {key: value for key, value in settings.items() if source(key) is ParameterSource.DEFAULT}
        except ValueError as error:
            raise click.ClickException(f"{config}: {error}") from None
    if shared["adapters"] and len(tables) > 1:
        raise click.UsageError('An adapter has one base. In that model\'s table, write adapter = { NAME = "PATH" }.')
    spawner = Spawner(ahead=config is None and shared["engine"] != "llama.cpp" and not shared["llama_url"])
    from tokenport_cli.running import run
    from tokenport_server.catalog.residency import Limits

    models = [model_options(**shared | table) for table in tables]
    limits = Limits(given.pop("max_loaded"), given.pop("idle_unload"))
    run(models, spawner, limits, preload=config is None, grace_seconds=grace_period, site=Site(**given))


@click.command(cls=SectionedCommand)
@model_argument
@host_option("The address that both ports listen on.")
@option("--port", type=PORT, default=8000, help="The port of the OpenAI API; 0 picks a free one.")
@option("--grpc-port", type=PORT, default=50051, help="The port of the gRPC API; 0 picks a free one.")
@cors_origin_option
@with_model_flags
@_server_flags
@_guard_flags
@limit_flags(RequestLimits, HttpLimits)
def serve(**given: Any) -> None:
    """Serve a model over gRPC and HTTP, with a playground.

    MODEL is a hub id, a folder, a PEFT adapter, or a GGUF file: a path or org/name:file.gguf.
    It may also be in TOKENPORT_MODEL. The default is HuggingFaceTB/SmolLM2-360M-Instruct.
    """
    _run(**given)


@click.command("model-server", cls=SectionedCommand)
@model_argument
@host_option("The address to listen on.")
@option("--port", type=PORT, default=50051, help="The port of the gRPC API; 0 picks a free one.")
@with_model_flags
@_server_flags
@_guard_flags
@limit_flags(RequestLimits)
def model_server(port: int, **given: Any) -> None:
    """Serve a model over gRPC only.

    MODEL is a hub id, a folder, a PEFT adapter, or a GGUF file: a path or org/name:file.gguf.
    It may also be in TOKENPORT_MODEL.
    """
    if not (given["model"] or given["config"]):
        raise click.UsageError("Give a MODEL, or --config.")
    _run(grpc_port=port, **given)
