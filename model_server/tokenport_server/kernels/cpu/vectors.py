"""Pointers and vectors of floats for kernels. LLVM lowers the vectors to AVX2, AVX-512 or NEON."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from tokenport_server.kernels.cpu.compiler import LANES, Kernel, Pointer, compile_apart, kernel

Vector = Any

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, HALVES, WORDS, SHORTS = (ir.VectorType(element, LANES) for element in (F32, ir.HalfType(), I32, I16))
PAIRS = ir.VectorType(I16, 2 * LANES)  # two for each word


class _VectorType(types.Type):
    pass


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        super().__init__(manager, vector_type, FLOATS)


vector = _VectorType(f"float32x{LANES}")
pointer = types.CPointer(types.float32)


def instruction(result: Any, *parameters: Any, named: Any = None) -> Callable[[Callable[..., Any]], Kernel]:
    """Let kernels call `emit(builder, *values)` without the builder, or through the operator that is `named`."""

    def define(emit: Callable[..., Any]) -> Kernel:
        class Typing(AbstractTemplate):
            key = named or emit

            def generic(self, given: tuple[Any, ...], keywords: Any) -> Any:
                return result(*parameters) if named is None or given[0] == parameters[0] else None

        infer_global(Typing.key, types.Function(Typing))

        @lower_builtin(named or emit, *parameters)
        def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: tuple[ir.Value, ...]) -> ir.Value:
            value = emit(builder, *values)
            return context.get_dummy_value() if result is types.void else value

        return emit

    return define


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def linked(*parameters: Any) -> Callable[[Callable[..., None]], Kernel]:
    """For a large kernel. numba would optimize it again inside each caller; this one is called by its symbol."""

    def define(function: Callable[..., None]) -> Kernel:
        compiled, symbol = compile_apart(function, types.void(*parameters)), f"tokenport_{function.__name__}"
        binding.add_symbol(symbol, compiled.address)

        @instruction(types.void, *parameters)
        def emit(builder: ir.IRBuilder, *values: ir.Value) -> None:
            call(builder, symbol, ir.IntType(8).as_pointer(), *values)

        emit.compiled = compiled  # its machine code lives as long as this does
        return emit

    return define


def indirect(*parameters: Any) -> Kernel:
    """An instruction that calls a kernel from `compile_apart`. It takes the kernel's address, then its arguments."""

    @instruction(types.void, types.int64, *parameters)
    def emit(builder: ir.IRBuilder, address: ir.Value, *values: ir.Value) -> None:
        builder.call(at(builder, address, ir.FunctionType(I8.as_pointer(), [value.type for value in values])), values)

    return emit


def record_at(record: Any) -> Kernel:
    """An instruction that takes an address as a record of this dtype."""

    @instruction(from_dtype(record), types.int64)
    def emit(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
        return at(builder, address, ir.ArrayType(I8, record.itemsize))

    return emit


def at(builder: ir.IRBuilder, address: ir.Value, kind: ir.Type) -> ir.Value:
    return builder.inttoptr(address, kind.as_pointer())


def repeat(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    kind = ir.VectorType(scalar.type, LANES)
    return builder.shuffle_vector(builder.insert_element(kind(None), scalar, I32(0)), kind(None), WORDS(None))


@instruction(pointer, types.int64)
def floats(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return at(builder, address, F32)


@instruction(types.CPointer(types.int32), types.int64)
def ints(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return at(builder, address, I32)


@instruction(types.CPointer(types.int64), types.int64)
def longs(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return at(builder, address, I64)


@instruction(types.int64, pointer)
def address_of(builder: ir.IRBuilder, source: ir.Value) -> ir.Value:
    return builder.ptrtoint(source, I64)


@instruction(pointer, pointer, types.int64, named=operator.add)
def advance(builder: ir.IRBuilder, base: ir.Value, elements: ir.Value) -> ir.Value:
    return builder.gep(base, [elements])


@instruction(vector, pointer)
def load(builder: ir.IRBuilder, source: ir.Value) -> ir.Value:
    return builder.load(builder.bitcast(source, FLOATS.as_pointer()), align=4)


@instruction(vector, pointer)
def load_integers(builder: ir.IRBuilder, source: ir.Value) -> ir.Value:
    """Signed ones of 32 bits, as floats."""
    return builder.sitofp(builder.load(builder.bitcast(source, WORDS.as_pointer()), align=4), FLOATS)


@instruction(types.void, pointer, vector)
def store(builder: ir.IRBuilder, target: ir.Value, value: ir.Value) -> None:
    builder.store(value, builder.bitcast(target, FLOATS.as_pointer()), align=4)


@instruction(types.void, types.int64, vector)
def store_levels(builder: ir.IRBuilder, address: ir.Value, values: ir.Value) -> None:
    """As 16-bit integers. The addition leaves the nearest one in the float's lowest bits."""
    rounded = builder.bitcast(builder.fadd(values, FLOATS([1.5 * 2**23] * LANES)), WORDS)
    builder.store(builder.trunc(rounded, SHORTS), at(builder, address, SHORTS), align=2)


@instruction(vector, types.float32)
def splat(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    return repeat(builder, scalar)


for _operator, _emit in (
    (operator.add, ir.IRBuilder.fadd),
    (operator.sub, ir.IRBuilder.fsub),
    (operator.mul, ir.IRBuilder.fmul),
    (operator.truediv, ir.IRBuilder.fdiv),
):
    instruction(vector, vector, vector, named=_operator)(_emit)


@instruction(vector, vector, vector, vector)
def fma(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, addend: ir.Value) -> ir.Value:
    return call(builder, f"llvm.fma.v{LANES}f32", FLOATS, a, b, addend)


@instruction(vector, vector, vector)
def maximum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    """`b` where either is NaN, as in `minimum`."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@instruction(vector, vector, vector)
def minimum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


@instruction(vector, vector, vector, vector)
def unless_below(builder: ir.IRBuilder, value: ir.Value, key: ir.Value, bound: ir.Value) -> ir.Value:
    """`value`, with zero in each lane where `key` is below `bound`."""
    return builder.select(builder.fcmp_ordered("<", key, bound), FLOATS(None), value)


@instruction(vector, vector, types.int64, types.int64)
def masked(builder: ir.IRBuilder, value: ir.Value, first: ir.Value, end: ir.Value) -> ir.Value:
    """`value`, with -inf outside the lanes from `first` up to `end`."""
    lanes, (low, high) = WORDS(list(range(LANES))), (repeat(builder, builder.trunc(each, I32)) for each in (first, end))
    inside = builder.and_(builder.icmp_signed(">=", lanes, low), builder.icmp_signed("<", lanes, high))
    return builder.select(inside, value, FLOATS([-np.inf] * LANES))


@instruction(types.float32, vector)
def first_lane(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return builder.extract_element(value, I32(0))


def _fold(builder: ir.IRBuilder, value: ir.Value, join: Callable[..., ir.Value]) -> ir.Value:
    for level in range(1, LANES.bit_length()):
        partners = WORDS([lane ^ (LANES >> level) for lane in range(LANES)])
        value = join(builder, value, builder.shuffle_vector(value, value, partners))
    return first_lane(builder, value)


@instruction(types.float32, vector)
def total(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return _fold(builder, value, ir.IRBuilder.fadd)


@instruction(types.float32, vector)
def largest(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return _fold(builder, value, maximum)


@instruction(vector, vector)
def _into_exponent(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return builder.bitcast(builder.shl(builder.bitcast(value, WORDS), WORDS([23] * LANES)), FLOATS)


# Adding this rounds a float to a whole number, and leaves that number's biased exponent in the lowest bits.
_ROUNDER = 1.5 * 2**23 + 127


@kernel
def exp(x: Vector) -> Vector:
    """Within 3e-7, for x up to 80. Below -60 it is exactly zero, which masks need and which avoids denormals."""
    rounded = fma(x, splat(1.4426950408889634), splat(_ROUNDER))
    whole = rounded - splat(_ROUNDER)
    rest = fma(whole, splat(2.1219444005469057e-4), fma(whole, splat(-0.693359375), x))  # x - whole * ln 2
    series = fma(rest, splat(1 / 720), splat(1 / 120))
    for coefficient in (1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = fma(series, rest, splat(coefficient))
    return unless_below(series * _into_exponent(rounded), x, splat(-60.0))


@kernel
def softcap(x: Vector, cap: float) -> Vector:
    """cap * tanh(x / cap)."""
    growth = exp(minimum(splat(80.0), x * splat(2 / cap)))
    return splat(cap) * (growth - splat(1.0)) / (growth + splat(1.0))


@kernel
def sum_squares(x: Pointer, size: int) -> float:
    whole, squares = size // LANES * LANES, splat(0.0)
    for i in range(0, whole, LANES):
        squares = fma(load(x + i), load(x + i), squares)
    result = total(squares)
    for i in range(whole, size):
        result += x[i] * x[i]
    return result


@kernel
def largest_of(x: Pointer, size: int) -> float:
    """Of whole vectors."""
    tops = splat(-np.inf)
    for i in range(0, size, LANES):
        tops = maximum(tops, load(x + i))
    return largest(tops)


@kernel
def round_to_levels(x: Pointer, size: int, largest_level: int, levels_norm: int, levels: int) -> float:
    """Write whole vectors as 16-bit levels. Returns their unit: the least within both bounds, or NaN if a number is."""
    tops, squares = splat(1e-12), splat(0.0)
    for i in range(0, size, LANES):
        value = load(x + i)
        tops, squares = maximum(maximum(value, splat(0.0) - value), tops), fma(value, value, squares)
    norm = np.sqrt(total(squares))  # the last operand of `maximum`, so that it carries a NaN
    unit = largest(maximum(tops * splat(1 / largest_level), splat(norm) * splat(1 / levels_norm)))
    for i in range(0, size, LANES):
        store_levels(levels + 2 * i, load(x + i) * splat(np.float32(1) / unit))
    return unit
