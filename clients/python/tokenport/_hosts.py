"""Which names an HTTP port answers to, in both tiers.

A web page can point its own name at 127.0.0.1, and its browser then lets it read a local port as part of its own site.
Only the Host header gives that away.
"""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

_LOCAL = ("localhost", "*.localhost", "host.docker.internal")  # no web site can have these


@dataclass(frozen=True)
class AllowedHosts:
    """Any IP address, this machine's fixed names, and `names`, in which * stands for any text."""

    names: Sequence[str] = ()

    def refusal(self, header: str) -> str | None:
        """Why a request with this Host header is refused, if it is. A browser always sends one."""
        name = host_name(header)
        if not header or _is_address(name) or any(fnmatchcase(name, each) for each in (*_LOCAL, *self.names)):
            return None
        return f"Requests for the host {header!r} are refused. To allow it, start the server with --allowed-host."


ANY_HOST = AllowedHosts(("*",))


def host_name(text: str) -> str:
    """The host in a URL or in HOST:PORT, in lower case and without a final dot. Empty if there is none."""
    try:
        return (urlsplit(text if "://" in text else f"//{text}").hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
