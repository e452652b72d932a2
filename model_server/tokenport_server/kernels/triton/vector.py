"""The product of one row, which only streams the weights, so the norm and the activation are folded in.

A thread takes one word of each of its program's lines of weights: 16 bytes of plain weights, or 4 of packed ones.

A GPU converts integers to floats slowly, so codes are never converted. Masked where it lies in its word, a code is
the bits of a tiny float32, in exact proportion to its value. The row is scaled up to match, and a 4-bit weight then
costs one AND and one multiply-add. Those floats are subnormal: NVIDIA's GPUs take them at full speed.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenport_server.kernels.operands import Activation, Matrix, Norm, Stack, Stream, Weight
from tokenport_server.kernels.triton.rowwise import gate_with, gating
from tokenport_server.kernels.triton.tables import as_constant, look_up

# Outputs to a program: so few that the smallest matrix keeps every multiprocessor's loads in flight.
_PLAIN_SPAN, _PACKED_SPAN = 4, 8
_WARPS = 4
_RAISED = tl.constexpr(80)  # the row is multiplied by 2 to this power


def suits(x: Tensor, weight: Weight) -> bool:
    """Each row reads the weights for itself, and two passes over packed ones are no more than one over plain ones."""
    if isinstance(weight, Tensor):
        return len(x) == 1
    return len(x) <= 2 and weight.order is None and weight.group % 8 == 0


def can_norm(stream: Stream, norm: Norm) -> bool:
    """Anything more would take a second pass over the row in every program."""
    return stream.post_norm is None and stream.stream_scale is None and norm.weight is not None


def multiply(
    x: Tensor,
    stack: Stack,
    activation: Activation | None = None,
    choices: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """With `choices`, the product has a row for each: its matrix of the stack, times its share's row of `x`."""
    return _launch(Stream(x), None, None, stack, activation, choices, dtype)


def norm_multiply(
    stream: Stream, norm: Norm, matrix: Matrix, activation: Activation | None = None
) -> tuple[Tensor, Tensor]:
    """The product of the norm of the stream's sum, and that sum."""
    summed = torch.empty_like(stream.delta)  # not in place: other programs still read the old residual
    return _launch(stream, norm, summed, Stack(*matrix, 1), activation, None, None), summed


def _launch(
    stream: Stream,
    norm: Norm | None,
    summed: Tensor | None,
    stack: Stack,
    activation: Activation | None,
    choices: Tensor | None,
    dtype: torch.dtype | None,
) -> Tensor:
    x, weight = stream.delta, stack.weight
    rows, inputs = len(x if choices is None else choices), x.shape[1]
    held: tuple[Tensor, Tensor | None, Tensor | None]
    if isinstance(weight, Tensor):
        held, form, group, word, table = (weight, None, None), "plain", inputs, 16 // weight.itemsize, 0
    else:
        held, table = (weight.codes.view(torch.int32), weight.scales, weight.offsets), as_constant(weight.table)
        form, group, word = "fp8" if weight.codes.is_floating_point() else "integer", weight.group, 32 // weight.bits
    outputs, span = stack.outputs // (2 if activation else 1), _PLAIN_SPAN if form == "plain" else _PACKED_SPAN
    out = x.new_empty(rows, outputs, dtype=dtype)
    with torch.cuda.device_of(x):
        _multiply[triton.cdiv(outputs, span), rows](
            x,
            choices,
            *held,
            stack.bias,
            stream.residual,
            *((norm.weight, float(norm.epsilon)) if norm else (None, 0.0)),
            summed,
            out,
            *gating(activation),
            SCALE=float(stream.scale),
            USES=rows // len(x),
            OUTPUTS=outputs,
            INPUTS=inputs,
            GROUP=group,
            FORM=form,
            TABLE=table,
            SPAN=span,
            WORDS=32 * _WARPS,
            WORD=word,
            num_warps=_WARPS,
            enable_fp_fusion=True,
        )
    return out


@triton.jit
def _multiply(
    vector: tl.tensor,
    choices: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    gain: tl.tensor,
    epsilon: tl.tensor,
    summed: tl.tensor,
    out: tl.tensor,
    GATED: tl.constexpr,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    LIMIT: tl.constexpr,
    SCALE: tl.constexpr,
    USES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    FORM: tl.constexpr,
    TABLE: tl.constexpr,
    SPAN: tl.constexpr,
    WORDS: tl.constexpr,
    WORD: tl.constexpr,
) -> None:
    """A word has WORD weights. If gated, a program's lines of weights are the gate's and the up's by turns."""
    row = tl.program_id(1)
    BLOCK: tl.constexpr = 2 * SPAN if GATED else SPAN
    index = tl.arange(0, BLOCK)
    line = tl.program_id(0) * SPAN + (index // 2 if GATED else index)
    if OUTPUTS % SPAN:
        line = tl.minimum(line, OUTPUTS - 1)
    if GATED:
        line += index % 2 * OUTPUTS
    if choices is not None:
        line += tl.load(choices + row) * (2 * OUTPUTS if GATED else OUTPUTS)
    lines = line.to(tl.int64)[:, None]

    COLUMNS: tl.constexpr = WORDS * WORD
    sums = tl.zeros([BLOCK, COLUMNS if FORM == "plain" else WORDS], tl.float32)
    squares = tl.zeros([1, COLUMNS], tl.float32)
    for start in tl.range(0, INPUTS, COLUMNS, loop_unroll_factor=2):
        column = start + tl.arange(0, COLUMNS)[None, :]
        inside = column < INPUTS if INPUTS % COLUMNS else tl.full(column.shape, True, tl.int1)
        x = _sum_of(vector, residual, row // USES * INPUTS + column, inside, SCALE).to(tl.float32)
        if gain is not None:
            squares += x * x
            x *= tl.load(gain + column, inside, 0.0).to(tl.float32)
        if FORM == "plain":
            sums += tl.load(weight + lines * INPUTS + column, inside, 0.0, eviction_policy="evict_first") * x
        else:
            word = tl.minimum(start // WORD + tl.arange(0, WORDS), INPUTS // WORD - 1)[None, :]  # past it, `x` is zero
            codes = _load_by_thread(weight + lines * (INPUTS // WORD) + word)
            terms, total = _unscaled(x.reshape(1, WORDS, WORD), codes, FORM, TABLE, WORD)
            group = lines * (INPUTS // GROUP) + word // (GROUP // WORD)
            sums += terms * _load_by_thread(scales + group)
            if offsets is not None:
                sums += total * _load_by_thread(offsets + group)

    result = tl.sum(sums, 1)
    if FORM != "plain":
        result *= 2.0 ** ((120 if FORM == "fp8" else 149) - _RAISED)
    if gain is not None:  # the norm's divisor is one number, so it can wait until after the product
        result *= tl.rsqrt(tl.sum(tl.sum(squares, 1)) / INPUTS + epsilon)
    if bias is not None:
        result += tl.load(bias + line).to(tl.float32)
    if GATED:
        gate, up = result.reshape(SPAN, 2).split()
        result = gate_with(gate, up, SLOPE, CUBIC, UP_OFFSET, LIMIT)
    output = tl.program_id(0) * SPAN + tl.arange(0, SPAN)
    tl.store(out + row * OUTPUTS + output, result, output < OUTPUTS)

    if gain is not None:  # the first programs each write a part of the new residual
        for start in range(tl.program_id(0) * WORDS, INPUTS, tl.num_programs(0) * WORDS):
            at = row * INPUTS + start + tl.arange(0, WORDS)
            live = at < (row + 1) * INPUTS
            tl.store(summed + at, _sum_of(vector, residual, at, live, SCALE), live)


@triton.jit
def _sum_of(delta: tl.tensor, residual: tl.tensor, at: tl.tensor, live: tl.tensor, SCALE: tl.constexpr) -> tl.tensor:
    x = tl.load(delta + at, live, 0.0)
    if SCALE != 1:
        x = (x.to(tl.float32) * SCALE).to(delta.dtype.element_ty)
    if residual is not None:
        x += tl.load(residual + at, live, 0.0)
    return x


@triton.jit
def _load_by_thread(pointers: tl.tensor) -> tl.tensor:
    """Loaded flat, column i of a tile goes to thread i, which has that word's inputs.

    Given the tile itself, Triton chooses other threads, and then moves values between them through shared memory.
    """
    return tl.load(pointers.reshape(pointers.numel)).reshape(pointers.shape)


@triton.jit
def _unscaled(
    x: tl.tensor, codes: tl.tensor, FORM: tl.constexpr, TABLE: tl.constexpr, WORD: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each word's codes times its inputs, and the sum of those inputs; both times 2**_RAISED and what 1 reads as."""
    BITS: tl.constexpr = 32 // WORD
    index = tl.arange(0, WORD)[None, None, :]
    total = tl.sum(x, 2) * 2.0 ** (_RAISED - 149)
    if FORM == "fp8":
        raised, terms = x * 2.0**_RAISED, tl.zeros(codes.shape, tl.float32)
    elif TABLE != 0:
        raised, terms = x * 2.0**_RAISED, (total * -128).broadcast_to(codes.shape)
    else:
        if BITS == 8:
            codes ^= -0x7F7F7F80  # plus 128 in each byte, as 4-bit codes are held plus 8
        raised = x * ((-(index * BITS % 16) + 127 + _RAISED) << 23).to(tl.float32, bitcast=True)
        terms = (total * -(2 ** (BITS - 1))).broadcast_to(codes.shape)
    for place in tl.static_range(WORD):  # a chain of multiply-adds, where tl.sum would make a tree
        bit = place * BITS
        if FORM == "fp8":
            tiny = (codes << (24 - bit) >> 4) & -0x78100000  # sign, exponent and fraction: reads as value * 2**-120
        elif TABLE != 0:
            tiny = look_up((codes >> bit) & 15, TABLE)  # reads as entry * 2**-149
        else:
            tiny = (codes >> (bit & 16)) & ((2**BITS - 1) << bit % 16)  # reads as code * 2**(bit % 16 - 149)
        factor = tl.sum(tl.where(index == place, raised.to(tl.int32, bitcast=True), 0), 2)  # compiles to nothing
        terms += tiny.to(tl.float32, bitcast=True) * factor.to(tl.float32, bitcast=True)
    return terms, total
