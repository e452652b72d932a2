"""Which replica gets a request. No I/O happens here, and every gateway and client comes to the same answer."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, TypeVar

from tokenport.v1 import inference_pb2 as pb

# A replica keeps its conversations until it has this much more than the mean load. A few more calls in a batch
# cost little, while a conversation that moves has its whole prompt read again.
_BUSY_FACTOR, _BUSY_MARGIN = 1.25, 6
_PREFIX_CHARACTERS, _PREFIX_TOKENS, _IMAGE_BYTES = 1024, 256, 4096


@dataclass(eq=False)
class Candidate:
    address: str
    ready: bool = False
    models: Sequence[pb.Model] = ()  # as it last listed them, the default one first
    calls: set[Any] = field(default_factory=set)  # the open ones; threads may add and discard without a lock


C = TypeVar("C", bound=Candidate)


def conversation_key(request: pb.GenerateRequest) -> bytes:
    """A digest of what every turn of a conversation repeats: all of it up to the user's first message."""
    digest = sha256(request.prompt[:_PREFIX_CHARACTERS].encode())
    digest.update(b"".join(b"%d," % token for token in request.token_ids.ids[:_PREFIX_TOKENS]))
    for message in request.chat.messages:
        for part in message.content:
            digest.update(part.text.encode())
            if part.HasField("image"):  # many chats ask the same about different pictures
                digest.update(part.image.data[-_IMAGE_BYTES:] or part.image.url.encode())
        if message.role == pb.ROLE_USER:
            break
    return digest.digest()


def serving(replicas: Sequence[C], model: str) -> Sequence[C]:
    """Those that list a model, ready or not. If none does, any may have it by now, or can say what there is."""
    if model:
        return [each for each in replicas if any(listed.name == model for listed in each.models)] or replicas
    default = next((each.models[0].name for each in replicas if each.ready and each.models), None)
    return [each for each in replicas if each.models and each.models[0].name == default] or replicas


def choose(replicas: Sequence[C], key: bytes | None) -> C:
    """Rendezvous hashing with bounded load: a replica that comes or goes moves only its own conversations."""
    loads = {each: len(each.calls) for each in replicas}
    if key is None:
        return min(replicas, key=lambda each: (loads[each], random.random()))
    bound = _BUSY_FACTOR * sum(loads.values()) / len(replicas) + _BUSY_MARGIN
    with_room = (each for each in replicas if loads[each] < bound)
    return max(with_room, key=lambda each: sha256(key + each.address.encode()).digest())
