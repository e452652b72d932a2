"""The failures that are worded for a user. Any other exception is a bug."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum

# Begins each refusal of an image. At these words Claude Code drops the image and goes on; otherwise the image stays in
# its history, and fails every later request.
IMAGE_REFUSED = "Could not process image"


class StartupError(Exception):
    """A model cannot be served. The message is one line: the cause, and what to try."""


class MemoryShortage(StartupError):
    """A model does not fit now, but may once another has been unloaded."""


class Reason(StrEnum):
    """Why a request failed. These names reach clients, so they never change."""

    INVALID_VALUE = "INVALID_VALUE"
    UNSUPPORTED = "UNSUPPORTED"
    CONTEXT_LENGTH_EXCEEDED = "CONTEXT_LENGTH_EXCEEDED"
    SCHEMA_MISMATCH = "SCHEMA_MISMATCH"
    MODEL_NOT_FOUND = "MODEL_NOT_FOUND"
    MODEL_LOAD_FAILED = "MODEL_LOAD_FAILED"
    MODEL_ASLEEP = "MODEL_ASLEEP"
    FINGERPRINT_MISMATCH = "FINGERPRINT_MISMATCH"
    MODEL_NOT_ALLOWED = "MODEL_NOT_ALLOWED"
    RATE_LIMITED = "RATE_LIMITED"
    ADMIN_OFF = "ADMIN_OFF"
    INVALID_KEY = "INVALID_KEY"
    OVERLOADED = "OVERLOADED"
    READER_STALLED = "READER_STALLED"
    UNAVAILABLE = "UNAVAILABLE"
    INTERNAL = "INTERNAL"


class RequestError(Exception):
    """One request failed, and no other is harmed. `field` is a path into the protobuf request."""

    def __init__(self, message: str, field: str = "", reason: Reason = Reason.INVALID_VALUE) -> None:
        super().__init__(message)
        self.field = field
        self.reason = reason


def one_line(error: Exception) -> str:
    return (" ".join(str(error).split())[:300].rstrip(".") or type(error).__name__) + "."


def is_out_of_memory(error: Exception) -> bool:
    """torch's is known by its name, so that the engine need not import torch. Only CUDA's allocator raises it."""
    named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    signs = ("DefaultCPUAllocator", "out of memory", "Cannot allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return named or any(sign in str(error) for sign in signs)


@contextmanager
def explained(model: str, device: str, shortage: str) -> Iterator[None]:
    """Turn any failure into a StartupError. `shortage` says what the memory was for, and which settings free it."""
    try:
        yield
    except StartupError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise MemoryShortage(f"Too little memory on {device} {shortage}") from error
        raise StartupError(f"{model} does not run: {one_line(error)}") from error
