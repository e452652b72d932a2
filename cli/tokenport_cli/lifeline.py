"""How a child process learns that its parent has gone."""

import os
import sys
import threading
from collections.abc import Callable

RELOAD, DRAIN = b"r", b"d"  # what `serve` tells its gateway


def at_end_of_input(action: Callable[[], None], on_byte: Callable[[bytes], object] = len) -> None:
    """A parent's end of a pipe closes however it dies, on every platform. Until then, each byte is an order."""

    def wait() -> None:
        while byte := os.read(sys.stdin.fileno(), 1):  # unbuffered: a thread with stdin's lock would abort the exit
            on_byte(byte)
        action()

    threading.Thread(target=wait, daemon=True).start()
