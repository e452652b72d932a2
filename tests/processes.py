"""Real `tokenport` processes for tests."""

import re
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
START_SECONDS = 300  # a first start downloads the model and compiles the kernels


class Command:
    """A running `tokenport ARGUMENTS`, with its output so far. Leaving `with` ends it and its children."""

    def __init__(self, *arguments, env=None):
        self.process = subprocess.Popen(
            [sys.executable, "-m", "tokenport_cli", *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            env=env,
        )
        self.output = ""
        self._ended = False
        self._changed = threading.Condition()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        with self.process.stdout as lines:
            for line in lines:
                with self._changed:
                    self.output += line
                    self._changed.notify_all()
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def expect(self, pattern, timeout=START_SECONDS):
        """Wait until the output matches a regular expression, and return the match."""
        with self._changed:
            self._changed.wait_for(lambda: self._ended or re.search(pattern, self.output), timeout)
        match = re.search(pattern, self.output)
        assert match, f"{pattern!r} is not in this output:\n{self.output}"
        return match

    def wait(self, timeout=60):
        """Wait for the end of the process and of its output, and return its status."""
        with self._changed:
            assert self._changed.wait_for(lambda: self._ended, timeout), f"Still running:\n{self.output}"
        return self.process.wait(timeout)

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            family = [psutil.Process(self.process.pid), *self.children()]
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(15)
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        self.process.wait()
        self.process.stdin.close()


@dataclass
class Served:
    url: str  # the gateway's root, without /v1
    grpc_address: str
    model: str
    command: Command


@contextmanager
def serve(model, *flags, env=None):
    """Run `tokenport serve` on free ports, from when it is ready until the block ends."""
    with Command("serve", model, "--port", 0, "--grpc-port", 0, *flags, env=env) as command:
        command.expect(r"curl .*\n")
        yield Served(
            url=command.expect(r"OpenAI API +(\S+)/v1")[1],
            grpc_address=command.expect(r"gRPC +(\S+:\d+)")[1],
            model=command.expect(r"Model +(.+)")[1],
            command=command,
        )
