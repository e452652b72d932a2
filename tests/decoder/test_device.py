"""The device form on torch's kernels. `tests/kernels/interpreted.py` runs the same checks on Triton's."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from msgspec.structs import replace

from tests.decoder.cases import case_model, described
from tests.decoder.device_checks import (
    CHUNKED,
    GAP,
    SHRINKING,
    DecoderChecks,
    adapted,
    batches_of,
    largest_gap,
    rounded,
    with_table,
)
from tokenport_server.decoder.contract import CacheLayout
from tokenport_server.decoder.description import Attention, find
from tokenport_server.decoder.device import DeviceDecoder
from tokenport_server.decoder.device_weights import Weights
from tokenport_server.decoder.reader import Reader
from tokenport_server.decoder.shard import shard
from tokenport_server.kernels import reference


class TestReference(DecoderChecks):
    @pytest.fixture
    def build(self):
        return lambda *model: DeviceDecoder(*model, reference)

    @pytest.fixture
    def device(self):
        return "cpu"

    @pytest.fixture
    def steps(self):
        return SHRINKING


@pytest.mark.parametrize("name", ["olmoe", "gpt_oss", "gemma4_experts", "qwen3_next", "lfm2"])
def test_three_ranks_add_up_to_the_whole(name):
    model, barrier, parts = case_model(name), threading.Barrier(3, timeout=20), [None] * 3
    decoder, reader = described(model)

    def run(rank):
        def reduce(part):
            parts[rank] = part.clone()
            barrier.wait()
            part.copy_(sum(parts))
            barrier.wait()

        own = DeviceDecoder(shard(decoder, rank, 3), reader, reference, reduce)
        if not rank:
            return largest_gap(own, [model], CHUNKED)
        _, batches, capacity = batches_of(CHUNKED, decoder=own)
        own.allocate(capacity)
        return [own.forward(batch) for batch in batches]

    with ThreadPoolExecutor(3) as pool:
        gap, *_ = pool.map(run, range(3))
    assert gap < GAP


def test_a_slot_can_be_given_to_another_adapter_or_freed():
    model = case_model("llama")
    decoder = DeviceDecoder(*described(model), reference)
    decoder.set_adapter(1, adapted(model, 4, 0)[0])
    layout = decoder.adapter_layout

    adapter, merged = adapted(model, 2, 1, lambda module: "q_proj" in module)
    decoder.set_adapter(1, adapter)
    assert largest_gap(decoder, {1: merged}, CHUNKED, slots=[1, 1]) < GAP
    decoder.set_adapter(1, {})
    assert largest_gap(decoder, {1: model}, CHUNKED, slots=[1, 1]) < GAP
    assert decoder.adapter_layout == layout


def test_experts_with_a_table_stay_at_four_bits():
    decoder, reader = rounded(case_model("gpt_oss"), with_table, "cpu")
    down = decoder.layers[0][1].operation.routed.down
    assert Weights(reader).stack(down).weight.codes.nbytes == down.experts * down.outputs * down.inputs // 2


def test_a_tied_embedding_is_read_once_and_no_reader_is_kept(monkeypatch):
    decoder, reader = described(case_model("llama"))
    read, matrix = [], Reader.matrix
    monkeypatch.setattr(
        Reader, "matrix", lambda self, linear, *rest: read.append(linear) or matrix(self, linear, *rest)
    )
    built, alive = DeviceDecoder(decoder, reader, reference), weakref.ref(reader)
    del reader
    assert read.count(decoder.head) == 1
    assert alive() is None
    assert built.vocab == decoder.vocab


def test_only_layers_that_store_keys_have_a_cache():
    decoder, reader = described(case_model("gemma4_text"))  # two layers that store, and two that borrow
    window = next(find(Attention, decoder)).window
    sliding, full = (2 * 2 * head_dim * torch.float32.itemsize for head_dim in (32, 64))
    assert DeviceDecoder(decoder, reader, reference).cache_layout() == CacheLayout(full, sliding, window)
    cut = replace(decoder, layers=((), decoder.layers[1], (), ()))
    assert DeviceDecoder(cut, reader, reference).cache_layout() == CacheLayout(full)
