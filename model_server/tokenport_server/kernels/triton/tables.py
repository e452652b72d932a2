"""A table of 4-bit codes as a compile-time constant, which a kernel reads from its registers."""

import triton
import triton.language as tl


def as_constant(table: tuple[int, ...] | None) -> int:
    """Byte i holds entry i, plus 128. No table is 0."""
    return int.from_bytes(bytes(value + 128 for value in table or ()), "little")


@triton.jit
def look_up(index: tl.tensor, TABLE: tl.constexpr) -> tl.tensor:
    """The entries, plus 128, for int32s from 0 to 15."""
    low = tl.where((index & 4) == 0, _word(TABLE, 0), _word(TABLE, 1))
    high = tl.where((index & 4) == 0, _word(TABLE, 2), _word(TABLE, 3))
    return (tl.where(index < 8, low, high) >> ((index & 3) * 8)) & 255


@triton.jit
def _word(TABLE: tl.constexpr, INDEX: tl.constexpr) -> tl.tensor:
    SIGNED: tl.constexpr = (((TABLE >> (32 * INDEX)) & 0xFFFFFFFF) ^ 0x80000000) - 0x80000000
    return tl.full([], SIGNED, tl.int32)
