"""Shards sum to the whole decoder. The ranks here are threads, so that many cases cost little."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.adapters.making import lora, save_adapter
from tests.runners.driving import random_tokens
from tests.tiny_models import tiny_model
from tokenport_server.decoder.contract import Capacity
from tokenport_server.decoder.device import DeviceDecoder
from tokenport_server.decoder.extract import take_weights
from tokenport_server.decoder.lora import join_terms
from tokenport_server.decoder.shard import Shard, divide
from tokenport_server.decoder.weights import LINEARS
from tokenport_server.errors import StartupError
from tokenport_server.kernels import reference
from tokenport_server.kernels.batch import PackedBatch
from tokenport_server.kernels.quantized import quantize
from tokenport_server.weights.lora import linear_shapes, read_lora
from tokenport_server.weights.quantized.fp8 import round_to_fp8

# Three KV heads, as SmolLM2 has. Heads are shorter than groups, so some cuts go through those.
_SIZES = {"num_attention_heads": 18, "num_key_value_heads": 3, "hidden_size": 288, "intermediate_size": 160}


def _act_order(weight):
    order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0))
    rounded = quantize(weight[:, order], 4)
    return replace(rounded, offsets=rounded.scales / 2, order=order)


_FORMATS = {
    "plain": lambda weight: weight,
    "4-bit": lambda weight: quantize(weight, 4),
    "act-order": _act_order,
    "fp8": round_to_fp8,
}


def _model():
    return tiny_model("llama3", attention_bias=True, mlp_bias=True, **_SIZES)


def _weights(rounding):
    def rounded(layer):
        linears = {name: getattr(layer, name) for name in LINEARS}
        return replace(layer, **{name: replace(each, weight=rounding(each.weight)) for name, each in linears.items()})

    whole = take_weights(_model())
    return replace(whole, layers=map(rounded, whole.layers))


def _logits(decoder, adapter):
    """Of two sequences, the second under the adapter."""
    decoder.allocate(Capacity(blocks=2, context_length=32, sequences=2, rows=40))
    decoder.set_adapter(1, adapter)
    positions = np.tile(np.arange(20), 2)
    arrays = random_tokens(40), positions, positions + np.repeat([0, 32], 20), [0, 20, 40], [20, 20], [[0], [1]]
    return decoder.forward(PackedBatch(*(np.array(each, np.int32) for each in (*arrays, range(40), [0, 1]))))


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("lora"), _model()
    save_adapter(folder, model, lora())
    shapes = linear_shapes(model)
    return join_terms(read_lora(folder, shapes).terms, shapes)


@pytest.mark.parametrize("ranks", [2, 3, 5])
@pytest.mark.parametrize("weights", _FORMATS)
def test_the_shards_give_the_logits_of_the_whole(weights, ranks, adapter):
    meeting, partials = threading.Barrier(ranks, timeout=20), [None] * ranks

    def run(rank, share, whole):
        def reduce(partial):
            partials[rank] = partial.clone()
            meeting.wait()
            partial.copy_(sum(partials))
            meeting.wait()

        shard = Shard(whole.shape, share, rank == 0, torch.device("cpu"), torch.float32)
        return _logits(DeviceDecoder(shard.weights(whole), reference, reduce), shard.adapter(adapter))

    wholes = [_weights(_FORMATS[weights]) for _ in range(ranks + 1)]
    with ThreadPoolExecutor(ranks) as threads:
        got, *_ = threads.map(run, range(ranks), divide(_model().config, ranks), wholes)
    torch.testing.assert_close(got, _logits(DeviceDecoder(wholes[-1], reference), adapter), atol=2e-3, rtol=0)


def test_every_count_of_ranks_up_to_the_heads_covers_each_head_once():
    config = _model().config
    for ranks in range(1, 19):
        shares = divide(config, ranks)
        assert [head for share in shares for head in share.heads] == list(range(18))
        assert [unit for share in shares for unit in share.units] == list(range(160))
        assert all(share.units and {head // 6 for head in share.heads} == set(share.kv_heads) for share in shares)
    with pytest.raises(StartupError, match="--tensor-parallel is 19, but this model's heads allow at most 18"):
        divide(config, 19)
