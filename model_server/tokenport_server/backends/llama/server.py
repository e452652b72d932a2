"""A llama-server of our own: on loopback, with a key that only we know."""

import asyncio
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from contextlib import suppress
from typing import IO, cast

from tokenport_server.errors import StartupError
from tokenport_server.options import EngineOptions

# A copy over a mapped file would change the weights. Releases name the setting differently, and refuse a flag that
# they do not know, but not a variable.
_UNMAPPED = {"LLAMA_ARG_LOAD_MODE": "none", "LLAMA_ARG_LAZY_MODE": "off", "LLAMA_ARG_MMAP": "0"}


class LlamaServer:
    """Making one starts it. A thread reads its output, for the reasons that `backends.process` gives."""

    def __init__(self, options: EngineOptions) -> None:
        program = shutil.which("llama-server")
        if program is None:
            raise StartupError(
                "--engine llama.cpp needs llama-server on the PATH. Install llama.cpp (Homebrew, winget and"
                " conda-forge have it), or give --llama-url."
            )
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url, self.key = f"http://127.0.0.1:{port}", secrets.token_hex(24)
        self.exited = asyncio.Event()
        self._last_lines: deque[str] = deque(maxlen=100)
        # The last of a repeated flag counts, so the operator's cannot move the server.
        command = [program, *_flags(options), "--model", options.path, "--host", "127.0.0.1", "--port", str(port)]
        self._guard = subprocess.Popen(
            [sys.executable, "-P", "-m", "tokenport_server.backends.llama.guard", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=_UNMAPPED | dict(os.environ) | {"LLAMA_API_KEY": self.key},  # other users can read a command line
            process_group=0,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        threading.Thread(target=self._read, args=(asyncio.get_running_loop(),), name="llama", daemon=True).start()

    @property
    def cause_of_exit(self) -> str:
        """Its first complaint is the cause, and later ones follow from it."""
        lines = [*self._last_lines]
        complaint = next((line for line in lines if re.search("error|failed", line, re.IGNORECASE)), "")
        return f"llama-server exited with status {self._guard.returncode}. {complaint[:300]}".strip()

    async def stop(self) -> None:
        cast(IO[bytes], self._guard.stdin).close()
        if sys.platform != "win32" and not self.exited.is_set():
            with suppress(OSError):
                os.killpg(self._guard.pid, signal.SIGKILL)  # in case the guard itself was killed
        await self.exited.wait()

    def _read(self, loop: asyncio.AbstractEventLoop) -> None:
        with cast(IO[bytes], self._guard.stdout) as output:
            for line in output:
                self._last_lines.append(line.decode(errors="replace").strip())
        self._guard.wait()
        with suppress(RuntimeError):  # the loop has closed, so nobody is listening
            loop.call_soon_threadsafe(self.exited.set)


def _flags(options: EngineOptions) -> list[str]:
    values = {
        "--ctx-size": options.context_length,
        "--parallel": options.max_sequences,
        "--batch-size": options.step_tokens,
        "--threads": options.threads,
    }
    flags = [str(word) for flag, value in values.items() if value for word in (flag, value)]
    # Sequences share one context, as they share our cache. Its own template would be parsed, and may be refused.
    flags += ["--kv-unified", "--chat-template", "chatml"]
    if options.device:
        flags += ["--device", _device_name(options.device)]
    for argument in options.llama_args:  # llama-server takes a flag and its value only as two words
        words = re.split("[ =]", argument, maxsplit=1) if argument.startswith("-") else [argument]
        flags += map(os.path.expanduser, words)
    return flags


def _device_name(device: str) -> str:
    """llama.cpp's name for one of torch's devices. Its own names, such as Vulkan0, pass as they are."""
    kind, _, index = device.partition(":")
    return {"cpu": "none", "cuda": f"CUDA{index or 0}", "mps": f"MTL{index or 0}"}.get(kind, device)
