"""The gateway as a child of `tokenport serve`."""

import asyncio
import dataclasses
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import TextIO, cast

from tokenport._access.key_file import KeyFile
from tokenport._access.reloading import can_be_reread
from tokenport_cli.addresses import Address
from tokenport_cli.health import probe_http
from tokenport_cli.site import Site
from tokenport_gateway.limits import HttpLimits
from tokenport_server.errors import StartupError

_LISTENING = re.compile(r"Gateway listening on https?://\S*:(\d+)")
_EXIT_SECONDS = 3


class GatewayProcess:
    """The child exits when its input closes, so it ends with this process even after SIGKILL."""

    _child: subprocess.Popen[str]

    def __init__(self, address: Address, site: Site, key_file: KeyFile | None, counts_folder: Path | None) -> None:
        self.address = address
        self._site, self._key_file, self._counts_folder = site, key_file, counts_folder
        self._listening = asyncio.Event()

    def start(self, backend: Address, backend_key: str, metrics_port: int, grpc_port: int) -> None:
        self.address.check_free("--port")
        flags = [f"--backend={backend}", f"--host={self.address.host}", f"--port={self.address.port}"]
        flags += [f"--model-server-metrics-port={metrics_port}", f"--model-server-grpc-port={grpc_port}"]
        flags += [f"--counts-folder={self._counts_folder}"] if self._counts_folder else []
        # A process group of its own keeps the terminal's Ctrl-C from the child: this process decides when it ends.
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", "tokenport_cli", "gateway", "--exit-with-stdin", *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self._environment(backend_key),
            text=True,
            process_group=0,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )

    async def watch(self) -> None:
        """Learn the real port and pass the child's output on. Returns when the child exits, or raises StartupError."""
        output = cast(TextIO, self._child.stdout)
        while line := await asyncio.to_thread(output.readline):
            if match := _LISTENING.search(line):
                self.address = self.address._replace(port=int(match[1]))
                self._listening.set()
                break
        await asyncio.to_thread(shutil.copyfileobj, output, sys.stdout, 1)
        if status := await asyncio.to_thread(self._child.wait):
            raise StartupError(f"The gateway exited with status {status}.")

    async def ready(self) -> None:
        """Return when a request to the gateway would be answered."""
        await self._listening.wait()
        url = f"{self._site.scheme}://{self.address.reachable()}"
        while await asyncio.to_thread(probe_http, url, 1):  # noqa: ASYNC110 (another process has no event to await)
            await asyncio.sleep(0.05)

    def tell(self, order: bytes) -> None:
        """Unlike a signal, this waits for a child that is still starting."""
        with suppress(OSError, ValueError):  # it has ended
            os.write(cast(TextIO, self._child.stdin).fileno(), order)

    async def stop(self) -> None:
        cast(TextIO, self._child.stdin).close()
        with suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self._child.wait, _EXIT_SECONDS)
        self._child.kill()

    def _environment(self, backend_key: str) -> dict[str, str]:
        """Keys go here, since any user can read a command line. What the site leaves unset is not inherited."""
        shared = ["admin_key", "api_key_file", "redis_url", "tls_cert", "tls_key", "path_prefix"]
        shared += [field.name for field in dataclasses.fields(HttpLimits)]
        settings = {name: getattr(self._site, name) for name in shared}
        piped = self._key_file.text if self._key_file and not can_be_reread(self._key_file.path) else None
        settings |= {"api_key": "\n".join(self._site.api_key), "piped_key_file": piped, "backend_key": backend_key}
        settings |= {name: " ".join(getattr(self._site, name)) for name in ("allowed_host", "cors_origin")}
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("TOKENPORT_BACKEND")}
        ours = {f"TOKENPORT_{name.upper()}": value for name, value in settings.items()}
        return {name: str(value) for name, value in (inherited | ours).items() if value or name not in ours}
