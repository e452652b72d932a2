from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from tokenport_server.decoder.extract import take_weights
from tokenport_server.decoder.weights import LINEARS, Linear, LowRank

from tests.tiny_models import VOCAB, tiny_model
from tokenport_server.decoder.contract import Capacity
from tokenport_server.decoder.cpu import CpuDecoder
from tokenport_server.engine.blocks import BLOCK_SIZE
from tokenport_server.kernels.batch import PackedBatch
from tokenport_server.kernels.cpu import compiler
from tokenport_server.kernels.cpu.memory import Arena
from tokenport_server.kernels.cpu.packing import Table, pack
from tokenport_server.kernels.cpu.strips import INT16
from tokenport_server.kernels.quantized import Quantized, quantize

LENGTH = 600  # more than two of attention's segments
BLOCKS = -(-LENGTH // BLOCK_SIZE)
TOKENS = np.random.default_rng(0).integers(0, VOCAB - 30, (3, LENGTH))
TABLES = np.random.default_rng(1).permutation(3 * BLOCKS).reshape(3, BLOCKS)
ODD_SIZES = {"hidden_size": 60, "intermediate_size": 75, "head_dim": 40, "num_attention_heads": 6, "vocab_size": 301}


def decoder_of(model, threads=2, change=lambda weight, name: weight, **options):
    """`change` replaces the weight of each layer's linears."""
    weights = take_weights(model)
    layers = (
        replace(layer, **{n: Linear(change(getattr(layer, n).weight, n), getattr(layer, n).bias) for n in LINEARS})
        for layer in weights.layers
    )
    decoder = CpuDecoder(replace(weights, layers=layers), threads, **options)
    decoder.allocate(Capacity(blocks=3 * BLOCKS, context_length=LENGTH, sequences=3, rows=3 * LENGTH))
    return decoder


def batch_of(*chunks, adapters=None):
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
    return PackedBatch(*(np.array(array, np.int32) for array in arrays), adapters and np.array(adapters, np.int32))


def run(decoder, *chunks, adapters=None):
    """The logits of each (sequence, start, end), computed in one step."""
    logits = decoder.forward(batch_of(*chunks, adapters=adapters))
    return logits.clone().split([end - start for _, start, end in chunks])


@pytest.mark.parametrize(
    ("name", "settings", "tolerance"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True} | ODD_SIZES, 2e-4),
        ("qwen3", {"num_key_value_heads": 4}, 2e-4),
        ("mistral", {"sliding_window": 70}, 2e-4),
        ("mistral", {"sliding_window": 300, "num_key_value_heads": 1}, 2e-4),
        ("qwen2", {"dtype": torch.bfloat16}, 2e-2),
        ("llama", {"dtype": torch.bfloat16, "intermediate_size": 192, "mlp_bias": True}, 2e-2),
        ("qwen3", {"dtype": torch.float16, "intermediate_size": 128}, 2e-2),
        ("llama", {"dtype": torch.float16} | ODD_SIZES, 2e-2),
        ("llama", {"dtype": torch.bfloat16} | ODD_SIZES, 2e-2),
    ],
)
def test_logits_match_float32_arithmetic_on_the_same_weights(name, settings, tolerance):
    expected = tiny_model(name, **settings).float()(torch.from_numpy(TOKENS[:1])).logits[0]
    (logits,) = run(decoder_of(tiny_model(name, **settings)), (0, 0, LENGTH))
    torch.testing.assert_close(logits, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("name", "settings", "bits"),
    [("llama", ODD_SIZES, 0), ("mistral", {"sliding_window": 70}, 0), ("qwen2", {}, 8), ("qwen3", {}, 4)],
)
@pytest.mark.parametrize("threads", [1, 3])
def test_a_token_has_the_same_bits_in_any_chunk_batch_and_team(name, settings, bits, threads):
    def build(threads):
        model = tiny_model(name, dtype=torch.bfloat16, **settings)
        return decoder_of(model, threads, lambda weight, _: quantize(weight, bits) if bits else weight)

    whole = build(2)
    expected = [run(whole, (sequence, 0, LENGTH))[0] for sequence in range(3)]
    decoder, random, done = build(threads), np.random.default_rng(2), [0, 0, 0]
    while unfinished := [sequence for sequence in range(3) if done[sequence] < LENGTH]:
        chosen = random.permutation(unfinished)[: random.integers(1, 4)]
        chunks = [(s, done[s], min(LENGTH, done[s] + random.choice([1, 1, 1, 1, 2, 3, 5, 13, 47]))) for s in chosen]
        for (sequence, start, end), logits in zip(chunks, run(decoder, *chunks), strict=True):
            assert torch.equal(logits, expected[sequence][start:end])
            done[sequence] = end


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nan_left_in_a_block_does_not_reach_its_next_owner(dtype):
    model = tiny_model("qwen2", dtype=dtype)
    model.model.embed_tokens.weight[TOKENS[0, 20]] = torch.nan
    decoder = decoder_of(model)
    (before,) = run(decoder, (0, 0, 10))
    assert run(decoder, (0, 0, 64))[0][-1].isnan().all()
    assert torch.equal(run(decoder, (0, 0, 10))[0], before)


def head_of(norm, head):
    """A token's logits, and float32's, where the layers add nothing and so the head's input is `norm`."""
    model = tiny_model("qwen2", dtype=torch.bfloat16, hidden_size=len(norm), rms_norm_eps=0.0)
    model.model.embed_tokens.weight[:], model.model.norm.weight[:], model.lm_head.weight[:] = 1, norm, head
    expected = model.lm_head.weight.float() @ model.model.norm.weight.float()
    decoder = decoder_of(model, change=lambda weight, name: weight * (name not in ("out", "down")))
    return run(decoder, (0, 0, 1))[0][0], expected


@pytest.mark.parametrize("pattern", [torch.ones(128), -torch.ones(128), (torch.arange(128) % 64 < 4).float()])
def test_sixteen_bit_sums_do_not_overflow_where_inputs_and_weights_line_up(pattern):
    logits, expected = head_of(3 * pattern, torch.linspace(-2, 2, VOCAB)[:, None] * pattern)
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=2e-4)


def test_an_outlier_costs_the_other_groups_of_inputs_nothing():
    random = torch.Generator().manual_seed(0)
    norm, head = torch.randn(192, generator=random), torch.randn(VOCAB, 192, generator=random)
    norm[:64], norm[5], head[:, 5], head[7] = 0, 30000, 0, 0
    logits, expected = head_of(norm, head)
    torch.testing.assert_close(logits, expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize(("inputs", "dtype"), [(128, torch.bfloat16), (128, torch.float16), (60, torch.bfloat16)])
def test_a_packed_table_gives_its_rows_back(inputs, dtype):
    weight = torch.randn(301, inputs, generator=torch.Generator().manual_seed(0)).to(dtype)
    arena, rows = Arena(), torch.tensor([300, 0, 17, 17, 33])
    matrix = pack(arena, weight)
    assert (matrix["format"] == INT16) == (inputs == 128 and bool(compiler.PAIR_PRODUCT))
    torch.testing.assert_close(Table(arena, matrix, dtype)[rows], weight[rows].float(), atol=2**-12, rtol=0)


def test_a_chunk_that_wants_no_logits_still_fills_the_cache():
    decoder = decoder_of(tiny_model("qwen2"))
    (expected,) = run(decoder_of(tiny_model("qwen2")), (0, 0, 50))
    decoder.forward(replace(batch_of((0, 0, 45)), logit_rows=np.zeros(0, np.int32)))
    assert torch.equal(run(decoder, (0, 45, 50))[0], expected[45:])


def with_offsets_and_order(weight, bits, group):
    """Codes as GPTQ has them with act-order: asymmetric, over shuffled inputs."""
    order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0))
    groups = weight[:, order].unflatten(1, (-1, group or weight.shape[1]))
    scales = ((groups.amax(2) - groups.amin(2)) / (2**bits - 1)).half()
    offsets = (groups.amin(2) + scales * 2 ** (bits - 1)).half()
    codes = ((groups - offsets[..., None]) / scales[..., None]).round().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    return Quantized(codes.flatten(1).to(torch.int8), bits, scales, offsets, order)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("group", ["symmetric", 16, None])
def test_integer_weights_give_the_logits_of_the_values_that_they_stand_for(bits, group):
    def coded(weight, _):
        rounded = quantize(weight, bits) if group == "symmetric" else with_offsets_and_order(weight, bits, group)
        assert (rounded.float() - weight).norm() < 2.6 * weight.norm() / 2**bits
        return rounded

    sizes = {"intermediate_size": 608, "head_dim": 24}
    (expected,) = run(decoder_of(tiny_model("qwen2", **sizes), change=lambda *w: coded(*w).float()), (0, 0, 110))
    (logits,) = run(decoder_of(tiny_model("qwen2", **sizes), change=coded), (0, 0, 110))
    torch.testing.assert_close(logits, expected, atol=5e-3, rtol=0)


def test_four_bit_weights_are_closer_than_q4_0():
    weight = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))
    weight[0] = 0
    kind = gguf.GGMLQuantizationType.Q4_0
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    assert (quantize(weight, 4).float() - weight).square().sum() < 0.92 * (theirs - weight).square().sum()


def test_each_sequence_gets_its_own_adapter():
    torch.manual_seed(0)
    shapes = {name: getattr(next(take_weights(tiny_model("qwen2")).layers), name).weight.shape for name in LINEARS}
    adapters = [
        {n: LowRank(torch.randn(rank, shapes[n][1]) / 20, torch.randn(shapes[n][0], rank) / 20) for n in names}
        for rank, names in [(0, ()), (5, LINEARS), (40, ("qkv", "gate_up"))]
    ]
    decoder = decoder_of(tiny_model("qwen2"))
    for slot in (2, 1):
        decoder.set_adapter(slot, [adapters[slot]] * 2)
    chunks, slots = [(0, 0, 70), (1, 0, 3), (2, 0, 90)], [2, 0, 1]
    for chunk, slot, logits in zip(chunks, slots, run(decoder, *chunks, adapters=slots), strict=True):
        terms = {name: term.b @ term.a for name, term in adapters[slot].items()}
        merged = decoder_of(tiny_model("qwen2"), change=lambda weight, name, terms=terms: weight + terms.get(name, 0))
        torch.testing.assert_close(logits, run(merged, chunk)[0], atol=2e-4, rtol=0)
        assert torch.equal(logits, run(decoder, chunk, adapters=[slot])[0])


def test_each_half_layer_is_reduced_before_the_next_reads_it():
    doubled = decoder_of(tiny_model("llama"), change=lambda weight, name: weight * (1 + (name in ("out", "down"))))
    reduced = decoder_of(tiny_model("llama"), reduce=lambda update: update.mul_(2))
    assert torch.equal(run(reduced, (0, 0, 40))[0], run(doubled, (0, 0, 40))[0])
