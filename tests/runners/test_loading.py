"""Each kind of model takes the runner that it should, and gives its own logprobs there."""

import pytest
import torch

from tests.runners.driving import (
    describe_wrongly,
    new_sequence,
    own_logprobs,
    random_tokens,
    run_step,
    served_logprobs,
    start,
)
from tests.tiny_models import save_tiny_model
from tokenport_server.decoder.description import Attention, Rope
from tokenport_server.engine.step import Chunk
from tokenport_server.kernels import reference
from tokenport_server.startup import loaded

TEXTS = [random_tokens(100), random_tokens(86, seed=1)]

LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}
DYNAMIC_ROPE = LINEAR_ROPE | {"rope_type": "dynamic"}
YARN_ROPE = LINEAR_ROPE | {"rope_type": "yarn", "original_max_position_embeddings": 128}
LATENT_ATTENTION = {
    "num_key_value_heads": 4,
    "first_k_dense_replace": 2,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}

# A window of 82 is wider than the check at load can see.
CASES = {
    "tied embeddings": ("fused", "llama", {}),
    "llama 3 rope": ("fused", "llama3", {}),
    "linear rope": ("fused", "llama", {"rope_parameters": LINEAR_ROPE}),
    "yarn rope": ("fused", "qwen2", {"rope_parameters": YARN_ROPE}),
    "every bias": ("fused", "llama", {"attention_bias": True, "mlp_bias": True}),
    "qkv bias": ("fused", "qwen2", {}),
    "qk norm": ("fused", "qwen3", {}),
    "one window": ("fused", "mistral", {}),
    "windows by layer": ("fused", "qwen3", {"use_sliding_window": True, "sliding_window": 82, "max_window_layers": 1}),
    "another activation": ("paged", "llama", {"hidden_act": "gelu"}),
    "window and softcap": (
        "paged",
        "vaultgemma",
        {"head_dim": 16, "sliding_window": 24, "attn_logit_softcapping": 1.0},
    ),
    "mixture of experts": (
        "paged",
        "qwen2_moe",
        {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
    ),
    "learned positions": ("paged", "gpt2", {}),
    "latent attention": ("paged", "deepseek_v3", LATENT_ATTENTION),
    "hybrid": ("per-sequence", "lfm2_moe", {}),
    "state space": ("per-sequence", "mamba", {}),
    "alibi": ("per-sequence", "bloom", {}),
    "dynamic rope": ("per-sequence", "llama", {"rope_parameters": DYNAMIC_ROPE}),
    "no cache": ("per-sequence", "openai-gpt", {}),
}


def assert_matches(started, model, runner, tolerance=2e-3):
    assert started.info.runner == runner
    assert started.limits.prefix_caching == (runner != "per-sequence")
    torch.testing.assert_close(served_logprobs(started, TEXTS), own_logprobs(model, TEXTS), atol=tolerance, rtol=0)


@pytest.mark.parametrize(("runner", "name", "fields"), CASES.values(), ids=CASES)
def test_a_model_matches_its_own_forward(tmp_path, caplog, runner, name, fields):
    model = save_tiny_model(tmp_path, name, **fields)
    assert_matches(start(tmp_path), model, runner)
    assert "logits differ" not in caplog.text  # its config decided, with no second load


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_fused_decoder_keeps_a_checkpoints_dtype(tmp_path, dtype):
    model = save_tiny_model(tmp_path, "qwen3", dtype=getattr(torch, dtype))
    started = start(tmp_path)
    assert started.info.dtype == dtype
    assert_matches(started, model.float(), "fused", tolerance=0.1)


@pytest.mark.parametrize("runner", ["paged", "per-sequence"])
def test_a_slower_runner_can_be_asked_for(tmp_path, runner):
    model = save_tiny_model(tmp_path, "mistral")
    assert_matches(start(tmp_path, runner=runner), model, runner)


@pytest.mark.parametrize(
    ("name", "kind", "changes"),
    [
        ("llama3", Rope, {"frequencies": tuple(1e4 ** -(index / 8) for index in range(8))}),
        ("llama", Attention, {"window": 48}),
        ("mistral", Attention, {"window": 0}),
    ],
)
def test_a_wrong_fused_decoder_falls_back(tmp_path, monkeypatch, caplog, name, kind, changes):
    model = save_tiny_model(tmp_path, name)
    describe_wrongly(monkeypatch, kind, **changes)
    assert_matches(start(tmp_path), model, "paged")
    assert "cannot run on the fused runner" in caplog.text
    assert "logits differ" in caplog.text


def test_kernels_that_fail_fall_back_to_the_models_own_code(tmp_path, monkeypatch, caplog):
    def fail(*args):
        raise RuntimeError("no compiler")

    model = save_tiny_model(tmp_path, "llama")
    monkeypatch.setattr(loaded, "make_form", fail)
    monkeypatch.setattr(reference, "attend", fail)
    assert_matches(start(tmp_path), model, "per-sequence")
    assert caplog.text.count("no compiler") == 2


def test_a_window_that_only_the_mask_knows_of_is_not_lost(tmp_path, caplog):
    model = save_tiny_model(tmp_path, "phimoe", num_local_experts=4, sliding_window=82)
    assert_matches(start(tmp_path), model, "per-sequence")
    assert "sliding window" in caplog.text


def test_a_cache_that_cannot_take_chunks_is_fed_by_the_token(tmp_path, monkeypatch, caplog):
    model = save_tiny_model(tmp_path, "lfm2_moe")
    forward = type(model.model).forward

    def forgetful(self, input_ids, cache=None, **others):
        return forward(self, input_ids=input_ids, cache=cache if input_ids.shape[1] == 1 else None, **others)

    monkeypatch.setattr(type(model.model), "forward", forgetful)
    assert_matches(start(tmp_path), model, "per-sequence")
    assert "one token at a time" in caplog.text


def test_longrope_switches_for_the_whole_sequence(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [5.0] * 8}
    model = save_tiny_model(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=90)
    started = start(tmp_path, runner="paged")
    assert started.info.runner == "per-sequence"
    served, own = served_logprobs(started, TEXTS[:1]), own_logprobs(model, TEXTS[:1])
    torch.testing.assert_close(served[90:], own[90:], atol=2e-3, rtol=0)


def test_a_step_can_be_run_again_on_a_models_own_cache(tmp_path):
    model = save_tiny_model(tmp_path, "lfm2_moe")
    runner, sequence = start(tmp_path).runner, new_sequence(TEXTS[0])
    assert run_step(runner, [Chunk(sequence, 0, 20, 0)]) == [[]]
    for _ in range(2):
        [scores] = run_step(runner, [Chunk(sequence, 20, 30, 4)])
        assert scores == pytest.approx(own_logprobs(model, TEXTS[:1])[26:30].tolist(), abs=2e-3)
