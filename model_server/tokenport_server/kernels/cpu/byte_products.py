"""Each processor's instructions for small integers. Each lane of a vector of words stands for several.

The sums are exact, so all of them give the same numbers.
"""

from functools import reduce

from llvmlite import ir

from tokenport_server.kernels.cpu import compiler
from tokenport_server.kernels.cpu.compiler import LANES
from tokenport_server.kernels.cpu.vectors import I8, I32, PAIRS, WORDS, call

_BYTES = ir.VectorType(I8, 4 * LANES)
_MADDUBS = "llvm.x86.avx512.pmaddubs.w.512" if LANES == 16 else "llvm.x86.avx2.pmadd.ub.sw"
_SHUFFLE = "llvm.x86.avx512.pshuf.b.512" if LANES == 16 else "llvm.x86.avx2.pshuf.b"


def takes_unsigned(bits: int) -> bool:
    """Whether weights of so many bits are given without a sign. Only VNNI multiplies all eight that way."""
    return bits < 8 or compiler.BYTE_PRODUCT == "vnni"


class Sum:
    """Each lane's running sum of weights times signed levels."""

    def __init__(self, builder: ir.IRBuilder, bits: int, first: ir.Value) -> None:
        self._builder, self._bits, self._total = builder, bits, first
        self._pairs: list[ir.Value] = []  # products that maddubs has summed in twos, in 16 bits

    def add(self, weights: ir.Value, levels: ir.Value) -> None:
        builder = self._builder
        if compiler.BYTE_PRODUCT == "vnni":
            self._total = call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", WORDS, self._total, weights, levels)
            return
        weights, levels = builder.bitcast(weights, _BYTES), builder.bitcast(levels, _BYTES)
        if compiler.BYTE_PRODUCT == "maddubs":
            if not takes_unsigned(self._bits):
                weights, levels = _move_signs(builder, weights, levels)
            self._pairs.append(call(builder, _MADDUBS, PAIRS, weights, levels))
            if len(self._pairs) == max(128 >> self._bits, 1):  # one more could overflow
                self.result()
        elif compiler.BYTE_PRODUCT == "sdot":
            operands = zip(*(_split(builder, each) for each in (self._total, weights, levels)), strict=True)
            sums = [call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", each[0].type, *each) for each in operands]
            self._total = _join(builder, sums)
        else:
            for first in range(4):
                lanes = WORDS(list(range(first, 4 * LANES, 4)))
                wide = (builder.sext(builder.shuffle_vector(each, each, lanes), WORDS) for each in (weights, levels))
                self._total = builder.add(self._total, builder.mul(*wide))

    def result(self) -> ir.Value:
        if self._pairs:
            pairs = reduce(self._builder.add, self._pairs)
            words = call(self._builder, str(compiler.PAIR_PRODUCT), WORDS, pairs, PAIRS([1] * 2 * LANES))
            self._total, self._pairs = self._builder.add(self._total, words), []
        return self._total


def add_pair_products(builder: ir.IRBuilder, sums: ir.Value, left: ir.Value, right: ir.Value) -> ir.Value:
    """Each lane has two 16-bit integers on each side."""
    if compiler.BYTE_PRODUCT == "vnni":
        return call(builder, f"llvm.x86.avx512.vpdpwssd.{32 * LANES}", WORDS, sums, left, right)
    sides = [builder.bitcast(side, PAIRS) for side in (left, right)]
    if compiler.PAIR_PRODUCT:
        return builder.add(sums, call(builder, compiler.PAIR_PRODUCT, WORDS, *sides))
    for first in (0, 1):  # in this form, LLVM finds Arm's widening multiply-add
        halves = (builder.shuffle_vector(side, side, WORDS(list(range(first, 2 * LANES, 2)))) for side in sides)
        sums = builder.add(sums, builder.mul(*(builder.sext(half, WORDS) for half in halves)))
    return sums


def look_up(builder: ir.IRBuilder, table: list[int], codes: ir.Value) -> ir.Value:
    """Each byte, from 0 to 15, replaced by its entry."""
    indices, entries = builder.bitcast(codes, _BYTES), [value & 255 for value in table]
    if compiler.BYTE_PRODUCT in ("vnni", "maddubs"):
        values = call(builder, _SHUFFLE, _BYTES, _BYTES(entries * (LANES // 4)), indices)
    elif compiler.BYTE_PRODUCT == "sdot":
        parts = _split(builder, indices)
        kind = parts[0].type
        values = _join(builder, [call(builder, "llvm.aarch64.neon.tbl1.v16i8", kind, kind(entries), i) for i in parts])
    else:
        values = _BYTES(None)
        for index, entry in enumerate(entries):
            chosen = builder.icmp_unsigned("==", indices, _BYTES([index] * 4 * LANES))
            values = builder.select(chosen, _BYTES([entry] * 4 * LANES), values)
    return builder.bitcast(values, WORDS)


def _move_signs(builder: ir.IRBuilder, weights: ir.Value, levels: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The same products, from weights that have no sign."""
    negative = builder.icmp_signed("<", weights, _BYTES(None))
    sizes = builder.select(negative, builder.neg(weights), weights)
    if LANES == 8:
        return sizes, call(builder, "llvm.x86.avx2.psign.b", _BYTES, levels, weights)
    return sizes, builder.select(negative, builder.neg(levels), levels)


def _split(builder: ir.IRBuilder, value: ir.Value) -> list[ir.Value]:
    """Into Arm's two registers."""
    half = value.type.count // 2
    lanes = ir.VectorType(I32, half)
    return [builder.shuffle_vector(value, value, lanes(list(range(first, first + half)))) for first in (0, half)]


def _join(builder: ir.IRBuilder, halves: list[ir.Value]) -> ir.Value:
    count = 2 * halves[0].type.count
    return builder.shuffle_vector(*halves, ir.VectorType(I32, count)(list(range(count))))
