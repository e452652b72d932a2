"""The bound on requests that wait. It belongs to the event loop."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from tokenport_server.errors import Reason, RequestError


@dataclass(frozen=True, slots=True)
class Place:
    tenant: bytes
    leave: Callable[[], None]  # may be called again and again


class Admission:
    """A full queue still takes a tenant that has less than an even share of it, so a flood refuses only itself.

    Nothing that was accepted is thrown out to make that room. So the queue can pass its size for a while, but
    never twice its size.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._by_tenant: Counter[bytes] = Counter()  # holds no zeros
        self.waiting = 0

    @contextmanager
    def place(self, tenant: bytes, resumed: bool = False) -> Iterator[Place]:
        """A resumed call is owed room too, since another replica has accepted it."""
        held = self._by_tenant[tenant]
        tenants = len(self._by_tenant) + (not held)
        is_owed_room = resumed or held * tenants < self._size
        if self.waiting >= self._size * (2 if is_owed_room else 1):
            raise RequestError("The server's queue is full. Try again shortly.", reason=Reason.OVERLOADED)
        with ExitStack() as once:
            self._count(tenant, 1)
            once.callback(self._count, tenant, -1)
            yield Place(tenant, once.close)

    def _count(self, tenant: bytes, change: int) -> None:
        self.waiting += change
        self._by_tenant[tenant] += change
        if not self._by_tenant[tenant]:
            del self._by_tenant[tenant]
