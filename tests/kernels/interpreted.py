"""The Triton kernels under Triton's interpreter. test_triton.py runs this file, in a process of its own."""

import pytest
import torch
from triton.runtime import interpreter

from tests.kernels.checks import TritonChecks
from tests.kernels.decoding import CHUNKED, assert_decodes_like_transformers
from tokenport_server.decoder.device import DeviceDecoder
from tokenport_server.kernels import triton


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    """The interpreter's time goes by the number of programs."""
    monkeypatch.setattr(triton.attention, "_BUSY_PROGRAMS", 3)
    monkeypatch.setattr(triton.floors, "_BLOCK", 2048)


@pytest.fixture(autouse=True)
def fp8_cores(monkeypatch):
    monkeypatch.setattr(triton.products, "_has_fp8_cores", lambda _: True)

    def round_to_fp8(values, *_):  # the interpreter's own rounding loses the carry into the exponent
        return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", round_to_fp8)


class TestInterpreted(TritonChecks):
    @pytest.fixture
    def kernels(self):
        return triton

    @pytest.fixture
    def device(self):
        return "cpu"

    @pytest.fixture
    def dtype(self):
        return torch.float16  # the interpreter's bfloat16 is wrong


def test_decoder_matches_transformers(monkeypatch):
    monkeypatch.setattr(triton.vector, "_PLAIN_SPAN", 128)
    assert_decodes_like_transformers("qwen3", "cpu", lambda *model: DeviceDecoder(*model, triton), CHUNKED)
