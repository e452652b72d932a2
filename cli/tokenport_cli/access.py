"""The keys and certificates that guard a port, as both tiers' commands read them."""

import ipaddress
import socket
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from tokenport._hosts import ANY_HOST, AllowedHosts, host_name
from tokenport_cli.flags import option, stacked
from tokenport_cli.values import GUARD_FILE, first_key
from tokenport_telemetry.logs import as_line

if TYPE_CHECKING:
    from tokenport import Tls

caller_key_option = option("--api-key", type=first_key, metavar="KEY", help="The key that the server asks for.")

caller_tls_flags = stacked(
    option("--tls", is_flag=True, help="Use TLS for gRPC. --ca and --cert imply it."),
    option("--ca", type=GUARD_FILE, metavar="FILE", help="The authority that signed the server's certificate."),
    option("--cert", type=GUARD_FILE, metavar="FILE", help="A certificate to show, for mutual TLS."),
    option("--cert-key", type=GUARD_FILE, metavar="FILE", help="The private key of --cert."),
)


def read_caller_tls(tls: bool, ca: str | None, cert: str | None, cert_key: str | None) -> "Tls | None":
    """Raises ValueError if a file cannot be used."""
    if not (tls or ca or cert or cert_key):
        return None
    from tokenport import Tls

    files = Tls(ca, cert, cert_key)
    files.credentials()
    return files


def warn_if_public(host: str, api: str) -> None:
    """For a port that asks for no key."""
    if _is_public(host):
        warning = f"Warning: anyone who can reach {host} can use the {api} API. Set --api-key."
        click.echo(as_line(warning, "WARNING"), err=True)


def allowed_hosts(host: str, given: Sequence[str], origins: Sequence[str] = ()) -> AllowedHosts:
    """For a port that listens on `host`. Off the loopback its names are unknown, unless some are given."""
    if not given and _is_public(host):
        return ANY_HOST
    others = (host_name(each) for each in (host, *origins) if "*" not in each)
    return AllowedHosts((*given, *filter(None, others)))


def _is_public(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host, None)
    except (OSError, UnicodeError):  # binding says what is wrong with the name
        return False
    return not all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in found)
