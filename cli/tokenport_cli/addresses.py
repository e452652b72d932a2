"""The addresses that the servers listen on."""

import os
import socket
from typing import NamedTuple

from tokenport_server.errors import StartupError

_LOOPBACK_OF_ANY = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def reachable(self) -> "Address":
        """What a caller on this machine dials."""
        return Address(_LOOPBACK_OF_ANY.get(self.host, self.host), self.port)

    def check_free(self, flag: str) -> None:
        """Fail now, in one line, where a server would fail later in many. `flag` is the one that sets the port."""
        try:
            family = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)[0][0]
            socket.create_server(self, family=family).close()
        except (socket.gaierror, UnicodeError) as error:
            raise StartupError(f"{self.host!r} is not a known host. Check --host.") from error
        except OSError as error:
            cause = os.strerror(error.errno or 0)
            raise StartupError(f"Cannot listen on {self}: {cause}. Choose another {flag} or --host.") from error
