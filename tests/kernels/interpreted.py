"""The Triton kernels under Triton's interpreter. test_triton.py runs this file, in a process of its own."""

import pytest
import torch
from triton.runtime import interpreter

from tests.decoder.device_checks import DecoderChecks
from tests.kernels.checks import TritonChecks
from tokenport_server.decoder.device import DeviceDecoder
from tokenport_server.kernels import device_batch, reference
from tokenport_server.kernels.triton import TritonKernels, attention, floors, products, tiled, vector


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    """The interpreter's time goes by the number of programs."""
    for module in (attention, device_batch):
        monkeypatch.setattr(module, "SPARE_TILES", 4)
    monkeypatch.setattr(floors, "_BLOCK", 2048)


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

    @pytest.fixture
    def kernels(self):
        return TritonKernels()

    @pytest.fixture
    def dtype(self):
        return torch.float16  # the interpreter's bfloat16 is wrong


class AfterTheFirstStep(DeviceDecoder):
    """torch's kernels take the text past its window, where Triton's then read what they stored, and go on."""

    def forward(self, batch):
        logits = super().forward(batch)
        self.kernels = TritonKernels()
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
