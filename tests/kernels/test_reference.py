import pytest
import torch

from tests.kernels.batches import pack, scattered_tables
from tests.kernels.checks import KernelChecks
from tokenport_server.engine.blocks import BLOCK_SIZE
from tokenport_server.kernels import reference
from tokenport_server.kernels.device_batch import DeviceBatch
from tokenport_server.kernels.select import select_kernels


class TestReference(KernelChecks):
    @pytest.fixture
    def kernels(self):
        return select_kernels("cpu")

    @pytest.fixture
    def device(self):
        return "cpu"

    @pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
    def dtype(self, request):
        return request.param


def test_decode_rows_share_calls_without_being_padded_to_the_longest(monkeypatch):
    lengths = [5000, *range(100, 160)]
    tables, blocks = scattered_tables(lengths)
    batch = DeviceBatch.of(pack([(length - 1, length) for length in lengths], tables), "cpu")
    gathered = []

    def record(queries, keys, *_):
        gathered.append(keys.shape[0] * keys.shape[2])
        return queries

    monkeypatch.setattr(reference, "_attention", record)
    reference.attend(torch.zeros(len(lengths), 1, 8), *torch.zeros(2, blocks, BLOCK_SIZE, 1, 8), batch, 1.0)

    assert gathered == [5000, 60 * 159]


def test_an_old_gpu_gets_the_torch_kernels_with_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert select_kernels.__wrapped__("cuda") is reference
    assert "compute capability 8.0" in caplog.text
