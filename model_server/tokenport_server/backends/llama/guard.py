"""Runs a command until this process's input closes, which it does however the parent ends."""

import os
import subprocess
import sys
import threading


def main() -> None:
    child = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)

    def end_with_parent() -> None:
        os.read(0, 1)
        child.kill()

    threading.Thread(target=end_with_parent, daemon=True).start()
    status = child.wait()
    os._exit(status if status >= 0 else 128 - status)  # a signal, as a shell reports it


if __name__ == "__main__":
    main()
