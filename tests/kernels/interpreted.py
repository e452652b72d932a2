"""The Triton kernels under Triton's interpreter. test_triton.py runs this file, in a process of its own."""

import mmap
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from triton.runtime import interpreter

from tests.decoder.cases import case_model, described
from tests.decoder.device_checks import DecoderChecks, assert_same_bits_in_any_batch
from tests.kernels.batches import pack
from tests.kernels.checks import TritonChecks, assert_close
from tests.kernels.draws import DrawChecks
from tokenport_server.decoder.device import DeviceDecoder
from tokenport_server.engine.blocks import BLOCK_SIZE
from tokenport_server.kernels import device_batch, reference, sampling
from tokenport_server.kernels.device_batch import DeviceBatch
from tokenport_server.kernels.operands import Heads, Stack
from tokenport_server.kernels.triton import TritonKernels, attention, floors, picking, products, tiled, vector
from tokenport_server.kernels.triton.routing import Groups


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    """The interpreter's time goes by the number of programs."""
    for module in (attention, device_batch):
        monkeypatch.setattr(module, "SPARE_TILES", 4)
    monkeypatch.setattr(floors, "_BLOCK", 2048)


@pytest.fixture(autouse=True)
def loop_bounds(monkeypatch):
    """Triton 3.6's interpreter takes a loop's bound with `int(array)`, which numpy refuses from 2.4 on."""
    patch_tensor = interpreter._patch_lang_tensor

    def with_bounds(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", with_bounds)


@pytest.fixture
def device():
    return "cpu"


class TestKernels(TritonChecks):
    @pytest.fixture(autouse=True)
    def fp8_cores(self, monkeypatch):
        monkeypatch.setattr(products, "_has_fp8_cores", lambda _: True)

        def round_to_fp8(values, *_):  # the interpreter's own rounding loses the carry into the exponent
            return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

        monkeypatch.setattr(interpreter, "_convert_float", round_to_fp8)

        def scaled_mm(a, b, a_scales, b_scales, bias, out_dtype, use_fast_accum):
            """torch 2.11 has no scale for each row on a CPU. The assertions are what its CUDA kernel asks for."""
            assert a.is_contiguous()
            assert b.T.is_contiguous()
            assert not any(size % 16 for size in b.shape)
            assert (a_scales.shape, b_scales.shape) == ((len(a), 1), (1, b.shape[1]))
            assert all(each.dtype == torch.float32 and each.is_contiguous() for each in (a_scales, b_scales))
            return (a.float() @ b.float() * a_scales * b_scales + (0 if bias is None else bias)).to(out_dtype)

        monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)

    @pytest.fixture
    def kernels(self):
        return TritonKernels()

    @pytest.fixture
    def dtype(self):
        return torch.float16  # the interpreter's bfloat16 is wrong


class TestDraw(DrawChecks):
    @pytest.fixture(autouse=True)
    def on_triton(self, monkeypatch):
        """Finding the floors is slow here, and `TestKernels` compares that with the reference."""
        kernels = SimpleNamespace(pick=TritonKernels().pick, least_kept=reference.least_kept)
        monkeypatch.setattr(sampling, "select_kernels", lambda _: kernels)

    @pytest.fixture
    def rows(self):
        return 6


class AfterTheFirstStep(DeviceDecoder):
    """torch's kernels take the text past its window, where Triton's then read what they stored, and go on."""

    later = TritonKernels()

    def forward(self, batch):
        logits = super().forward(batch)
        self.kernels = self.later
        return logits


class TestDecoder(DecoderChecks):
    @pytest.fixture
    def build(self, monkeypatch):
        monkeypatch.setattr(tiled, "_FLOAT32", tiled.Tile(16, 128, 128, 4))
        monkeypatch.setattr(vector, "_PLAIN_SPAN", 256)
        monkeypatch.setattr(vector, "_PACKED_SPAN", 256)
        monkeypatch.setattr(attention, "TILE_ROWS", 2)
        return lambda *model: AfterTheFirstStep(*model, reference)

    @pytest.fixture
    def steps(self):
        return [({0: (0, 31), 1: (0, 1)}, []), ({0: (31, 33), 1: (1, 2)}, None), ({0: (33, 34)}, None)]

    def test_repeatable_kernels_give_the_same_bits_in_any_batch(self, build, monkeypatch):
        def dot(_, a, b, sums, *__):  # numpy's own sums a row by its place in the tile, as no GPU does
            return interpreter.TensorHandle((a.data[:, :, None] * b.data).sum(1) + sums.data, sums.dtype.scalar)

        monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)
        monkeypatch.setattr(attention, "TILE_ROWS", 4)
        decoder = build(*described(case_model("gpt_oss")))
        decoder.later = TritonKernels(repeatable=True)
        assert_same_bits_in_any_batch(decoder, [({0: (0, 85)}, [])])  # its window passes into a new block of keys


def sparse(*size, dtype=torch.float16):
    """Zeros, of which only the pages that are touched take memory."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000  # MAP_NORESERVE
    return torch.frombuffer(mmap.mmap(-1, int(np.prod(size)) * dtype.itemsize, flags), dtype=dtype).view(size)


class TestOffsets:
    """The interpreter's integers are as wide as a GPU's. Each test reaches the far end of a huge tensor."""

    @pytest.fixture
    def randn(self):
        generator = torch.Generator().manual_seed(0)
        return lambda *size: torch.randn(size, generator=generator).half()

    @pytest.fixture
    def last_programs(self, monkeypatch):
        """On a long axis of a grid, only the last program runs."""

        def cut(*bounds):
            return range(*bounds)[-1:] if len(bounds) == 1 and bounds[0] > 1000 else range(*bounds)

        monkeypatch.setattr(interpreter, "range", cut, raising=False)

    def test_a_cache_of_100_gb(self, randn):
        blocks = 50 * 10**9 // (BLOCK_SIZE * 2 * 16 * 2)
        qkv, results = randn(4, 6 * 16), []
        for kernels, size in ((TritonKernels(), blocks), (reference, 2)):
            caches = [sparse(size, BLOCK_SIZE, 2, 16) for _ in range(2)]
            batch = DeviceBatch.of(pack([(0, 3), (0, 1)], np.array([[size - 1], [size - 2]])), "cpu")
            queries = kernels.rope_store(qkv, Heads(2), None, None, *caches, batch)
            mixed = kernels.attend(queries, *caches, batch, 0.25)
            kernels.store(mixed, queries, *caches, batch)
            results.append(torch.cat([mixed.flatten(), *(cache[-2:].flatten() for cache in caches)]))
        assert_close(*results)

    def test_the_draw_from_8_300_rows_of_260_000_logits(self, last_programs, monkeypatch):
        for module, name in ((floors, "_CHUNK"), (floors, "_BLOCK"), (picking, "_CHUNK")):
            monkeypatch.setattr(module, name, 32768)
        rows, kernels = 8300, TritonKernels()
        logits, ones = sparse(rows, 260_000, dtype=torch.float32), torch.ones(rows)
        logits[-1, [5, 259_000, 259_999]] = torch.tensor([49.0, 50.0, 48.0])
        top_k = np.full(rows, 2.0)
        floor = kernels.least_kept(logits, 50 * ones, ones, top_k, top_k * np.inf)
        assert floor[-1] == 49
        assert kernels.pick(logits, 50 * ones, floor, ones, 0 * ones, -ones)[-1] == 259_000

    def test_a_product_of_8_300_rows_and_260_000_outputs(self, randn, last_programs, monkeypatch):
        x, weight = randn(8300, 16), sparse(260_000, 16)
        monkeypatch.setattr(
            x, "new_empty", lambda *size, **_: sparse(*size) if len(size) == 2 else torch.empty(0).half()
        )
        weight[-1] = randn(16)
        product = TritonKernels(repeatable=True).linear(x, weight, None)
        assert_close(product[:, -1], x.float() @ weight[-1].float())

    def test_a_stack_of_ten_billion_weights(self, randn):
        experts, x = 10**10 // (32 * 32), randn(1, 32)
        stack, last = Stack(sparse(experts * 32, 32), None, experts), torch.tensor([experts - 1], dtype=torch.int32)
        stack.weight[-32:] = randn(32, 32)
        expected = x.float() @ stack.weight[-32:].float().T
        assert_close(vector.multiply(x, stack, None, last), expected)
        groups = Groups(torch.tensor([[experts - 1, 0, 1]], dtype=torch.int32), torch.zeros_like(last))
        assert_close(tiled.multiply(x, stack, tiled.choose_tile(1, x.dtype, False), groups), expected)
