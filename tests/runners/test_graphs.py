"""Padding and static buffers, on the CPU. In place of a graph, a step is run again on the tensors that it first had."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.decoder.cases import case_model, described
from tests.decoder.device_checks import GAP, SHRINKING, adapted, batches_of, largest_gap
from tests.kernels.batches import slots_of
from tests.kernels.checks import plain_attention
from tests.runners.driving import new_sequence
from tokenport_server.decoder.device import DeviceDecoder
from tokenport_server.engine.blocks import blocks_for
from tokenport_server.engine.step import Chunk
from tokenport_server.kernels import reference
from tokenport_server.kernels.device_batch import SPARE_TILES, DeviceBatch, buffer_size
from tokenport_server.runners.graphs import GraphedDecoder, with_graphs
from tokenport_server.runners.paged import pack

SIZES = [32, 16, 8, 4, 2, 1]


def attend_from_tensors(queries, key_cache, value_cache, batch, scale, window, _softcap, _sinks, kind, _last_seen):
    """Like Triton's kernel, and unlike torch's, this reads nothing of the batch but its tensors."""
    out = torch.empty_like(queries)
    for first, rows, position, sequence in torch.cat([batch.decode_tiles[:, :4], batch.prefill_tiles]).tolist():
        if rows:
            oldest = max(position - window + 1, 0) if window else 0
            slots = slots_of(batch.blocks[batch.table_starts[kind][sequence] :].numpy(), oldest, position + rows)
            keys, values = key_cache.flatten(0, 1)[slots], value_cache.flatten(0, 1)[slots]
            out[first : first + rows] = plain_attention(queries[first : first + rows], keys, values, scale, window, 0)
    return out


def from_tensors(kernel):
    """The same for a recurrent kernel of torch's."""

    def run(*arguments):
        *others, batch = arguments
        host = replace(batch.host, row_starts=batch.runs.starts.numpy(), state_writes=batch.runs.writes.numpy())
        return kernel(*others, replace(batch, host=host, plans={}))

    return run


class Captures:
    """Notes each replay as its size, and as the number of its set of graphs."""

    def __init__(self):
        self.made, self.replayed, self.failing = 0, [], False

    def __call__(self, step):
        if self.failing:
            raise torch.OutOfMemoryError
        step()
        number, index = divmod(self.made, len(SIZES))
        self.made += 1
        return lambda: (self.replayed.append((number, SIZES[index])), step())


def capturable_kernels():
    swapped = {name: from_tensors(getattr(reference, name)) for name in ("convolve", "delta_rule")}
    return SimpleNamespace(**vars(reference) | swapped | {"attend": attend_from_tensors})


def graphed(model):
    kernels, captures = capturable_kernels(), Captures()
    decoder = GraphedDecoder(DeviceDecoder(*described(model), kernels), lambda: captures)
    decoder.allocate(batches_of(SHRINKING, decoder=decoder)[2])
    return decoder, captures


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_decode_steps_replay_the_smallest_graph_that_fits_and_harm_no_block(name):
    model = case_model(name)
    decoder, captures = graphed(model)
    assert largest_gap(decoder, [model], SHRINKING, allocate=False) < GAP
    assert captures.replayed == [(0, size) for size in (8, 4, 4, 1, 8, 16)]


@pytest.mark.parametrize("name", ["qwen3_5_text", "lfm2"])
def test_a_hybrid_replays_steps_of_one_row_for_each_sequence(name):
    model = case_model(name)
    decoder, captures = graphed(model)
    assert largest_gap(decoder, [model], SHRINKING, allocate=False) < GAP
    assert captures.replayed == [(0, size) for size in (8, 4, 4, 1, 8)]


def test_adapters_come_and_go_under_one_set_of_graphs_until_a_rank_is_larger():
    model = case_model("llama")
    (decoder, captures), models = graphed(model), {0: model}
    for slot, rank in ((1, 4), (2, 2), (1, 3)):
        adapter, models[slot] = adapted(model, rank, rank)
        decoder.set_adapter(slot, adapter)
    assert largest_gap(decoder, models, SHRINKING, slots=[0, 1, 0, 2, 1], allocate=False) < GAP
    assert captures.replayed == [(1, 8), (1, 4), (1, 4), (0, 1), (1, 8), (1, 16)]
    assert captures.made == 2 * len(SIZES)

    decoder.set_adapter(3, adapted(model, 20, 0)[0])
    assert captures.made == 3 * len(SIZES)


def test_an_adapter_whose_graphs_do_not_fit_is_refused_and_the_others_go_on():
    model = case_model("llama")
    (decoder, captures), (adapter, merged) = graphed(model), adapted(model, 2, 0)
    decoder.set_adapter(1, adapter)
    captures.failing = True
    with pytest.raises(torch.OutOfMemoryError):
        decoder.set_adapter(2, adapted(model, 20, 0)[0])
    assert largest_gap(decoder, [model, merged, model], SHRINKING, slots=[0, 1, 2, 2, 1], allocate=False) < GAP


def test_a_decoder_that_cannot_be_captured_is_left_as_it_is():
    decoder = DeviceDecoder(*described(case_model("llama")), reference)
    assert with_graphs(decoder) is decoder


def test_one_long_context_adds_only_its_own_blocks_to_a_step_and_is_split():
    def decoding(lengths):
        sequences = [new_sequence([1] * length, blocks=range(blocks_for(length))) for length in lengths]
        return pack([Chunk(each, len(each.tokens) - 1, len(each.tokens), 1) for each in sequences])

    short, long = decoding([64] * 256), decoding([64] * 255 + [128_000])
    assert buffer_size(long) - buffer_size(short) <= blocks_for(128_000)
    (row, _, splits), (*_, others) = DeviceBatch.of(long, "cpu").merges[:2].tolist()
    assert (row, others) == (255, 0)
    assert splits > SPARE_TILES * 0.8
