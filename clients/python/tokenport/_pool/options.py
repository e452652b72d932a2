"""What a pool's owner may choose."""

import socket
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import grpc


def _look_up(host: str) -> list[str]:
    return [str(address[0]) for *_, address in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]


@dataclass(frozen=True, kw_only=True)
class PoolOptions:
    mesh: bool = False  # each name is a proxy that picks the replica, so it is dialled as it is
    feeds: bool = False  # many calls at a replica share one stream for their deltas; needs an event loop
    max_resumes: int = 3  # for one call, so that a request that kills its replica cannot kill them all
    resume_seconds: float = 30.0  # how long a call that has lost its replica waits for another
    credentials: grpc.ChannelCredentials | None = None
    metadata: Callable[[], Sequence[tuple[str, str]]] = tuple  # asked for each call, in the caller's context
    on_resume: Callable[[], object] = lambda: None  # another replica has taken a call over
    resolve: Callable[[str], Iterable[str]] = _look_up  # a host's IP addresses; may block, and raise OSError
