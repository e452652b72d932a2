"""A model that has passed the check at load, and what its checkpoint says of it."""

from dataclasses import dataclass

import torch

from tokenport_server.decoder.contract import PagedModel
from tokenport_server.decoder.saved import Form
from tokenport_server.fallback.own_cache import OwnCacheModel
from tokenport_server.options import Way


@dataclass(frozen=True)
class Verified:
    way: Way
    model: PagedModel | OwnCacheModel
    dtype: torch.dtype
    vocab_size: int
    form: Form | None = None  # of a fused decoder in one process


@dataclass(frozen=True)
class Facts:
    saved_dtype: str
    parameters: int
    max_positions: int | None
    linear_shapes: dict[str, tuple[int, int]]
    quantization: str  # empty if there is none
    adapter_applied: bool
