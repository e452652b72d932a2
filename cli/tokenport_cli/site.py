"""What an operator chooses about a server, apart from its models."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal

from tokenport_cli.settings import settings_of
from tokenport_gateway.limits import HttpLimits
from tokenport_server.limits import RequestLimits
from tokenport_server.options import Flag

_access, _logs = partial(Flag, section="Access"), partial(Flag, section="Logs and metrics")
_several = partial(Flag, section="Several models")


@dataclass(frozen=True, kw_only=True)
class Access:
    """Of a port, in either tier."""

    api_key: Annotated[Sequence[str], _access("A key that callers must send. Repeat it for several.", "key")] = ()
    api_key_file: Annotated[
        str | None, _access("More such keys, one to a line, each perhaps with a name and limits.", "secret file")
    ] = None
    redis_url: Annotated[
        str | None,
        _access("A Valkey or Redis through which servers share keys' counts.", default="in memory", metavar="URL"),
    ] = None
    tls_cert: Annotated[str | None, _access("Serve over TLS, with this PEM certificate chain.", "secret file")] = None
    tls_key: Annotated[str | None, _access("The private key of --tls-cert.", "secret file")] = None
    allowed_host: Annotated[
        Sequence[str],
        _access(
            "A name that HTTP answers to, besides localhost and IP addresses; * means any. Repeat it for several.",
            "host pattern",
            default="any, unless --host is a loopback address",
        ),
    ] = ()


@dataclass(frozen=True, kw_only=True)
class Site(RequestLimits, HttpLimits, Access):
    """Of a model server, and of the gateway that `serve` and `Server` put in front of it."""

    host: Annotated[str, Flag("The address to listen on.", "host")] = "127.0.0.1"
    # With None, there is no gateway.
    port: Annotated[int | None, Flag("The port of the OpenAI API; 0 picks a free one.", "port")] = 8000
    grpc_port: Annotated[int, Flag("The port of the gRPC API; 0 picks a free one.", "port")] = 50051
    cors_origin: Annotated[
        Sequence[str],
        Flag(
            "A web origin that may call the API, besides localhost and editors; * means any. Repeat it for several.",
            metavar="ORIGIN",
        ),
    ] = ()
    path_prefix: Annotated[
        str | None, Flag("Also serve HTTP under this path, for a proxy that passes it on.", metavar="/PATH")
    ] = None
    request_log: Annotated[
        str | None, _logs("Write a JSON line for each request; rotated daily, 30 are kept.", "file")
    ] = None
    log_content: Annotated[bool, _logs("Put prompts, grammars and answers in the request log too.")] = False
    metrics_port: Annotated[
        int | None, _logs("Serve the model server's metrics on this port, at /metrics.", "port")
    ] = None
    admin_key: Annotated[
        str | None, _access("Allows loading, unloading, new weights, sleep and POST /shutdown.", "key", default="off")
    ] = None
    tls_client_ca: Annotated[
        str | None, _access("Mutual TLS: gRPC callers must have a certificate that it signed.", "secret file")
    ] = None
    health_port: Annotated[
        int | None, _access("Also serve gRPC health, and nothing else, on this port without TLS.", "port")
    ] = None

    @property
    def has_keys(self) -> bool:
        return bool(self.api_key) or self.api_key_file is not None

    @property
    def scheme(self) -> str:
        return "https" if self.tls_cert else "http"


@dataclass(frozen=True, kw_only=True)
class Process:
    """Of a command, which has its process to itself."""

    grace_period: Annotated[
        float, Flag("How long open calls get to finish after SIGTERM. The rest then move to another replica.", "wait")
    ] = 25
    log_format: Annotated[
        Literal["text", "json"], _logs("json makes every line an object, and adds one for each request.")
    ] = "text"
    max_loaded: Annotated[int | None, _several("The most models in memory at once.", default="all that fit")] = None
    preload: Annotated[
        Sequence[str],
        _several("A model to load at the start; health waits for it. Repeat it for several.", metavar="NAME"),
    ] = ()
    idle_unload: Annotated[
        int | None,
        _several("Unload a model that has had no request for this long.", default="never", metavar="SECONDS"),
    ] = None


SITE_SETTINGS, PROCESS_SETTINGS = settings_of(Site), settings_of(Process)
