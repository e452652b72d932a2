"""One head's block of the cache: its keys, [padded_dim, 32 tokens], and then its values, [32 tokens, padded_dim].

In INT8, each token's key and value has a scale. The keys' scales and then the values' end the block, as floats.
"""

import numpy as np
from llvmlite import ir
from numba import types

from tokenport_server.engine.blocks import BLOCK_SIZE
from tokenport_server.kernels.cpu.compiler import LANES, Pointer, Record, kernel
from tokenport_server.kernels.cpu.strips import FLOAT16, FLOAT32, PANEL, Strip, prefetch
from tokenport_server.kernels.cpu.vectors import (
    address_of,
    floats,
    instruction,
    load,
    load_bytes,
    longs,
    splat,
    store,
    store_byte,
    store_half,
)

INT8 = -1  # beside the formats of strips, which it is widened to
_SCALES_BYTES = 2 * BLOCK_SIZE * 4
_LARGEST_HALF = np.float32(65504)


def block_bytes(cache_format: int, padded_dim: int) -> int:
    numbers = 2 * BLOCK_SIZE * padded_dim
    return numbers + _SCALES_BYTES if cache_format == INT8 else numbers * (2 if cache_format == FLOAT16 else 4)


_block_bytes = kernel(block_bytes)


@kernel
def block_at(step: Record, op: Record, head: int, block: int) -> int:
    blocks = step.window_blocks if op.window else step.blocks
    return longs(step.caches)[op.cache] + (head * blocks + block) * _block_bytes(step.cache_format, op.padded_dim)


@kernel
def values_offset(step: Record, op: Record) -> int:
    return BLOCK_SIZE * op.padded_dim * (1 if step.cache_format == INT8 else 2 if step.cache_format == FLOAT16 else 4)


@kernel
def write_token(step: Record, op: Record, head: int, slot: int, key: Pointer, value: Pointer) -> None:
    number, offset = divmod(slot, BLOCK_SIZE)
    block = block_at(step, op, head, number)
    for half in range(2):
        x = value if half else key
        first, stride = ((BLOCK_SIZE + offset) * op.padded_dim, 1) if half else (offset, BLOCK_SIZE)
        if step.cache_format == INT8:
            _scales(op, block)[half * BLOCK_SIZE + offset] = _round(x, op.head_dim, block + first, stride)
            continue
        for d in range(op.head_dim):
            if step.cache_format == FLOAT32:
                floats(block)[first + d * stride] = x[d]
            else:
                store_half(block + 2 * (first + d * stride), min(max(x[d], -_LARGEST_HALF), _LARGEST_HALF))


@kernel
def key_strip(step: Record, op: Record, block: int, following: int, wide: Pointer) -> Strip:
    """`wide` has room for a block's keys as floats."""
    if step.cache_format != INT8:
        width = 4 if step.cache_format == FLOAT32 else 2
        return Strip(block, step.cache_format, op.head_dim, BLOCK_SIZE * width, PANEL * width, following)
    scales = _scales(op, block)
    for row in range(0, op.head_dim * BLOCK_SIZE, BLOCK_SIZE):
        _prefetch(following + row)
        for token in range(0, BLOCK_SIZE, LANES):
            store(wide + (row + token), load_bytes(block + row + token) * load(scales + token))
    return Strip(address_of(wide), FLOAT32, op.head_dim, BLOCK_SIZE * 4, PANEL * 4, address_of(wide))


@kernel
def value_strip(step: Record, op: Record, block: int, following: int, depth: int, d: int, wide: Pointer) -> Strip:
    """The first `depth` tokens' dimensions from `d` on. Both addresses are those of blocks."""
    values, fetch = block + values_offset(step, op), following + values_offset(step, op)
    if step.cache_format != INT8:
        width = 4 if step.cache_format == FLOAT32 else 2
        fetch += d * BLOCK_SIZE * width
        return Strip(values + d * width, step.cache_format, depth, op.padded_dim * width, PANEL * width, fetch)
    scales = _scales(op, block) + BLOCK_SIZE
    for token in range(depth):
        _prefetch(fetch + (d + token) * BLOCK_SIZE)
        for i in range(0, BLOCK_SIZE, LANES):
            widened = load_bytes(values + token * op.padded_dim + d + i) * splat(scales[token])
            store(wide + (token * BLOCK_SIZE + i), widened)
    return Strip(address_of(wide), FLOAT32, depth, BLOCK_SIZE * 4, PANEL * 4, address_of(wide))


@kernel
def _scales(op: Record, block: int) -> Pointer:
    return floats(block + 2 * BLOCK_SIZE * op.padded_dim)


@kernel
def _round(x: Pointer, size: int, target: int, stride: int) -> np.float32:
    """Returns the scale, which is NaN if any number is not finite."""
    top = spoiled = np.float32(0)
    for d in range(size):
        top, spoiled = max(top, abs(x[d])), spoiled + (x[d] - x[d])
    scale = top / np.float32(127) + spoiled
    for d in range(size):
        store_byte(target + d * stride, np.rint(x[d] / scale) if scale > 1e-30 else np.float32(0))
    return scale


@instruction(types.void, types.int64)
def _prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    prefetch(builder, address)
