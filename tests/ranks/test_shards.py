"""Shards sum to the whole decoder. The ranks here are threads, so that many cases cost little."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from tests.adapters.making import lora, save_adapter
from tests.decoder.cases import CASES, case_model, described
from tests.kernels.batches import with_room_for_states, with_states
from tests.runners.driving import random_tokens
from tests.tiny_models import SIZES, tiny_model
from tokenport_server.decoder.contract import CacheLayout, Capacity
from tokenport_server.decoder.description import Attention, Mlp, find
from tokenport_server.decoder.device import DeviceDecoder
from tokenport_server.decoder.families.table import describe
from tokenport_server.decoder.reader import Reader, join_terms
from tokenport_server.decoder.shard import shard
from tokenport_server.errors import StartupError
from tokenport_server.kernels import reference
from tokenport_server.kernels.batch import PackedBatch
from tokenport_server.kernels.quantized import quantize
from tokenport_server.startup.parallel import joint_layout
from tokenport_server.weights.lora import linear_shapes, read_lora
from tokenport_server.weights.quantized.fp8 import round_to_fp8
from tokenport_server.weights.source import Stored, held_source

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


def _source(model, rounding):
    source = dict(held_source(model.state_dict()))
    for name in [name for name in source if name.endswith("_proj.weight")]:
        codes = rounding(model.get_parameter(name))
        source[name] = Stored(source[name].measure, codes.__getitem__, source[name].widen)
    return source


def _logits(description, source, terms, reduce=None):
    """Of two sequences, the second under the adapter."""
    reader = Reader(source, torch.device("cpu"), torch.float32)
    decoder = DeviceDecoder(description, reader, reference, reduce)
    decoder.allocate(with_room_for_states(Capacity(blocks=2, context_length=32, sequences=2, rows=40)))
    decoder.set_adapter(1, join_terms(description, terms, reader.orders))
    positions = np.tile(np.arange(20), 2)
    arrays = random_tokens(40), positions, [positions + np.repeat([0, 32], 20)], [0, 20, 40], [20, 20], [0, 1]
    batch = PackedBatch(*(np.array(each, np.int32) for each in (*arrays, [[0, 1]], range(40), [0, 1])))
    return decoder.forward(with_states(batch))


def _terms(folder, model):
    save_adapter(folder, model, lora(target_modules=list(linear_shapes(model))))
    return read_lora(folder, linear_shapes(model)).terms


def _assert_shards_sum_to_the_whole(model, source, terms, ranks):
    whole, meeting, partials = described(model)[0], threading.Barrier(ranks, timeout=20), [None] * ranks

    def run(rank):
        def reduce(partial):
            partials[rank] = partial.clone()
            meeting.wait()
            partial.copy_(sum(partials))
            meeting.wait()

        return _logits(shard(whole, rank, ranks), source, terms, reduce)

    with ThreadPoolExecutor(ranks) as threads:
        got, *_ = threads.map(run, range(ranks))
    torch.testing.assert_close(got, _logits(whole, source, terms), atol=2e-3, rtol=0)


@pytest.fixture(scope="module")
def terms(tmp_path_factory):
    return _terms(tmp_path_factory.mktemp("lora"), _model())


@pytest.mark.parametrize("ranks", [2, 3, 5])
@pytest.mark.parametrize("weights", _FORMATS)
def test_the_shards_give_the_logits_of_the_whole(weights, ranks, terms):
    model = _model()
    _assert_shards_sum_to_the_whole(model, _source(model, _FORMATS[weights]), terms, ranks)


@pytest.mark.parametrize("name", CASES)
def test_every_family_is_sharded(tmp_path, name):
    """With three ranks, two hold the same KV head."""
    model = case_model(name)
    _assert_shards_sum_to_the_whole(model, held_source(model.state_dict()), _terms(tmp_path, model), 3)


@pytest.mark.parametrize("name", ["qwen3_5_text", "lfm2"])
def test_ranks_that_share_a_memory_count_their_states_apart_from_their_keys(name):
    """The first of two ranks has two of three KV heads, and half of each state."""
    heads = {"linear_num_key_heads": 4, "linear_num_value_heads": 4} if name == "qwen3_5_text" else {}
    config = AutoConfig.for_model(name, **SIZES | CASES[name][1] | _SIZES | heads | {"hidden_size": 2304})
    shards = [shard(describe(config, 128, tied=False), rank, 2) for rank in range(2)]
    first = CacheLayout(full_bytes=200, state_bytes=1000)
    assert joint_layout(first, shards) == CacheLayout(full_bytes=300, state_bytes=2000)
    assert joint_layout(first, shards[:1]) == first


def test_every_count_of_ranks_up_to_the_heads_covers_each_head_once():
    layer = described(_model())[0]
    for ranks in range(1, 19):
        shards = [shard(layer, rank, ranks) for rank in range(ranks)]
        spans = [[part.rows for part in next(find(Attention, each)).qkv.parts] for each in shards]
        heads = [[range(span.start // 16, span.stop // 16) for span in three] for three in spans]
        units = [range(span.start, span.stop) for span in (next(find(Mlp, each)).down.columns for each in shards)]
        assert [head for queries, _, _ in heads for head in queries] == list(range(18))
        assert [unit for share in units for unit in share] == list(range(160))
        assert all(units)
        assert all({head // 6 for head in queries} == set(keys) == set(values) for queries, keys, values in heads)
    with pytest.raises(StartupError, match="--tensor-parallel is 19, but this model's heads allow at most 18"):
        shard(layer, 0, 19)
