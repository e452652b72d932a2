"""The settings of a model server, and of the gateway that `serve` puts in front of it."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenport_gateway.limits import HttpLimits
from tokenport_server.limits import RequestLimits


@dataclass(frozen=True, kw_only=True)
class Site(RequestLimits, HttpLimits):
    """What an operator chooses about a server, apart from its models. The fields are named for the flags."""

    host: str
    grpc_port: int
    port: int | None = None  # None: there is no gateway
    cors_origin: Sequence[str] = ()
    allowed_host: Sequence[str] = ()
    admin_key: str | None
    request_log: str | None
    log_content: bool
    api_key: Sequence[str] = ()
    api_key_file: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_client_ca: str | None = None
    health_port: int | None = None
    metrics_port: int | None = None

    @property
    def has_keys(self) -> bool:
        return bool(self.api_key) or self.api_key_file is not None

    @property
    def scheme(self) -> str:
        return "https" if self.tls_cert else "http"
