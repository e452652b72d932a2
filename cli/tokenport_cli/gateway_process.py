"""The gateway as a child of `tokenport serve`."""

import asyncio
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from typing import TextIO, cast

from tokenport_cli.addresses import Address
from tokenport_server.errors import StartupError

_LISTENING = re.compile(r"Gateway listening on http://.*:(\d+)")
_EXIT_SECONDS = 3


class GatewayProcess:
    """The child exits when its input closes, so it ends with this process even after SIGKILL."""

    _child: subprocess.Popen[str]

    def __init__(self, address: Address, cors_origins: Sequence[str], admin_key: str | None) -> None:
        self.address = address
        self._cors_origins = cors_origins
        self._admin_key = admin_key
        self._listening = asyncio.Event()

    def start(self, backend: Address) -> None:
        self.address.check_free("--port")
        flags = [f"--backend={backend}", f"--host={self.address.host}", f"--port={self.address.port}"]
        flags += [f"--cors-origin={origin}" for origin in self._cors_origins]
        # A process group of its own keeps the terminal's Ctrl-C from the child: this process decides when it ends.
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", "tokenport_cli", "gateway", "--exit-with-stdin", *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "TOKENPORT_ADMIN_KEY": self._admin_key or ""},  # any user can read a command line
            text=True,
            process_group=0,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )

    async def watch(self) -> None:
        """Learn the real port and pass the child's output on. Returns when the child exits, or raises StartupError."""
        output = cast(TextIO, self._child.stdout)
        while line := await asyncio.to_thread(output.readline):
            if match := _LISTENING.match(line):
                self.address = self.address._replace(port=int(match[1]))
                self._listening.set()
                break
        await asyncio.to_thread(shutil.copyfileobj, output, sys.stdout, 1)
        if status := await asyncio.to_thread(self._child.wait):
            raise StartupError(f"The gateway exited with status {status}.")

    async def ready(self) -> None:
        """Return when a request to the gateway would be answered."""
        await self._listening.wait()
        while not await asyncio.to_thread(self._is_healthy):  # noqa: ASYNC110 (another process has no event to await)
            await asyncio.sleep(0.05)

    async def stop(self) -> None:
        cast(TextIO, self._child.stdin).close()
        with suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self._child.wait, _EXIT_SECONDS)
        self._child.kill()

    def _is_healthy(self) -> bool:
        with suppress(OSError, HTTPException), closing(HTTPConnection(*self.address.reachable(), timeout=1)) as http:
            http.request("GET", "/health")
            return http.getresponse().status == 200
        return False
