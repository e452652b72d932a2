"""What any set of kernels must do. A subclass supplies the fixtures `kernels`, `device` and `dtype`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.kernels.batches import pack, scattered_tables, slots_of
from tests.kernels.recurrent_checks import RecurrentChecks
from tokenport_server.engine.blocks import BLOCK_SIZE
from tokenport_server.kernels import device_batch, reference
from tokenport_server.kernels.batch import ImageRows
from tokenport_server.kernels.device_batch import DeviceBatch
from tokenport_server.kernels.operands import Activation, Heads, Matrix, Norm, Router, Routes, Stack, Stream, Terms
from tokenport_server.kernels.packed import Packed
from tokenport_server.kernels.quantized import Quantized, quantize
from tokenport_server.weights.quantized.fp8 import round_to_fp8

TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
GPT_OSS = Activation(1.702, 0.0, 1.0, 1.5)
MIXED = [(0, 1), (200, 201), (0, 5), (31, 32), (40, 169), (64, 65)]


def assert_close(actual, expected):
    tolerance = TOLERANCES[actual.dtype]
    torch.testing.assert_close(actual.float().cpu(), expected.float().cpu(), atol=tolerance, rtol=tolerance)


def plain_attention(queries, keys, values, scale, window, softcap):
    """One sequence, by [token, head, dim], whose last tokens are the queries."""
    queries, keys, values = (x.float().cpu().transpose(0, 1) for x in (queries, keys, values))
    keys, values = (x.repeat_interleave(len(queries) // len(x), 0) for x in (keys, values))
    distance = torch.arange(keys.shape[1])[-queries.shape[1] :, None] - torch.arange(keys.shape[1])
    bias = torch.where((distance >= 0) & (distance < (window or torch.inf)), 0, -torch.inf)
    if softcap:
        scores = queries @ keys.mT * scale
        bias = bias + softcap * torch.tanh(scores / softcap) - scores
    return functional.scaled_dot_product_attention(queries, keys, values, bias, scale=scale).transpose(0, 1)


class KernelChecks(RecurrentChecks):
    @pytest.fixture
    def randn(self, device, dtype):
        generator = torch.Generator().manual_seed(0)
        return lambda *size: torch.randn(size, generator=generator).to(device, dtype)

    @pytest.mark.parametrize(
        ("runs", "heads", "kv_heads", "head_dim", "window", "softcap"),
        [
            pytest.param(MIXED, 6, 2, 24, 0, 0.0, id="mixed"),
            pytest.param(MIXED, 2, 2, 8, 70, 1.5, id="window and softcap"),
            pytest.param([(600, 601)], 18, 1, 16, 0, 0.0, id="long context and a wide group"),
            pytest.param([(0, 3), (70, 71)], 2, 1, 256, 1, 0.0, id="large heads that see one token"),
        ],
    )
    def test_attention_matches_plain_attention(self, kernels, randn, runs, heads, kv_heads, head_dim, window, softcap):
        tables, blocks = scattered_tables([end for _, end in runs])
        key_cache, value_cache = randn(2, blocks, BLOCK_SIZE, kv_heads, head_dim).fill_(torch.nan)
        queries, expected = [], []
        for table, (start, end) in zip(tables, runs, strict=True):
            keys, values = randn(2, end, kv_heads, head_dim)
            key_cache.flatten(0, 1)[slots_of(table, 0, end)] = keys
            value_cache.flatten(0, 1)[slots_of(table, 0, end)] = values
            queries.append(randn(end - start, heads, head_dim))
            expected.append(plain_attention(queries[-1], keys, values, head_dim**-0.5, window, softcap))
        strided = torch.cat(queries).transpose(0, 1).contiguous().transpose(0, 1)
        batch = DeviceBatch.of(pack(runs, tables), strided.device)

        mixed = kernels.attend(strided, key_cache, value_cache, batch, head_dim**-0.5, window, softcap)

        assert_close(mixed, torch.cat(expected))

    @pytest.mark.parametrize("steps", [0, 0.2, -0.3])
    def test_a_term_below_the_products_step_counts_on_average(self, kernels, device, dtype, steps):
        dtype = torch.bfloat16 if dtype == torch.float32 else dtype
        before = torch.linspace(64.5, 127, 512).to(device, dtype).repeat(2, 1)
        before[1, 0], step = torch.nan, 64 * torch.finfo(dtype).eps
        x, a = before.new_ones(2, 16), before.new_full((1, 16), 1 / 16)
        b = before.new_full((1, 512), steps * step)
        places = torch.tensor([[0, 0, 0], [a.data_ptr(), b.data_ptr(), 1]], device=device)
        product, slots = before.clone(), torch.ones(2, dtype=torch.int32, device=device)

        kernels.add_terms(product, x, Terms({1: (a, b)}, places, 16), kernels.group(slots, 2))

        assert (product[0] - before[0]).float().mean().item() / step == pytest.approx(steps, rel=0.1)
        assert product[1, 0].isnan()

    @pytest.mark.parametrize("rows", [2, 19, 70])
    @pytest.mark.parametrize(
        ("form", "group"), [("4", 32), ("4 act-order", 48), ("4 table", 32), ("8", 16), ("fp8", 288)]
    )
    def test_packed_products_match_the_widened_weights(self, kernels, device, randn, form, group, rows):
        generator = torch.Generator().manual_seed(0)
        bits = 4 if "4" in form else 8
        codes = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (20, 288), generator=generator).to(torch.int8)
        if form == "fp8":  # every code but the two that are not numbers
            codes = codes.masked_fill(codes & 127 == 127, 0).view(torch.float8_e4m3fn)
        scales = (randn(20, 288 // group) / 16 / codes.float().abs().max()).float().cpu()
        extras = (randn(*scales.shape).cpu() / 64, torch.randperm(288, generator=generator)) if "order" in form else ()
        table = (-128, 127, *range(-20, 22, 3)) if "table" in form else None
        weight = Quantized(codes, bits, scales / 16 if table else scales, *extras, table=table)
        x, bias = randn(rows, 288), randn(20) if extras else None
        expected = x.float().cpu() @ weight.float().T + (bias.float().cpu() if extras else 0)
        assert_close(kernels.linear(x, Packed.of(weight, device), bias), expected)

    def test_ties_go_to_the_lower_expert_and_nan_gets_experts_that_exist(self, kernels, device):
        logits = torch.tensor([[1, 2, 1, 2, 1, 0], [0] * 6, [torch.nan] * 6], device=device)
        for router in (Router(3), Router(3, sigmoid=True, groups=3, top_groups=2)):
            tied, flat, broken = kernels.route(logits, router).experts.tolist()
            assert (tied, flat) == ([1, 3, 0], [0, 1, 2])
            assert len(set(broken) & set(range(6))) == 3

    def test_store_writes_its_slots_and_no_others(self, kernels, device, randn):
        tables, blocks = scattered_tables([35, 3])
        packed = pack([(30, 35), (2, 3)], tables)
        keys, values = randn(2, 6, 24).transpose(0, 1), randn(6, 2, 48)[..., ::2]
        caches = randn(2, blocks, BLOCK_SIZE, 2, 24)
        expected = caches.clone()
        expected.flatten(1, 2)[:, packed.slots[0]] = torch.stack([keys, values])

        kernels.store(keys, values, *caches, DeviceBatch.of(packed, device))

        assert torch.equal(caches, expected)


class TritonChecks(KernelChecks):
    """Adds comparisons with the torch kernels, which the decoder's tests compare with transformers."""

    @pytest.mark.parametrize("shortest", [16, 100, 1000])
    def test_attention_with_sinks_is_the_same_however_it_is_split(self, kernels, device, randn, monkeypatch, shortest):
        monkeypatch.setattr(device_batch, "_SHORTEST_SPLIT", shortest)
        tables, blocks = scattered_tables([250, 1, 130])
        batch = DeviceBatch.of(pack([(0, 4), (249, 250), (0, 1), (129, 130)], [tables[0], *tables]), device)
        arguments = (randn(7, 4, 16), *randn(2, blocks, BLOCK_SIZE, 2, 16), batch, 0.25, 150, 0.0, 3 * randn(4).float())
        assert_close(kernels.attend(*arguments), reference.attend(*arguments))

    @pytest.mark.parametrize("window", [0, 40])
    def test_an_images_rows_see_each_other_across_tiles(self, kernels, device, randn, window):
        tables, blocks = scattered_tables([150, 9])
        packed = pack([(3, 150), (8, 9)], tables)
        last_seen = np.where((packed.positions >= 100) & (packed.positions < 140), 139, packed.positions)
        batch = DeviceBatch.of(replace(packed, images=ImageRows(np.zeros(0), np.zeros(0), last_seen)), device)
        arguments = (randn(148, 2, 16), *randn(2, blocks, BLOCK_SIZE, 1, 16), batch, 0.25, window)
        both_ways = [
            each.attend(*arguments, last_seen=torch.tensor(last_seen).to(device)) for each in (kernels, reference)
        ]
        assert_close(*both_ways)
        assert not torch.allclose(both_ways[1][97], reference.attend(*arguments)[97], atol=0.01)

    def test_norm_and_activation_match_the_reference(self, kernels, randn):
        norm, bare = Norm(randn(72), 0.1, 72), Norm(None, 0.2, 72)
        whole = Stream(randn(3, 72), randn(3, 72), 0.7, norm, randn(1).float())
        for arguments in ((whole, bare), (whole, None), (Stream(whole.delta), norm)):
            for actual, expected in zip(kernels.add_norm(*arguments), reference.add_norm(*arguments), strict=True):
                assert_close(actual, expected)
        gate_up = randn(3, 2 * 1100)
        for activation in (Activation(), Activation(1.6, 0.07), GPT_OSS):
            assert_close(kernels.activate(gate_up, activation), reference.activate(gate_up, activation))

    @pytest.mark.parametrize(("bits", "rows", "biased"), [(16, 1, False), (16, 1, True), (4, 1, False), (8, 2, True)])
    def test_joined_products_of_few_rows_match_the_reference(self, kernels, randn, bits, rows, biased):
        def layer(outputs, inputs):
            weight = randn(outputs, inputs) / inputs**0.5
            return Matrix(
                weight if bits == 16 else Packed.of(quantize(weight, bits)), randn(outputs) if biased else None
            )

        normed = (Stream(randn(rows, 1120), randn(rows, 1120), 0.5 if biased else 1), Norm(randn(1120), 0.1, 1120))
        mlp = (layer(64, 1120), layer(5, 32), GPT_OSS if biased else Activation())
        for name, weights in [("add_norm_linear", [layer(5, 1120)]), ("add_norm_mlp", mlp)]:
            results = (getattr(each, name)(*normed, *weights) for each in (kernels, reference))
            for actual, expected in zip(*results, strict=True):
                assert_close(actual, expected)

    def test_fp8_cores_are_off_by_no_more_than_the_rounding_of_rows(self, kernels, randn, monkeypatch):
        from tokenport_server.kernels.triton import products, tiled

        x = randn(5, 96) * randn(5, 1).exp()
        normed = Stream(x, randn(5, 96)), Norm(randn(96), 0.1, 96)
        if not products._has_fp8_cores(x):
            pytest.skip("needs bfloat16, and sm_89 or later")
        monkeypatch.delattr(tiled, "multiply")  # the other way
        gate_up, down = (Matrix(Packed.of(round_to_fp8(randn(*size) / 10))) for size in ((160, 96), (32, 80)))
        for product in (
            lambda each: each.linear(x, gate_up.weight, x.new_ones(160)),
            lambda each: each.add_norm_linear(*normed, gate_up)[0],
            lambda each: each.add_norm_mlp(*normed, gate_up, down, Activation())[0],
        ):
            actual, expected = product(kernels).float(), product(reference).float()
            assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.1

    @pytest.mark.parametrize(("rows", "bits"), [(1, 16), (2, 4), (37, 16), (37, 8)])
    def test_experts_match_the_reference(self, kernels, device, randn, rows, bits):
        def stack(outputs, inputs):
            weight = randn(4 * outputs, inputs) / inputs**0.5
            return Stack(weight if bits == 16 else Packed.of(quantize(weight, bits)), randn(4 * outputs), 4)

        # Expert 3 has every row, and expert 1 has none.
        chosen = torch.tensor([[3, row % 3 // 2 * 2] for row in range(rows)], dtype=torch.int32, device=device)
        routes = Routes(chosen, randn(rows, 2).float() / 2)
        arguments = (randn(rows, 160), routes, stack(64, 160), stack(40, 32), GPT_OSS, randn(rows, 40))
        assert_close(kernels.mix_experts(*arguments), reference.mix_experts(*arguments))

    @pytest.mark.parametrize(("rows", "count"), [(1, 8), (5, 3), (48, 1), (1500, 7)])
    def test_groups_hold_every_row_once_under_its_own_key(self, kernels, device, rows, count):
        keys = (torch.rand(rows, generator=torch.Generator().manual_seed(0)) ** 3 * count).int()
        tiles, members = (part.cpu() for part in kernels.group(keys.to(device), count))
        held = [(key, row) for key, first, size in tiles.tolist() for row in members[first : first + size].tolist()]
        assert held == sorted(zip(keys.tolist(), range(rows), strict=True))
        assert tiles[:, 2].max() <= 16

    @pytest.mark.parametrize("form", ["plain", "normed", "spanning", "borrowing"])
    def test_rope_matches_the_reference(self, kernels, device, randn, form):
        tables, blocks = scattered_tables([35, 3])
        batch = DeviceBatch.of(pack([(30, 35), (2, 3)], tables), device)
        heads = {
            "plain": Heads(6),
            "normed": Heads(6, False, Norm(randn(24), 0.1, 24), Norm(randn(24), 0.2, 24), Norm(None, 0.3, 24)),
            "spanning": Heads(6, False, Norm(randn(144), 0.1, 144), Norm(randn(48), 0.1, 96), clip=1.0),
            "borrowing": Heads(6, True, query_growth=0.5, growth_period=16),
        }[form]
        qkv, rotations = randn(6, (6 if heads.borrows else 10) * 24), randn(35, 24 if form == "plain" else 10).float()
        caches = randn(2, blocks, BLOCK_SIZE, 2, 24)
        results = []
        for each, own in ((kernels, caches), (reference, caches.clone())):
            squares = each.mean_squares(qkv, (144, 48), (144, 96)) if form == "spanning" else None
            results.append((each.rope_store(qkv, heads, squares, rotations, *own, batch), own))
        for actual, expected in zip(*results, strict=True):
            assert_close(actual, expected)

    def test_the_least_kept_logits_match_the_reference(self, kernels, device):
        logits = torch.randn(7, 4200, generator=torch.Generator().manual_seed(0)).to(device) * 3
        logits[1] = logits[1].round() - 30  # ties, all below zero
        logits[2, 5:] = -torch.inf
        top_k = np.array([40, 7, 9, np.inf, np.inf, 300, np.inf])
        top_p = np.array([np.inf, 0.8, np.inf, 0.9, 0, 0.95, np.inf])
        arguments = (logits, logits.amax(1), torch.tensor([1, 1, 1, 2, 1, 0.5, 1], device=device), top_k, top_p)
        assert kernels.least_kept(*arguments).tolist() == reference.least_kept(*arguments).tolist()

    def test_pick_matches_the_reference(self, kernels, device):
        logits = torch.randn(6, 5000, generator=torch.Generator().manual_seed(0)).to(device) * 3
        logits[:2, :2100] = logits[:2, 4000:] = -torch.inf
        floor_inverse_temp_min_p_key = [
            [-torch.inf, -torch.inf, 5, -torch.inf, -torch.inf, -torch.inf],
            [1, 1e-30, 1, 1e30, 0.5, 1],
            [0, 0, 0, 0, 0.1, 0],
            [0, 2**24 - 1, 3, 5000, 70_000, -1],
        ]
        settings = (logits.amax(1), *torch.tensor(floor_inverse_temp_min_p_key, device=device))
        assert kernels.pick(logits.clone(), *settings).tolist() == reference.pick(logits, *settings).tolist()
