"""Each layout of packed weights, through its own two kernels."""

import ctypes

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from tokenport_server.kernels.cpu import compiler
from tokenport_server.kernels.cpu.memory import Arena, zeros
from tokenport_server.kernels.cpu.packing import kernels_of, look_up, pack
from tokenport_server.kernels.cpu.strips import STRIP
from tokenport_server.kernels.cpu.words import Words
from tokenport_server.kernels.quantized import Quantized, join, quantize
from tokenport_server.weights.gguf.blocks import read_codes

GGUF_TYPES = "Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4".split()  # noqa: SIM905
ROWS = 7  # a whole tile, and some rows more


def packed(weight, exact=False):
    arena = Arena()
    (matrix,) = pack(arena, [(weight, None)], exact=exact)
    return arena.seal(), matrix


def product(weight, x, exact=False):
    """x @ weight.T."""
    arena, matrix = packed(weight, exact)
    round_row, multiply = (
        ctypes.CFUNCTYPE(None, *count * [ctypes.c_int64])(kernel.address)
        for kernel, count in zip(kernels_of(matrix.layout), (5, 6), strict=True)
    )
    padded = np.pad(x.astype(np.float32), [(0, 0), (0, STRIP)])
    if matrix.order:
        padded = np.ascontiguousarray(padded[:, arena[matrix.order :][: 4 * matrix.order_size].view(np.int32)])
    levels = zeros((len(x), matrix.layout.row_bytes(matrix.inputs)), np.uint8)
    for row, values in enumerate(padded):
        round_row(values.ctypes.data, matrix.inputs, levels.ctypes.data, row, len(x))
    out = np.full((matrix.count, len(x), STRIP), np.nan, np.float32)
    for index, sums in enumerate(out):
        strip = arena.ctypes.data + matrix.strips + index * matrix.strip_bytes
        multiply(strip, matrix.inputs, levels.ctypes.data, len(x), sums.ctypes.data, strip)
    return np.hstack(out)[:, : matrix.outputs]


def exact_levels(inputs):
    """Rows that 8 bits hold exactly: each span is whole numbers up to 127, times a unit of its own."""
    random = np.random.default_rng(0)
    levels = random.integers(-127, 128, (ROWS, -(-inputs // 32), 32))
    levels[:, :, 3], levels[0], levels[1] = 127, 127, -127  # the first two rows make the largest sums
    return (levels * random.uniform(0.001, 0.1, (*levels.shape[:2], 1))).reshape(ROWS, -1)[:, :inputs]


def assert_stands_for(weight, values, x):
    error = np.abs(product(weight, x) - x @ values.T)
    assert (error <= 2e-6 * np.abs(x) @ np.abs(values.T)).all()
    arena, matrix = packed(weight)
    rows = np.array([len(values) - 1, 0, 17, 17, 33], np.int32)
    np.testing.assert_allclose(look_up(arena, [matrix], rows), values[rows], atol=1e-6 * np.abs(values).max())


def random_blocks(kind, outputs=45, inputs=512):
    """Of any bytes, but for the scales that no model has."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (40 * outputs * inputs // weights, size), np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, kind)).max(axis=1)
    return blocks[(largest > 0.01) & (largest < 1000)][: outputs * inputs // weights].reshape(outputs, -1)


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_a_gguf_type_keeps_the_width_and_the_values_of_its_file(name):
    rows = random_blocks(Type[name])
    weight = read_codes(rows, Type[name])
    assert packed(weight)[1].strip_bytes == STRIP * rows.shape[1]
    values, x = gguf.dequantize(rows, Type[name]), exact_levels(512)
    if name in ("Q4_1", "Q5_1"):  # their offsets are rounded again, once they are those of the middle code
        np.testing.assert_allclose(weight.float(), values, atol=1e-3 * np.abs(values).max())
        values = weight.float().numpy()
    assert_stands_for(weight, values, x)


def test_steps_survive_slicing_and_joining():
    rows = random_blocks(Type.Q4_K, inputs=768)
    whole = read_codes(rows, Type.Q4_K)
    weight = join([whole[20:], whole[:20]]).columns(256, 768).to(torch.device("cpu"))
    assert packed(weight)[1].strip_bytes == STRIP * 512 * 4.5 / 8
    assert_stands_for(weight, np.roll(gguf.dequantize(rows, Type.Q4_K), -20, 0)[:, 256:], exact_levels(512))


def test_types_that_are_joined_or_cut_through_a_block_keep_their_values():
    four, six = (read_codes(random_blocks(kind), kind) for kind in (Type.Q4_K, Type.Q6_K))
    for weight in (join([four, six]), four.columns(32, 128)):
        assert_stands_for(weight, weight.float().numpy(), exact_levels(weight.shape[1]))


@pytest.mark.parametrize(("bits", "group", "inputs"), [(4, 128, 256), (8, 16, 80), (8, 608, 608)])
def test_codes_with_offsets_and_an_order_as_gptq_has_them(bits, group, inputs):
    random, middle = torch.Generator().manual_seed(0), 1 << bits - 1
    codes = torch.randint(-middle, middle, (45, inputs), generator=random, dtype=torch.int8)
    codes[0], codes[1] = -middle, middle - 1
    scales, offsets = torch.randn(2, 45, inputs // group, generator=random).half()
    order = torch.randperm(inputs, generator=random)
    weight = Quantized(codes, bits, scales, offsets, order)
    assert_stands_for(weight, weight.float().numpy(), exact_levels(inputs)[:, order.argsort()])


@pytest.mark.parametrize(("exact", "steps"), [(False, 254), (True, 254**2)])
def test_an_activation_is_rounded_by_its_own_span_alone(exact, steps):
    x = np.random.default_rng(0).normal(size=(ROWS, 64))
    x[:, 5] = 30000
    rounded = product(Quantized(torch.eye(64, dtype=torch.int8), 8, torch.ones(64, 2).half()), x, exact)
    half_units = np.abs(x).reshape(ROWS, 2, 32).max(2).repeat(32, 1) / steps
    assert (np.abs(rounded - x) <= 1.02 * half_units).all()


@pytest.mark.parametrize(("inputs", "dtype"), [(128, torch.bfloat16), (128, torch.float16), (60, torch.bfloat16)])
def test_sixteen_bit_floats_come_back_from_a_table(inputs, dtype):
    weight = torch.randn(301, inputs, generator=torch.Generator().manual_seed(0)).to(dtype)
    (arena, matrix), rows = packed(weight), np.array([300, 0, 17, 17, 33], np.int32)
    assert (matrix.layout == Words()) == (inputs == 128 and bool(compiler.PAIR_PRODUCT))
    np.testing.assert_allclose(look_up(arena, [matrix], rows), weight[rows].float(), atol=2**-12)


@pytest.mark.parametrize("pattern", [np.ones(128), -np.ones(128), 1.0 * (np.arange(128) % 64 < 4)])
def test_sixteen_bit_sums_do_not_overflow_where_inputs_and_weights_line_up(pattern):
    weight, x = torch.from_numpy(np.linspace(-2, 2, 320)[:, None] * pattern).bfloat16(), 3 * pattern[None]
    np.testing.assert_allclose(product(weight, x), x @ weight.float().numpy().T, atol=1e-4, rtol=2e-4)


def test_an_outlier_costs_the_other_groups_of_sixteen_bit_levels_nothing():
    random = np.random.default_rng(0)
    x, weight = random.normal(size=(1, 192)), torch.from_numpy(random.normal(size=(320, 192))).bfloat16()
    x[0, :64], x[0, 5], weight[:, 5], weight[7] = 0, 30000, 0, 0
    np.testing.assert_allclose(product(weight, x), x @ weight.float().numpy().T, atol=5e-3)


def test_four_bit_weights_are_closer_than_q4_0():
    weight = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))
    weight[0] = 0
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), Type.Q4_0), Type.Q4_0))
    assert (quantize(weight, 4).float() - weight).square().sum() < 0.92 * (theirs - weight).square().sum()
