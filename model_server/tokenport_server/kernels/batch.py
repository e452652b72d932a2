"""A step's tokens, packed end to end with no padding."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

Ints = NDArray[np.int32]


@dataclass(frozen=True, slots=True)
class Feed:
    """Tokens that the host does not know yet: row `rows[i]` takes `drawn[sources[i]]`, which is on the device."""

    rows: Ints
    sources: Ints
    drawn: "Tensor"


@dataclass(frozen=True, slots=True)
class ImageRows:
    """The rows whose embeddings a vision tower has made."""

    rows: Ints
    # [1 + features, len(rows), hidden]. The first takes the scaled embedding's place, and the others are added to the
    # stream after the first layers, one after each.
    embeddings: NDArray[np.float32]
    last_seen: Ints | None = None  # [all rows] the last position that each sees, in attention that looks both ways


@dataclass(frozen=True, slots=True)
class PackedBatch:
    """Host arrays. Each sequence has one run of rows: the last tokens of its first `lengths[i]`.

    A sequence has a block table for the full kind of cache, and one for the window kind if the model has that. Both
    begin at its first token, but a window's entries are stale until the block of the first key that a row sees.
    """

    tokens: Ints  # [rows]
    positions: Ints  # [rows]
    slots: Ints  # [kinds, rows] where each row's key and value go: block * BLOCK_SIZE + offset
    row_starts: Ints  # [sequences + 1]
    lengths: Ints  # [sequences] with this step's rows
    blocks: Ints  # all block tables, end to end
    table_starts: Ints  # [kinds, sequences] where each is in `blocks`
    logit_rows: Ints  # the rows whose logits are wanted, ascending; may be empty
    adapters: Ints | None = None  # [sequences] each one's adapter slot, from 1, or 0; None if all are 0
    feed: Feed | None = None  # only for a model that reads its batch as a `DeviceBatch`
    # For a model with recurrent state. Slot 0 is all zeros, and no slot that a step writes is read in that step.
    state_reads: Ints | None = None  # [sequences] the slot with the state before each one's first row
    state_writes: Ints | None = None  # [rows] the slot for the state after each row, or 0 if that is not kept
    images: ImageRows | None = None
    rope_positions: Ints | None = None  # [3, rows], where they are not `positions`; only an image's rows have three
