"""Child processes for work that cannot be interrupted. Each prints a line once it runs, and answers a line with a line.

A child that has answered is kept for the next question, since starting one takes a tenth of a second.
"""

import json
import subprocess
import sys
import weakref
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, Full, Queue
from typing import Any

Child = subprocess.Popen[bytes]


class Children:
    """For any thread. No process starts before it is needed, and the idle ones end with this object."""

    def __init__(self, module: str, most_idle: int) -> None:
        self._module = module
        self._idle: Queue[Child] = Queue(most_idle)
        weakref.finalize(self, _end_all, self._idle)

    def ask(self, question: object, wanted: "Future[Any] | None" = None) -> Any:
        """The answer, as JSON, or None if the child ended first. It is killed as soon as `wanted` is done."""
        child = self._take()
        held = [child]  # whichever thread takes it from here decides whether it lives

        def abandon(_: object) -> None:
            with suppress(IndexError):
                held.pop().kill()

        if wanted:
            wanted.add_done_callback(abandon)
        line = _exchange(child, question)
        with suppress(IndexError, Full):
            if held.pop() and line:
                self._idle.put_nowait(child)
                return json.loads(line)
        _end(child)
        return json.loads(line) if line.endswith(b"\n") else None

    def _take(self) -> Child:
        with suppress(Empty):
            while (child := self._idle.get_nowait()).poll() is not None:
                _end(child)
            return child
        command = [sys.executable, "-P", "-m", self._module]
        child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        assert child.stdout
        if not child.stdout.readline():
            _end(child)
            raise RuntimeError(f"The process {self._module} did not start.")
        return child


def _exchange(child: Child, question: object) -> bytes:
    assert child.stdin
    assert child.stdout
    with suppress(BrokenPipeError):
        child.stdin.write(json.dumps(question).encode() + b"\n")
        child.stdin.flush()
    return child.stdout.readline()


def _end(child: Child) -> None:
    child.kill()
    with suppress(BrokenPipeError):
        child.communicate()


def _end_all(children: Queue[Child]) -> None:
    while not children.empty():
        _end(children.get())
