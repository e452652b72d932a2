"""Batches for the tests of kernels and decoders."""

from dataclasses import replace

import numpy as np

from tokenport_server.engine.blocks import BLOCK_SIZE
from tokenport_server.kernels.batch import PackedBatch


def scattered_tables(lengths):
    """A block table for each length, in shuffled blocks, and the blocks that a cache needs. Block 0 is in none."""
    counts = [-(-length // BLOCK_SIZE) for length in lengths]
    blocks = np.random.default_rng(0).permutation(sum(counts)) + 1
    return np.split(blocks, np.cumsum(counts)[:-1]), len(blocks) + 1


def slots_of(table, start, end):
    positions = np.arange(start, end)
    return table[positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE


def with_states(batch):
    """Each sequence keeps the state after its last row, in the slot whose number follows that of the row's key."""
    firsts, lasts, writes = (
        batch.positions[batch.row_starts[:-1]],
        batch.row_starts[1:] - 1,
        np.zeros_like(batch.tokens),
    )
    writes[lasts] = 1 + batch.slots[0, lasts]
    tables = (batch.blocks[start:] for start in batch.table_starts[0])
    reads = [first and 1 + slots_of(table, first - 1, first)[0] for first, table in zip(firsts, tables, strict=True)]
    return replace(batch, state_reads=np.array(reads, np.int32), state_writes=writes)


def with_room_for_states(capacity):
    return replace(capacity, states=1 + capacity.blocks * BLOCK_SIZE)


def pack(runs, tables, tokens=None, logit_rows=None):
    """`runs` has the (start, end) of each sequence's rows, and `tokens` all of each sequence's tokens."""
    positions = np.concatenate([np.arange(*run) for run in runs])
    used = [table[: -(-end // BLOCK_SIZE)] for table, (_, end) in zip(tables, runs, strict=True)]
    fields = {
        "tokens": np.concatenate([t[slice(*run)] for t, run in zip(tokens, runs, strict=True)])
        if tokens
        else positions,
        "positions": positions,
        "slots": [np.concatenate([slots_of(table, *run) for table, run in zip(tables, runs, strict=True)])],
        "row_starts": np.cumsum([0] + [end - start for start, end in runs]),
        "lengths": [end for _, end in runs],
        "blocks": np.concatenate(used),
        "table_starts": [np.cumsum([0, *map(len, used[:-1])])],
        "logit_rows": np.arange(len(positions)) if logit_rows is None else logit_rows,
    }
    return PackedBatch(**{name: np.array(value, np.int32) for name, value in fields.items()})
