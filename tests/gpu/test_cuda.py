"""The kernels, the sampler and the graphs on a real GPU. These need no network."""

import numpy as np
import pytest
import torch

from tests.decoder.cases import case_model, described
from tests.decoder.device_checks import ROUNDINGS, SHRINKING, DecoderChecks, assert_same_bits_in_any_batch, rounded
from tests.kernels.batches import pack, scattered_tables
from tests.kernels.checks import KernelChecks, TritonChecks, assert_close, plain_attention
from tests.kernels.draws import DrawChecks
from tests.tiny_models import tiny_model
from tokenport_server.decoder.contract import Capacity
from tokenport_server.decoder.device import DeviceDecoder
from tokenport_server.engine.blocks import BLOCK_SIZE
from tokenport_server.kernels import reference
from tokenport_server.kernels.device_batch import DeviceBatch
from tokenport_server.kernels.sampling import draw
from tokenport_server.kernels.select import select_kernels
from tokenport_server.runners.graphs import GraphedDecoder, with_graphs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture
def device():
    return "cuda"


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=str)
def dtype(request):
    return request.param


@pytest.fixture
def kernels():
    pytest.importorskip("triton")
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs sm_80 or later")
    selected = select_kernels("cuda")
    assert selected is not reference
    return selected


class TestTriton(TritonChecks):
    pass


class TestTorch(KernelChecks):
    @pytest.fixture
    def kernels(self):
        return reference


class TestDraw(DrawChecks):
    pass


class TestGraphedDecoder(DecoderChecks):
    @pytest.fixture
    def build(self, kernels):
        def graphed(*model):
            decoder = with_graphs(DeviceDecoder(*model, kernels))
            assert isinstance(decoder, GraphedDecoder)
            return decoder

        return graphed

    @pytest.fixture
    def steps(self):
        return SHRINKING


@pytest.mark.parametrize(
    ("name", "rounding"), [("llama", None), ("gemma4_text", None), ("qwen3_next", None), ("gpt_oss", "table")]
)
def test_repeatable_kernels_give_the_same_bits_in_any_batch(kernels, name, rounding):
    model = case_model(name, dtype=torch.bfloat16)
    held = rounded(model, ROUNDINGS[rounding], "cuda") if rounding else described(model, device="cuda")
    decoder = with_graphs(DeviceDecoder(*held, select_kernels("cuda", True)))
    assert_same_bits_in_any_batch(decoder, [({0: (0, 94)}, [])])


def test_steps_queue_up_with_no_wait_and_keep_their_own_inputs(kernels):
    decoder = with_graphs(DeviceDecoder(*described(tiny_model("llama", dtype=torch.bfloat16), device="cuda"), kernels))
    tables, blocks = scattered_tables([40] * 3)
    batches = [pack([(0, 8)] * 3, tables, logit_rows=[7, 15, 23])]
    batches += [pack([(position, position + 1)] * 3, tables) for position in range(8, 40)]
    settings = np.array([[0, 0, 1, 0, 0.5], [1, 0, 1, 0, 0.5], [1, 20, 0.9, 0, 0.5]])
    capacity = Capacity(blocks, context_length=64, sequences=4, rows=64)
    decoder.allocate(capacity)
    one_by_one = [draw(decoder.forward(batch), settings).tolist() for batch in batches]

    decoder.allocate(capacity)
    torch.cuda._sleep(10**9)  # so that the host runs ahead
    torch.cuda.set_sync_debug_mode("error")
    try:
        queued = [draw(decoder.forward(batch), settings) for batch in batches]
    finally:
        torch.cuda.set_sync_debug_mode("default")

    assert torch.stack(queued).tolist() == one_by_one


def test_blocks_beyond_two_billion_elements_are_reached(kernels):
    blocks = 2**31 // (BLOCK_SIZE * 8 * 128) + 2
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB of free GPU memory")
    caches = torch.empty(2, blocks, BLOCK_SIZE, 8, 128, dtype=torch.bfloat16, device="cuda")
    generator = torch.Generator().manual_seed(0)
    queries, keys, values = torch.randn(3, 40, 8, 128, generator=generator).to(caches)
    batch = DeviceBatch.of(pack([(0, 40)], [np.array([blocks - 1, blocks - 2])]), "cuda")

    kernels.store(keys, values, *caches, batch)

    assert_close(kernels.attend(queries, *caches, batch, 0.1), plain_attention(queries, keys, values, 0.1, 0, 0))
