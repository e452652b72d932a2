"""One head's block of the cache: the keys of 32 tokens, and then their values. Both are strips.

As FLOAT32 they are [padded_dim, 32] and [32, padded_dim]. As integers, neighbours along the first dimension are paired,
and each token's key and value has a unit. The keys' units and then the values' end the block, as floats.
"""

from llvmlite import ir
from numba import types
from numba.extending import register_jitable

from tokenport_server.engine.blocks import BLOCK_SIZE
from tokenport_server.kernels.cpu.compiler import LANES, Pointer, Record, kernel
from tokenport_server.kernels.cpu.memory import round_up
from tokenport_server.kernels.cpu.strips import BYTE_PAIRS, FLOAT32, PANEL, Strip
from tokenport_server.kernels.cpu.vectors import (
    I8,
    I16,
    address_of,
    at,
    floats,
    instruction,
    ints,
    longs,
    round_to_levels,
)

# Products of levels are summed in 32 bits. A score is at most the product of two norms. A sum of weighted values over
# 256 tokens is at most the weights' norm, times 16, times a value's largest level.
LEVELS_NORM, _LARGEST_VALUE = 32700, 4095
_UNITS_BYTES = 2 * BLOCK_SIZE * 4


@register_jitable
def _number_bytes(cache_format: int) -> int:
    return 4 if cache_format == FLOAT32 else 1 if cache_format == BYTE_PAIRS else 2


def block_bytes(cache_format: int, padded_dim: int) -> int:
    return 2 * BLOCK_SIZE * padded_dim * _number_bytes(cache_format) + (0 if cache_format == FLOAT32 else _UNITS_BYTES)


_block_bytes = kernel(block_bytes)


@kernel
def block_at(step: Record, op: Record, head: int, block: int) -> int:
    blocks = step.window_blocks if op.window else step.blocks
    return longs(step.caches)[op.cache] + (head * blocks + block) * _block_bytes(step.cache_format, op.padded_dim)


@kernel
def values_offset(step: Record, op: Record) -> int:
    return BLOCK_SIZE * op.padded_dim * _number_bytes(step.cache_format)


@kernel
def units_of(step: Record, op: Record, block: int) -> Pointer:
    return floats(block + 2 * values_offset(step, op))


@kernel
def key_strip(step: Record, op: Record, block: int, following: int) -> Strip:
    depth, width = _paired(step, op.head_dim)
    return Strip(block, step.cache_format, depth, BLOCK_SIZE * width, PANEL * width, following)


@kernel
def value_strip(step: Record, op: Record, block: int, following: int, tokens: int, d: int) -> Strip:
    """The first tokens' dimensions from `d` on. Both addresses are those of blocks."""
    depth, width = _paired(step, tokens)
    values = block + values_offset(step, op) + d * width
    fetch = following + values_offset(step, op) + d * BLOCK_SIZE * _number_bytes(step.cache_format)
    return Strip(values, step.cache_format, depth, op.padded_dim * width, PANEL * width, fetch)


@kernel
def _paired(step: Record, numbers: int) -> tuple[int, int]:
    """The depth of a strip of so many numbers, and the bytes of one of its elements."""
    return (numbers, 4) if step.cache_format == FLOAT32 else ((numbers + 1) >> 1, 2 * _number_bytes(step.cache_format))


@kernel
def write_query(step: Record, op: Record, x: Pointer, scale: float, query: Pointer, spare: Pointer) -> None:
    """For a cache of integers, a query is its levels too, and its last float is their unit."""
    if step.cache_format == FLOAT32:
        for d in range(op.head_dim):
            query[d] = x[d] * scale
        return
    query[op.head_dim - 1] = scale * _round(x, op.head_dim, LEVELS_NORM, spare)
    for pair in range((op.head_dim + 1) >> 1):
        ints(address_of(query))[pair] = ints(address_of(spare))[pair]


@kernel
def write_token(step: Record, op: Record, head: int, slot: int, key: Pointer, value: Pointer, spare: Pointer) -> None:
    number, offset = divmod(slot, BLOCK_SIZE)
    block, dim, narrow = block_at(step, op, head, number), op.head_dim, step.cache_format == BYTE_PAIRS
    if step.cache_format == FLOAT32:
        for d in range(dim):
            floats(block)[d * BLOCK_SIZE + offset] = key[d]
            floats(block)[(BLOCK_SIZE + offset) * op.padded_dim + d] = value[d]
        return
    units, levels = units_of(step, op, block), address_of(spare)
    units[offset] = _round(key, dim, 127 if narrow else LEVELS_NORM, spare)
    for pair in range((dim + 1) >> 1):
        if narrow:
            _copy_level(levels, 2 * pair, block, 2 * (pair * BLOCK_SIZE + offset), True)
            _copy_level(levels, 2 * pair + 1, block, 2 * (pair * BLOCK_SIZE + offset) + 1, True)
        else:
            ints(block)[pair * BLOCK_SIZE + offset] = ints(levels)[pair]
    units[BLOCK_SIZE + offset] = _round(value, dim, 127 if narrow else _LARGEST_VALUE, spare)
    first = (BLOCK_SIZE + offset - offset % 2) * op.padded_dim + offset % 2
    for d in range(dim):
        _copy_level(levels, d, block, first + 2 * d, narrow)


@kernel
def _round(x: Pointer, size: int, largest_level: int, spare: Pointer) -> float:
    """Leaves 16-bit levels in `spare`, and zeros after them. Returns their unit, which is NaN if a number is."""
    padded = round_up(size, LANES)
    if padded > size:
        for d in range(padded):
            spare[d] = x[d] if d < size else 0
        x = spare
    return round_to_levels(x, padded, largest_level, LEVELS_NORM, address_of(spare))


@instruction(types.void, *4 * [types.int64], types.boolean)
def _copy_level(builder: ir.IRBuilder, *operands: ir.Value) -> None:
    levels, index, target, place, narrow = operands
    level = builder.load(builder.gep(at(builder, levels, I16), [index]))
    with builder.if_else(narrow) as (byte, short):
        with byte:
            builder.store(builder.trunc(level, I8), builder.gep(at(builder, target, I8), [place]))
        with short:
            builder.store(level, builder.gep(at(builder, target, I16), [place]))
