"""`tokenport gateway`: the API tier alone."""

import logging
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tokenport._access.key_file import KeyFile
from tokenport._access.reloading import Reloader, on_hangup
from tokenport._keys import key_metadata
from tokenport_cli.access import (
    allowed_hosts,
    read_caller_tls,
    warn_if_public,
)
from tokenport_cli.addresses import Address
from tokenport_cli.flags import (
    SectionedCommand,
    option,
    section,
)
from tokenport_cli.lifeline import DRAIN, RELOAD, at_end_of_input
from tokenport_cli.settings import flags_for, pick, settings_of
from tokenport_cli.site import PROCESS_SETTINGS, SITE_SETTINGS, Access
from tokenport_cli.values import COUNT, FIRST_KEY, GUARD_FILE, WAIT, host_and_port
from tokenport_cli.workers import run_workers
from tokenport_gateway.limits import HttpLimits
from tokenport_server.errors import StartupError
from tokenport_telemetry.logs import as_line, set_up_logs

if TYPE_CHECKING:
    from uvicorn import Server

    from tokenport import Tls

_OPEN_FILES = 2**16


def _addresses(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> list[str]:
    try:
        return [host_and_port(address) for value in values for address in value.split(",") if address]
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@click.command(cls=SectionedCommand)
@option(
    "--backend",
    "backends",
    metavar="HOST:PORT",
    multiple=True,
    default=["127.0.0.1:50051"],
    callback=_addresses,
    help="A model server, or a DNS name for all of them. They may start later. Repeat it for several.",
)
@option("--mesh", is_flag=True, help="Each --backend is a service mesh or a proxy: dial its name, not its addresses.")
@option(
    "--max-resumes",
    type=click.IntRange(min=0),
    default=3,
    help="How often one call may go on at another replica; 0 turns that off.",
)
@option(
    "--resume-timeout",
    type=WAIT,
    default=30,
    metavar="SECONDS",
    help="How long a call that has lost its replica waits for another.",
)
@flags_for(
    [
        pick(PROCESS_SETTINGS, "grace_period", "How long open requests get to finish after SIGTERM."),
        *(pick(SITE_SETTINGS, field) for field in ("host", "port", "cors_origin", "path_prefix")),
        pick(SITE_SETTINGS, "admin_key", "Allows POST /shutdown, which stops this gateway, and a trainer's routes."),
        *settings_of(Access),
    ]
)
@option("--workers", type=COUNT, default=1, help="Processes that share the port; one uses one core.")
@section(
    "Access to the model servers",
    option("--backend-key", type=FIRST_KEY, metavar="KEY", help="The API key that the model servers ask for."),
    option("--backend-key-file", type=GUARD_FILE, metavar="FILE", help="A file whose first line is that key."),
    option(
        "--backend-tls", is_flag=True, help="Use TLS to the model servers. --backend-ca and --backend-cert imply it."
    ),
    option(
        "--backend-ca",
        type=GUARD_FILE,
        metavar="FILE",
        help="The authority that signed the model servers' certificates.",
    ),
    option(
        "--backend-cert",
        type=GUARD_FILE,
        metavar="FILE",
        help="A certificate to show the model servers, for mutual TLS.",
    ),
    option("--backend-cert-key", type=GUARD_FILE, metavar="FILE", help="The private key of --backend-cert."),
)
@flags_for([*settings_of(HttpLimits), pick(PROCESS_SETTINGS, "log_format")])
@click.option("--model-server-metrics-port", type=int, hidden=True)
@click.option("--model-server-grpc-port", type=int, hidden=True)  # the one for callers, which --backend may not be
@click.option("--counts-folder", type=Path, hidden=True)  # shared with the model server of `serve`
@click.option("--piped-key-file", envvar="TOKENPORT_PIPED_KEY_FILE", hidden=True)  # its text, as `serve` has read it
@click.option("--exit-with-stdin", is_flag=True, hidden=True)
def gateway(
    backends: list[str],
    mesh: bool,
    max_resumes: int,
    resume_timeout: float,
    grace_period: float,
    host: str,
    port: int,
    workers: int,
    cors_origin: tuple[str, ...],
    path_prefix: str | None,
    admin_key: str | None,
    api_key: tuple[str, ...],
    api_key_file: str | None,
    redis_url: str | None,
    tls_cert: str | None,
    tls_key: str | None,
    allowed_host: tuple[str, ...],
    backend_key: str | None,
    backend_key_file: str | None,
    backend_tls: bool,
    backend_ca: str | None,
    backend_cert: str | None,
    backend_cert_key: str | None,
    log_format: str,
    model_server_metrics_port: int | None,
    model_server_grpc_port: int | None,
    counts_folder: Path | None,
    piped_key_file: str | None,
    exit_with_stdin: bool,
    **limits: int,
) -> None:
    """Serve HTTP and the playground, in front of model servers."""
    set_up_logs(log_format)
    from tokenport._access.stores import open_store
    from tokenport._tls import read_identity
    from tokenport_gateway.playground import GrpcPort
    from tokenport_gateway.server import listen

    try:
        key_file = KeyFile(api_key_file, piped_key_file) if api_key_file else None
        open_store(redis_url, None)
        read_identity(tls_cert, tls_key)
        own_key_file = KeyFile(backend_key_file) if backend_key_file else None
        tls = read_caller_tls(backend_tls, backend_ca, backend_cert, backend_cert_key)
        if not (api_key or key_file):
            warn_if_public(host, "HTTP")
        with Address(host, port).binding("--port"):
            listener = listen(host, port)
    except (ValueError, StartupError) as error:
        raise click.ClickException(str(error)) from None
    _allow_many_connections()
    if model_server_grpc_port:
        grpc_port = GrpcPort(model_server_grpc_port, tls=bool(tls_cert))
    else:
        grpc_port = GrpcPort(int(backends[0].rpartition(":")[2]), tls=bool(tls)) if backends else GrpcPort()
    make_server = partial(
        _make_server,
        backends=backends,
        routing={"feeds": True, "mesh": mesh, "max_resumes": max_resumes, "resume_seconds": resume_timeout},
        backend_tls=tls,
        backend_key=backend_key,
        backend_key_file=own_key_file,
        redis_url=redis_url,
        counts_folder=counts_folder,
        exit_with_stdin=exit_with_stdin,
        model_server_port=model_server_metrics_port,
        grpc_port=grpc_port,
        cors_origins=cors_origin,
        hosts=allowed_hosts(host, allowed_host, cors_origin),
        admin_key=admin_key,
        grace_seconds=grace_period,
        api_keys=api_key,
        key_file=key_file,
        path_prefix=path_prefix or "",
        tls_cert=tls_cert,
        tls_key=tls_key,
        limits=HttpLimits(**limits),
    )
    on_hangup(None)  # until there is something to reload, in the workers too
    address = Address(host, listener.getsockname()[1])
    click.echo(as_line(f"Gateway listening on {'https' if tls_cert else 'http'}://{address}"))
    if workers > 1 and not exit_with_stdin:  # one model server cannot keep two busy
        sys.exit(run_workers(workers, make_server, listener))
    make_server(None).run([listener])


def _make_server(
    workers_folder: Path | None,
    *,
    backends: list[str],
    routing: dict[str, Any],
    backend_tls: "Tls | None",
    backend_key: str | None,
    backend_key_file: KeyFile | None,
    redis_url: str | None,
    counts_folder: Path | None,
    exit_with_stdin: bool,
    model_server_port: int | None,
    **settings: Any,
) -> "Server":
    """Runs in each worker, so its arguments are plain data."""
    from tokenport._access.limiter import Limiter
    from tokenport._access.stores import open_store
    from tokenport._pool import Pool, PoolOptions
    from tokenport_gateway.core.scrape import Neighbours
    from tokenport_gateway.core.watch import watched
    from tokenport_gateway.server import create_server

    def metadata() -> tuple[tuple[str, str], ...]:
        return key_metadata(backend_key or (backend_key_file.secrets[0] if backend_key_file else None))

    logging.basicConfig(format="%(message)s")  # unless they are JSON
    logging.getLogger("tokenport").setLevel(logging.INFO)
    credentials, reloader = backend_tls.credentials() if backend_tls else None, Reloader()
    pool = Pool(backends, watched(PoolOptions(**routing, credentials=credentials, metadata=metadata)))
    if backend_key_file:
        reloader.watch([backend_key_file.path], backend_key_file.reload)
    if tls := backend_tls:
        reloader.watch(
            [str(file) for file in (tls.ca, tls.cert, tls.key) if file], lambda: pool.use_credentials(tls.credentials())
        )
    limiter = Limiter(open_store(redis_url, counts_folder or workers_folder))
    neighbours = Neighbours(workers_folder, model_server_port)
    server = create_server(pool, neighbours=neighbours, limiter=limiter, reloader=reloader, **settings)
    on_hangup(reloader.hurry)
    if exit_with_stdin:
        orders = {RELOAD: reloader.hurry, DRAIN: pool.drain}
        at_end_of_input(lambda: setattr(server, "should_exit", True), lambda byte: orders.get(byte, tuple)())
    return server


def _allow_many_connections() -> None:
    """Each stream is an open file, and a shell often allows only 256 or 1,024 unless a process asks for more."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < _OPEN_FILES:
            with suppress(ValueError, OSError):  # macOS has a further cap of its own
                resource.setrlimit(resource.RLIMIT_NOFILE, (hard if 0 <= hard < _OPEN_FILES else _OPEN_FILES, hard))
