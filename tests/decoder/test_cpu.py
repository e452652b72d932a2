import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import psutil
import pytest
import torch

from tests.decoder.cases import CASES, HYBRIDS, case_model, described
from tests.kernels.batches import pack, with_room_for_states, with_states
from tests.tiny_models import VOCAB, tiny_model
from tokenport_server.decoder.contract import Capacity
from tokenport_server.decoder.cpu import CpuDecoder
from tokenport_server.decoder.description import Linear, find
from tokenport_server.decoder.reader import join_terms
from tokenport_server.decoder.shard import shard
from tokenport_server.engine.blocks import BLOCK_SIZE
from tokenport_server.kernels.quantized import quantize
from tokenport_server.weights.lora import LowRank
from tokenport_server.weights.quantized.quantization import Quantization
from tokenport_server.weights.quantized.table import round_to_integers

LONG, SHORT = 600, 110  # more than two of attention's segments; more than one band, and than any case's window
BLOCKS = -(-LONG // BLOCK_SIZE)
TOKENS = np.random.default_rng(0).integers(0, VOCAB - 30, (3, LONG))
TABLES = np.random.default_rng(1).permutation(3 * BLOCKS).reshape(3, BLOCKS)
ODD_SIZES = {"hidden_size": 60, "intermediate_size": 75, "head_dim": 40, "num_attention_heads": 6, "vocab_size": 301}
MIXTURES = ["gemma4_experts", "glm4_moe", "gpt_oss", "odd_sizes"]


def ready(decoder, reader, threads=2, eight_bit=False, **options):
    form = CpuDecoder(decoder, reader, threads, **options)
    capacity = Capacity(blocks=3 * BLOCKS, context_length=LONG, sequences=3, rows=3 * LONG, eight_bit=eight_bit)
    form.allocate(with_room_for_states(capacity))
    return form


def form_of(model, threads=2, bits=0, eight_bit=False):
    return ready(*described(model, rounding(bits)), threads, eight_bit)


def rounding(bits):
    return Quantization(f"q{bits}", bits, round=partial(round_to_integers, bits=bits)) if bits else None


def batch_of(*chunks, adapters=None, logit_rows=None):
    owners = [sequence for sequence, _, _ in chunks]
    batch = pack([chunk[1:] for chunk in chunks], list(TABLES[owners]), list(TOKENS[owners]), logit_rows)
    return replace(with_states(batch), adapters=adapters and np.array(adapters, np.int32))


def run(form, *chunks, adapters=None):
    """The logits of each (sequence, start, end), computed in one step."""
    logits = form.forward(batch_of(*chunks, adapters=adapters))
    return logits.clone().split([end - start for _, start, end in chunks])


def logits_of(model, length=SHORT):
    """In float32 arithmetic, on the same weights. It changes the model."""
    return model.float()(torch.from_numpy(TOKENS[:1, :length])).logits[0]


def gaps(logits, expected):
    """For each row, the mean difference between logprobs."""
    return (logits.log_softmax(1) - expected.log_softmax(1)).abs().mean(1)


@pytest.mark.parametrize("name", CASES)
def test_every_case_gives_the_logits_of_transformers(name):
    narrow = case_model(name, dtype=torch.bfloat16)
    (logits,) = run(form_of(narrow), (0, 0, SHORT))
    expected = logits_of(narrow)
    assert gaps(logits, expected).mean() < 0.01
    torch.testing.assert_close(run(form_of(narrow), (0, 0, SHORT))[0], expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "settings", "tolerance"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True} | ODD_SIZES, 2e-4),
        ("mistral", {"sliding_window": 70}, 2e-4),
        ("mistral", {"sliding_window": 300, "num_key_value_heads": 1}, 2e-4),
        ("llama", {"dtype": torch.bfloat16, "intermediate_size": 192, "mlp_bias": True}, 2e-2),
        ("qwen3", {"dtype": torch.float16, "intermediate_size": 128}, 2e-2),
        ("lfm2", {"hidden_size": 1064, "head_dim": 16, "conv_L_cache": 5}, 5e-4),
        ("qwen3_5_text", CASES["qwen3_5_text"][1] | {"linear_key_head_dim": 21, "linear_value_head_dim": 75}, 2e-3),
        ("llama", {"dtype": torch.float16} | ODD_SIZES, 2e-2),
    ],
)
def test_a_long_text_gives_the_logits_of_transformers(name, settings, tolerance):
    model = tiny_model(name, **settings)
    (logits,) = run(form_of(model), (0, 0, LONG))
    torch.testing.assert_close(logits, logits_of(model, LONG), atol=tolerance, rtol=0)


@pytest.mark.parametrize(("eight_bit", "tolerance"), [(False, 2e-2), (True, 0.2)])
@pytest.mark.parametrize("queries", [0, 1])
def test_attention_does_not_overflow_where_its_operands_line_up(queries, eight_bit, tolerance):
    """All tokens have one value. Without queries they weigh the same, and with them a query is its own key."""
    model = tiny_model("llama", dtype=torch.bfloat16, head_dim=64, num_attention_heads=2, num_key_value_heads=2)
    with torch.no_grad():
        model.model.embed_tokens.weight[1:] = model.model.embed_tokens.weight[0]
        for layer in model.model.layers:
            layer.self_attn.q_proj.weight[:] = queries * layer.self_attn.k_proj.weight
    (logits,) = run(form_of(model, eight_bit=eight_bit), (0, 0, LONG))
    torch.testing.assert_close(logits, logits_of(model, LONG), atol=tolerance, rtol=0)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("name", ["llama", "gemma4_text", "granitemoe", "gpt_oss", "qwen3_next"])
def test_quantized_weights_give_the_logits_of_the_values_that_they_stand_for(name, bits):
    model = case_model(name, dtype=torch.bfloat16)
    (coarse,) = run(form_of(model, bits=bits), (0, 0, SHORT))
    decoder, reader = described(model.float(), rounding(bits))
    (fine,) = run(ready(decoder, reader), (0, 0, SHORT))
    read = reader.parts
    reader.parts = lambda *which: [replace(part, weight=part.weight.float()) for part in read(*which)]
    (expected,) = run(ready(decoder, reader), (0, 0, SHORT))
    assert 0 < gaps(fine, expected).mean() < 0.002
    # 8-bit activations err by about 0.5% in each product, and a delta net multiplies four of their outputs together.
    assert gaps(coarse, expected).median() < (0.08 if name in HYBRIDS else 0.05)


def test_parts_of_one_linear_may_be_held_in_different_layouts():
    decoder, reader = described(case_model("llama", head_dim=18))
    read, kinds = reader.parts, [lambda weight: quantize(weight, 4), lambda weight: quantize(weight, 8), torch.clone]

    def mixed(linear, expert=0):
        parts = read(linear, expert)
        if len(parts) < 3:
            return parts
        return [replace(part, weight=change(part.weight)) for part, change in zip(parts, kinds, strict=True)]

    reader.parts = mixed
    (logits,) = run(ready(decoder, reader), (0, 0, SHORT))
    reader.parts = lambda *which: [replace(part, weight=part.weight.float()) for part in mixed(*which)]
    assert 0 < gaps(logits, run(ready(decoder, reader), (0, 0, SHORT))[0]).mean() < 0.001


@pytest.mark.parametrize(
    ("name", "bits", "length"),
    [("llama", 0, LONG), ("gpt_oss", 8, LONG), ("olmo3", 4, SHORT), ("gemma4_text", 0, SHORT)]
    + [(name, 0, 2 * SHORT) for name in MIXTURES + HYBRIDS],
)
def test_a_token_has_the_same_bits_in_any_chunk_batch_and_team(name, bits, length):
    form_with = partial(form_of, case_model(name, dtype=torch.bfloat16), bits=bits, eight_bit=bits == 8)
    expected = run(form_with(2), *[(sequence, 0, length) for sequence in range(3)])
    for threads in (1, 3):
        form, random, done = form_with(threads), np.random.default_rng(threads), [0, 0, 0]
        while unfinished := [sequence for sequence in range(3) if done[sequence] < length]:
            chosen = random.permutation(unfinished)[: random.integers(1, 4)]
            sizes = random.choice([1, 1, 1, 1, 2, 3, 5, 13, 47], len(chosen))
            chunks = [(s, done[s], min(length, done[s] + size)) for s, size in zip(chosen, sizes, strict=True)]
            for (sequence, start, end), logits in zip(chunks, run(form, *chunks), strict=True):
                assert torch.equal(logits, expected[sequence][start:end])
                done[sequence] = end


@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, 0), (torch.bfloat16, 0), (torch.bfloat16, 4)])
@pytest.mark.parametrize("name", ["qwen2", "glm4_moe", "qwen3_5_text"])
def test_a_nan_reaches_neither_its_neighbours_nor_the_next_owner_of_its_block(name, dtype, bits):
    decoder, reader = described(case_model(name, dtype=dtype), rounding(bits))
    read = reader.parts

    def poisoned(linear, expert=0):
        parts = read(linear, expert)
        if linear.role == "table":
            parts[0].weight[TOKENS[0, 20]] = torch.nan
        return parts

    reader.parts = poisoned
    form = ready(decoder, reader)
    before = run(form, (0, 0, 10), (1, 0, 10))
    broken, neighbour = run(form, (0, 0, 64), (1, 0, 10))
    assert broken[-1].isnan().all()
    assert torch.equal(neighbour, before[1])
    assert torch.equal(run(form, (0, 0, 10))[0], before[0])


@pytest.mark.parametrize("name", ["qwen2", "gemma4_text", "mixtral", "qwen3_5_text", "lfm2"])
@pytest.mark.parametrize("wanted", [[], [0, 7, 44]])
def test_rows_that_want_no_logits_still_fill_the_cache(name, wanted):
    model = case_model(name)
    form, (expected,) = form_of(model), run(form_of(model), (0, 0, 50))
    assert torch.equal(form.forward(batch_of((0, 0, 45), logit_rows=wanted)), expected[wanted])
    assert torch.equal(run(form, (0, 45, 50))[0], expected[45:])


def test_layers_that_are_empty_get_no_cache():
    decoder, reader = described(case_model("llama"))
    second = type(decoder)(decoder.embedding, ((), decoder.layers[1]), decoder.final_norm, decoder.head)
    assert 2 * ready(second, reader).cache_layout().token_bytes == ready(decoder, reader).cache_layout().token_bytes


def test_the_cache_takes_its_memory_only_as_it_fills():
    form = form_of(case_model("llama", num_attention_heads=16, num_key_value_heads=16, head_dim=32))
    run(form, (0, 0, 40))
    form.allocate(Capacity(blocks=512, context_length=LONG, sequences=3, rows=64))
    before = psutil.Process().memory_info().rss
    run(form, (0, 0, 40))
    assert psutil.Process().memory_info().rss - before < form.cache_layout().token_bytes * 512 * BLOCK_SIZE / 10


@pytest.mark.parametrize(("bits", "units"), [(0, 250), (4, 224)])
def test_matrices_that_are_packed_in_pieces_give_the_same_bits(bits, units, monkeypatch):
    model = case_model("llama", dtype=torch.bfloat16, intermediate_size=units, mlp_bias=True)
    (expected,) = run(form_of(model, bits=bits), (0, 0, 40))
    monkeypatch.setattr("tokenport_server.decoder.cpu_program._PIECE", 50 * 64)
    monkeypatch.setattr("tokenport_server.kernels.cpu.memory._CHUNK", 10_000)
    assert torch.equal(run(form_of(model, bits=bits), (0, 0, 40))[0], expected)


@pytest.mark.parametrize("name", ["phi3", "gemma4_text", "gemma4_experts", "odd_sizes", "qwen3_next"])
def test_each_sequence_gets_its_own_adapter(name):
    decoder, reader = described(case_model(name))
    linears = [each for each in find(Linear, decoder) if each.role in ("layer", "router") and not each.experts]
    shapes = {part.module: part.saved_shape for linear in linears for part in linear.parts}
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    adapters = [
        {module: LowRank(draw(rank, shapes[module][1]) / 20, draw(shapes[module][0], rank) / 20) for module in modules}
        for rank, modules in [(0, []), (5, list(shapes)), (40, list(shapes)[::3])]
    ]
    form = ready(decoder, reader)
    for slot in (2, 1):
        form.set_adapter(slot, join_terms(decoder, adapters[slot], reader.orders))
    chunks, slots, wanted = [(0, 0, 70), (0, 0, 3), (0, 0, 90)], [2, 0, 1], [5, 69, 71, 100, 162]
    expected = []
    for chunk, slot in zip(chunks, slots, strict=True):
        merged = case_model(name)
        for module, term in adapters[slot].items():
            merged.state_dict()[f"{module}.weight"] += term.b @ term.a
        expected.append(run(form, chunk, adapters=[slot])[0])
        torch.testing.assert_close(expected[-1], logits_of(merged, chunk[2]), atol=5e-4, rtol=0)
    together = with_states(pack([chunk[1:] for chunk in chunks], list(TABLES), [TOKENS[0]] * 3, wanted))
    assert torch.equal(form.forward(replace(together, adapters=np.int32(slots))), torch.cat(expected)[wanted])


@pytest.mark.parametrize("name", ["llama", "olmoe", "gemma4_experts", "gpt_oss", *HYBRIDS])
def test_ranks_add_up_to_the_whole(name):
    decoder, reader = described(case_model(name))
    barrier, shares = threading.Barrier(3, timeout=60), {}

    def reduce(rank, share):
        shares[rank] = share.clone()
        barrier.wait()
        share[:] = sum(shares[other] for other in range(3))
        barrier.wait()

    batch = batch_of((0, 0, 40), (1, 0, 3), logit_rows=[7, 39, 42])
    forms = [ready(shard(decoder, rank, 3), reader, 1, reduce=partial(reduce, rank)) for rank in range(3)]
    with ThreadPoolExecutor(3) as pool:
        first, *_ = pool.map(lambda form: form.forward(batch), forms)
    torch.testing.assert_close(first, ready(decoder, reader).forward(batch), atol=1e-4, rtol=0)
