"""A folder whose files decide what a model answers, so that nobody else may write to it."""

import os
import stat
from pathlib import Path


def make_private_folder(folder: Path) -> None:
    """It may exist already. Raises OSError."""
    folder.parent.mkdir(0o700, parents=True, exist_ok=True)
    folder.mkdir(0o700, exist_ok=True)
    status = folder.stat()
    check_owner(status)
    if os.name == "posix" and stat.S_IMODE(status.st_mode) & 0o077:
        folder.chmod(status.st_mode & 0o700)


def check_owner(status: os.stat_result) -> None:
    """Of a folder or a file. Raises OSError."""
    if os.name == "posix" and status.st_uid != os.geteuid():
        raise PermissionError(0, "it belongs to another user")
