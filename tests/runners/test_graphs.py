"""Padding and static buffers, on the CPU. In place of a graph, a step is run again on the tensors that it first had."""

from types import SimpleNamespace

import torch

from tests.decoder.cases import described
from tests.kernels.batches import slots_of
from tests.kernels.checks import plain_attention
from tests.kernels.decoding import SHRINKING, assert_decodes_like_transformers
from tests.tiny_models import tiny_model
from tokenport_server.decoder.device import DeviceDecoder
from tokenport_server.kernels import reference
from tokenport_server.runners.graphs import GraphedDecoder, with_graphs


def attend_from_tensors(queries, key_cache, value_cache, batch, scale, window):
    """Like Triton's kernel, and unlike torch's, this reads nothing of the batch but its tensors."""
    out = torch.empty_like(queries)
    for first, rows, position, table in torch.cat([batch.decode_tiles, batch.prefill_tiles]).tolist():
        slots = slots_of(batch.blocks[table:].numpy(), 0, position + rows)
        keys, values = key_cache.flatten(0, 1)[slots], value_cache.flatten(0, 1)[slots]
        out[first : first + rows] = plain_attention(queries[first : first + rows], keys, values, scale, window, 0)
    return out


def test_decode_steps_replay_the_smallest_graph_that_fits_and_harm_no_block():
    kernels = SimpleNamespace(**vars(reference) | {"attend": attend_from_tensors})
    sizes, replayed = iter([32, 16, 8, 4, 2, 1]), []

    def capture(step):
        step()
        size = next(sizes)
        return lambda: (replayed.append(size), step())

    assert_decodes_like_transformers(
        "llama", "cpu", lambda *model: GraphedDecoder(DeviceDecoder(*model, kernels), lambda: capture), SHRINKING
    )

    assert replayed == [8, 4, 4, 1, 8, 16]


def test_a_decoder_that_cannot_be_captured_is_left_as_it_is():
    decoder = DeviceDecoder(*described(tiny_model("llama")), reference)
    assert with_graphs(decoder) is decoder
