"""The C allocator's heap. It is apart from `hardware`, so that a process with no torch can use it."""

import psutil


def release_memory() -> None:
    """Give the system what has been freed. glibc would keep hundreds of megabytes of it."""
    if hasattr(psutil, "heap_trim"):  # musl has none
        psutil.heap_trim()
