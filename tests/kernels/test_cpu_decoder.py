import numpy as np
import pytest
import torch

from tests.tiny_models import VOCAB, tiny_model
from tokenport_server.engine.blocks import BLOCK_SIZE
from tokenport_server.kernels.batch import PackedBatch
from tokenport_server.models.contract import Capacity
from tokenport_server.models.fused.cpu import CpuDecoder
from tokenport_server.models.fused.extract import take_weights

LENGTH = 600  # more than two of attention's segments
BLOCKS = -(-LENGTH // BLOCK_SIZE)
TOKENS = np.random.default_rng(0).integers(0, VOCAB - 30, (3, LENGTH))
TABLES = np.random.default_rng(1).permutation(3 * BLOCKS).reshape(3, BLOCKS)
ODD_SIZES = {"hidden_size": 60, "intermediate_size": 75, "head_dim": 40, "num_attention_heads": 6, "vocab_size": 301}


def decoder_of(model, threads=2):
    decoder = CpuDecoder(take_weights(model), threads)
    decoder.allocate(Capacity(blocks=3 * BLOCKS, context_length=LENGTH, sequences=3, rows=3 * LENGTH))
    return decoder


def run(decoder, *chunks):
    """The logits of each (sequence, start, end), computed in one step."""
    owners = np.concatenate([np.full(end - start, sequence) for sequence, start, end in chunks])
    positions = np.concatenate([np.arange(start, end) for _, start, end in chunks])
    sizes = [end - start for _, start, end in chunks]
    arrays = (
        TOKENS[owners, positions],
        positions,
        TABLES[owners, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE,
        np.cumsum([0, *sizes]),
        [end for _, _, end in chunks],
        TABLES[[sequence for sequence, _, _ in chunks]],
        np.arange(len(positions)),
    )
    return decoder.forward(PackedBatch(*(np.array(array, np.int32) for array in arrays))).clone().split(sizes)


@pytest.mark.parametrize(
    ("name", "settings", "tolerance"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True} | ODD_SIZES, 2e-4),
        ("qwen3", {"num_key_value_heads": 4}, 2e-4),
        ("mistral", {"sliding_window": 70}, 2e-4),
        ("mistral", {"sliding_window": 300, "num_key_value_heads": 1}, 2e-4),
        ("qwen2", {"dtype": torch.bfloat16}, 2e-2),
        ("llama", {"dtype": torch.float16} | ODD_SIZES, 2e-2),
    ],
)
def test_logits_match_float32_arithmetic_on_the_same_weights(name, settings, tolerance):
    expected = tiny_model(name, **settings).float()(torch.from_numpy(TOKENS[:1])).logits[0]
    (logits,) = run(decoder_of(tiny_model(name, **settings)), (0, 0, LENGTH))
    torch.testing.assert_close(logits, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(("name", "settings"), [("llama", ODD_SIZES), ("mistral", {"sliding_window": 70})])
@pytest.mark.parametrize("threads", [1, 3])
def test_a_token_has_the_same_bits_in_any_chunk_batch_and_team(name, settings, threads):
    settings = settings | {"dtype": torch.bfloat16}
    whole = decoder_of(tiny_model(name, **settings))
    expected = [run(whole, (sequence, 0, LENGTH))[0] for sequence in range(3)]
    decoder, random, done = decoder_of(tiny_model(name, **settings), threads), np.random.default_rng(2), [0, 0, 0]
    while unfinished := [sequence for sequence in range(3) if done[sequence] < LENGTH]:
        chosen = random.permutation(unfinished)[: random.integers(1, 4)]
        chunks = [(s, done[s], min(LENGTH, done[s] + random.choice([1, 1, 1, 1, 2, 3, 5, 13, 47]))) for s in chosen]
        for (sequence, start, end), logits in zip(chunks, run(decoder, *chunks), strict=True):
            assert torch.equal(logits, expected[sequence][start:end])
            done[sequence] = end


def test_nan_left_in_a_block_does_not_reach_its_next_owner():
    model = tiny_model("qwen2")
    model.model.embed_tokens.weight[TOKENS[0, 20]] = torch.nan
    decoder = decoder_of(model)
    (before,) = run(decoder, (0, 0, 10))
    assert run(decoder, (0, 0, 64))[0][-1].isnan().all()
    assert torch.equal(run(decoder, (0, 0, 10))[0], before)
