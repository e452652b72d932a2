"""Has the tower encode images on a thread of its own, while steps go on, and keeps the latest embeddings.

A sequence asks only when it is about to start, and only for the images past its prefix hit.
"""

import logging
from collections import Counter, OrderedDict
from collections.abc import Callable, Container
from concurrent.futures import Future, wait
from threading import Event
from time import monotonic
from typing import Any, Protocol

from tokenport_server.engine.messages import PromptImage
from tokenport_server.engine.sequence import Sequence
from tokenport_server.errors import IMAGE_REFUSED, is_out_of_memory, one_line

logger = logging.getLogger(__name__)

_KEPT_BYTES = 256 * 2**20
_SLICE_SECONDS = 0.03  # steps run for at least so long, and then the tower for as long as they took
_IDLE_SECONDS = 0.005  # with nothing else to do, an engine waits so long before it looks for commands
# These bound the embeddings that waiting sequences hold: how many of a tenant's take turns at the tower, and how many
# of all may have their images and still wait to start.
_MOST_BEGUN, _MOST_READY = 4, 8


class Tower(Protocol):
    shares_cores: bool  # with the steps

    def encode(self, image: PromptImage, proceed: Callable[[], bool]) -> Future[Any]:
        """Its embeddings, which have `nbytes`. The work calls `proceed` often, and may end once that is false."""


class ImageQueue:
    def __init__(self, tower: Tower) -> None:
        self._tower = tower
        self._kept: OrderedDict[bytes, Any] = OrderedDict()  # by digest, the least recently used first
        self._lacking: dict[Sequence, dict[bytes, PromptImage]] = {}  # oldest first
        self._ready: set[Sequence] = set()
        self._turn: _Turn | None = None
        self.encoded = 0

    def holds_back(self, sequence: Sequence, start: int) -> bool:
        """Give a sequence the embeddings that it needs from `start` on. If some are yet to be made, it must wait."""
        lacking = {}
        for image in sequence.request.images:
            if image.runs[-1][1] > start and image.digest not in sequence.embeddings:
                if image.digest in self._kept:
                    self._kept.move_to_end(image.digest)
                    sequence.embeddings[image.digest] = self._kept[image.digest]
                else:
                    lacking[image.digest] = image
        self._ready.discard(sequence)
        if lacking:
            self._lacking[sequence] = lacking
        return bool(lacking)

    def work(self, waiting: Container[Sequence], idle: bool) -> dict[Sequence, str]:
        """The sequences that need wait no longer, each with its failure, if it has one."""
        if not (self._lacking or self._turn or self._ready):
            return {}
        self._lacking = {sequence: images for sequence, images in self._lacking.items() if sequence in waiting}
        self._ready = {sequence for sequence in self._ready if sequence in waiting}
        ended = self._follow(self._turn, idle) if self._turn else {}
        if self._lacking and not self._turn and len(self._ready) < _MOST_READY:
            self._turn = _Turn(self._tower, self._next())
        return ended

    @property
    def busy(self) -> bool:
        return self._turn is not None

    def _next(self) -> PromptImage:
        """Sequences take turns, so that a chat with many images does not hold up one with few."""
        places: Counter[bytes] = Counter()
        begun = []
        for sequence in self._lacking:
            places[sequence.request.tenant] += 1
            if places[sequence.request.tenant] <= _MOST_BEGUN:
                begun.append(sequence)
        return next(iter(self._lacking[begun[self.encoded % len(begun)]].values()))

    def _follow(self, turn: "_Turn", idle: bool) -> dict[Sequence, str]:
        digest = turn.image.digest
        askers = [sequence for sequence, images in self._lacking.items() if digest in images]
        turn.wanted &= bool(askers)
        if not turn.advance(idle):
            return {}
        self._turn = None
        if not turn.wanted:
            return {}
        if error := turn.result.exception():
            logger.error("The tower failed on an image", exc_info=error)
            for sequence in askers:
                del self._lacking[sequence]
            return dict.fromkeys(askers, _explained(error))
        self._keep(digest, embeddings := turn.result.result())
        for sequence in askers:
            sequence.embeddings[digest] = embeddings
            del self._lacking[sequence][digest]
            if not self._lacking[sequence]:
                del self._lacking[sequence]
                self._ready.add(sequence)
        return {sequence: "" for sequence in askers if sequence in self._ready}

    def _keep(self, digest: bytes, embeddings: Any) -> None:
        self.encoded += 1
        self._kept[digest] = embeddings
        excess = sum(each.nbytes for each in self._kept.values()) - _KEPT_BYTES
        while excess > 0 and len(self._kept) > 1:
            excess -= self._kept.popitem(last=False)[1].nbytes


class _Turn:
    """The image that the tower is at work on."""

    def __init__(self, tower: Tower, image: PromptImage) -> None:
        self.image, self.wanted = image, True
        self._shares_cores, self._may_run, self._paused_at = tower.shares_cores, Event(), monotonic()
        self._may_run.set()
        self.result = tower.encode(image, lambda: self._may_run.wait() and self.wanted)

    def advance(self, idle: bool) -> bool:
        """Whether it is done. On a CPU it alternates with the steps: threads that spin need the cores alone."""
        stepped = monotonic() - self._paused_at
        alternates = self._shares_cores and not idle
        if not alternates or stepped >= _SLICE_SECONDS:
            self._may_run.set()
            wait([self.result], timeout=stepped if alternates else _IDLE_SECONDS if idle else 0)
            self._paused_at = monotonic()
        if alternates:
            self._may_run.clear()
        return self.result.done()


def _explained(error: BaseException) -> str:
    assert isinstance(error, Exception)
    cause = "there is too little memory for its size." if is_out_of_memory(error) else one_line(error)
    return f"{IMAGE_REFUSED}: the model's vision tower failed: {cause}"
