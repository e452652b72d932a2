"""The Triton kernels under Triton's interpreter. test_triton.py runs this file, in a process of its own."""

import pytest
import torch

from tests.kernels.checks import TritonChecks
from tests.kernels.decoding import CHUNKED, assert_decodes_like_transformers
from tokenport_server.kernels import triton
from tokenport_server.models.fused.device import DeviceDecoder


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    """The interpreter's time goes by the number of programs."""
    monkeypatch.setattr(triton.attention, "_BUSY_PROGRAMS", 3)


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
    monkeypatch.setattr(triton.products, "_OUTPUTS_BLOCK", 128)
    assert_decodes_like_transformers("qwen3", "cpu", lambda weights: DeviceDecoder(weights, triton), CHUNKED)
