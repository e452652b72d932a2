"""Attention over a cache of integers, at the edges of what its levels and scratch space hold."""

from itertools import pairwise

import pytest
import torch

from tests.decoder.cases import case_model
from tests.decoder.test_cpu import LONG, TOKENS, form_of, gaps, logits_of, run
from tests.tiny_models import tiny_model
from tokenport_server.engine.blocks import Kind


@pytest.mark.parametrize(("head_dim", "heads", "kv_heads"), [(512, 2, 1), (512, 1, 1), (18, 3, 3), (2, 16, 1)])
def test_heads_of_any_size_give_the_logits_of_transformers(head_dim, heads, kv_heads):
    sizes = {"head_dim": head_dim, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    model = tiny_model("qwen3", dtype=torch.bfloat16, **sizes)
    form = form_of(model)
    logits = torch.cat([*run(form, (0, 0, LONG - 3)), *run(form, (0, LONG - 3, LONG))])
    torch.testing.assert_close(logits, logits_of(model, LONG), atol=2e-2, rtol=0)


def test_a_head_of_odd_size_ends_in_half_a_pair():
    model = tiny_model("smollm3", dtype=torch.bfloat16, hidden_size=4 * 17, no_rope_layers=[0, 0])
    (logits,) = run(form_of(model), (0, 0, LONG))
    torch.testing.assert_close(logits, logits_of(model, LONG), atol=2e-2, rtol=0)


@pytest.mark.parametrize("eight_bit", [False, True])
@pytest.mark.parametrize("name", ["gemma2", "gpt_oss", "odd_sizes"])
def test_what_a_block_held_before_changes_no_bit(name, eight_bit):
    form = form_of(case_model(name, dtype=torch.bfloat16), eight_bit=eight_bit)
    (expected,) = run(form, (0, 0, 300))
    for cache in form.cache_tensors(Kind.FULL):
        cache.fill_(255)  # every unit is NaN
    ends = [0, 1, 2, 33, 255, 256, 257, 279, 281, 300]
    for start, end in pairwise(ends):
        assert torch.equal(run(form, (0, start, end))[0], expected[start:end])


def test_a_huge_channel_of_the_keys_costs_far_less_than_it_does_in_bfloat16():
    """Qwen2's keys have biases in the hundreds, on the channels that the rope turns most slowly."""
    model = tiny_model("qwen2", dtype=torch.bfloat16, hidden_size=256)
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias[31::64], layer.self_attn.q_proj.bias[31::64] = 400, 10
    (logits,) = run(form_of(model), (0, 0, LONG))
    in_bfloat16 = model(torch.from_numpy(TOKENS[:1])).logits[0].float()
    expected = logits_of(model, LONG)
    assert gaps(logits, expected).mean() < gaps(in_bfloat16, expected).mean() / 10


@pytest.mark.parametrize("scale", [2.0**20, 2.0**-20])
def test_values_may_lie_outside_the_range_of_float16(scale):
    model = tiny_model("llama", dtype=torch.bfloat16)
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight *= scale
        layer.self_attn.o_proj.weight /= scale
    (logits,) = run(form_of(model), (0, 0, LONG))
    torch.testing.assert_close(logits, logits_of(model, LONG), atol=2e-2, rtol=0)
