"""A model server that lives as long as one command. Run as a module, this file is that server."""

import os
import queue
import re
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, TextIO, cast

import click

from tokenport_cli.flags import variable_for
from tokenport_cli.lifeline import at_end_of_input
from tokenport_cli.main import main
from tokenport_cli.screen import is_watched, note

# For each command: its flags for free ports, and its address in the banner, which comes once the model is ready.
_COMMANDS = {
    "model-server": (["--port=0"], re.compile(r"gRPC +(\S+)")),
    "serve": (["--port=0", "--grpc-port=0"], re.compile(r"OpenAI API +(\S+)")),
}
_LAST_LINES = 20
_EXIT_SECONDS = 10

server_flags_argument = click.argument("server_flags", nargs=-1, metavar="[-- SERVER_FLAGS]")


@contextmanager
def own_server(
    command: Literal["model-server", "serve"], model: str, flags: Sequence[str] = ()
) -> Iterator[tuple[str, str]]:
    """Its address, for gRPC or else for HTTP, and its key. Its output is shown only if it fails, as a ValueError."""
    from tokenport_cli.model_settings import MODEL_SETTINGS

    ports, address_line = _COMMANDS[command]
    if is_watched():
        note(f"Starting {model}. The first start also downloads it and compiles the kernels.")
    key = secrets.token_urlsafe()  # other users of this machine can reach its port
    # Variables that are meant for another server, such as its ports and certificates, must not reach this one.
    wanted = {variable_for(setting.key) for setting in MODEL_SETTINGS}
    env = {name: value for name, value in os.environ.items() if name in wanted or not name.startswith("TOKENPORT_")}
    # In a session of its own, it does not get the Ctrl-C that stops an answer.
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, command, *ports, *flags, "--", model],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=env | {"TOKENPORT_API_KEY": key},
        text=True,
        errors="replace",
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    ) as child:
        outcome: queue.SimpleQueue[str | ValueError] = queue.SimpleQueue()
        reader = threading.Thread(target=_follow, args=(child.stdout, address_line, outcome), daemon=True)
        reader.start()
        try:
            if isinstance(address := outcome.get(), ValueError):
                raise address
            yield address, key
        finally:
            cast(TextIO, child.stdin).close()
            reader.join()  # its output ends when the last of its own children has


def _follow(output: Iterable[str], address_line: re.Pattern[str], outcome: queue.SimpleQueue[str | ValueError]) -> None:
    """Reads to the end, or a full pipe would stop the server."""
    last: deque[str] = deque(maxlen=_LAST_LINES)
    for line in output:
        last.append(line)
        if match := address_line.fullmatch(line.strip()):
            outcome.put(match[1])
    said = "".join(last).strip()
    error = re.search(r"^Error: (.*)", said, re.MULTILINE | re.DOTALL)
    outcome.put(ValueError(error[1] if error else f"The server ended as it started.\n{said}".strip()))


def _leave() -> None:
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(_EXIT_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    at_end_of_input(_leave)
    main(prog_name="tokenport")
