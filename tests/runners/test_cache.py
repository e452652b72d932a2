"""Windows, the lower tiers and the 8-bit cache, on real forms."""

# ruff: noqa: F811

import pytest
import torch
from msgspec.structs import replace

from tests.decoder.cases import case_model
from tests.decoder.test_families import change_weights, saved, seeded  # noqa: F401
from tests.runners.driving import own_logprobs, random_tokens, served_logprobs, start
from tests.runners.graphed import graphed_form
from tests.runners.test_repeatability import answer
from tokenport_server.engine.loop import Engine
from tokenport_server.errors import StartupError
from tokenport_server.startup import loaded

LONG = seeded(8 * random_tokens(50), seed=7, max_tokens=40)
SMALL_STEPS = {"context_length": 512, "step_tokens": 32, "max_sequences": 2}


def engine_of(started):
    return Engine(started.runner, started.limits, tiers=started.tiers)


def use_graphs(monkeypatch):
    monkeypatch.setattr(loaded, "make_form", graphed_form)


@pytest.mark.parametrize(
    ("name", "form"),
    [(name, "cpu") for name in ("gemma3_text", "gemma4_text", "gpt_oss", "mistral")]
    + [("gemma3_text", "graphs"), ("gemma3_text", "paged")],
)
def test_windows_give_blocks_back_and_a_hit_changes_nothing(saved, monkeypatch, name, form):
    model, folder = saved(name)
    if form == "graphs":
        use_graphs(monkeypatch)
    started = start(folder, **SMALL_STEPS, runner="paged" if form == "paged" else None)
    assert started.info.runner == ("paged" if form == "paged" else "fused")
    assert 0 < started.capacity.window_blocks * 32 < 440 or name == "mistral"
    engine = engine_of(started)
    first = answer(engine, seeded(random_tokens(60, seed=1), seed=1, max_tokens=30), ours=LONG)
    again = answer(engine, ours=LONG)
    tokens, logprobs = zip(*first.tokens, strict=True)
    expected = own_logprobs(model, [[*LONG.prompt, *tokens]])[-len(tokens) :]
    assert (torch.tensor(logprobs) - expected).abs().max() < 0.002
    assert (first.cached_tokens, again.cached_tokens) == (0, 384)
    assert again.tokens == (first.tokens if form == "cpu" else [pytest.approx(each, abs=1e-3) for each in first.tokens])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("mistral", {}),
        ("qwen3_5_text", {}),
        ("gemma3_text", {"kv_cache_dtype": "int8"}),
        ("gemma3_text", {"kv_cache_dtype": "fp8", "runner": "paged"}),
    ],
)
def test_a_restart_finds_the_prompt_and_gives_the_same_answer(saved, tmp_path, name, options):
    settings = {"kv_cache_dir": str(tmp_path), "speculation": False, **SMALL_STEPS, **options}
    first, again = (answer(engine_of(start(saved(name)[1], **settings)), ours=LONG) for _ in range(2))
    assert (first.cached_tokens, again.cached_tokens) == (0, 384)
    assert again.tokens == first.tokens


def test_a_folder_serves_only_the_engine_that_would_make_the_same_blocks(tmp_path, caplog):
    case_model("llama").save_pretrained(model := tmp_path / "model")

    def cached(**options):
        started = start(model, kv_cache_dir=str(tmp_path / "cache"), **options)
        return answer(engine_of(started), ours=replace(LONG, max_tokens=1)).cached_tokens

    assert [cached(), cached(context_length=450, step_tokens=64)] == [0, 384]
    for options in {"kv_cache_dtype": "int8"}, {"dtype": "float16"}, {"runner": "paged"}:
        assert cached(**options) == 0
    change_weights(model, lambda weights: weights["model.layers.0.self_attn.k_proj.weight"][5, 7].add_(1e-3))
    assert cached() == 0
    assert "damaged" not in caplog.text


@pytest.mark.parametrize(
    ("dtype", "runner", "share", "most"), [("int8", "fused", 0.29, 0.01), ("fp8", "paged", 0.25, 0.05)]
)
def test_an_8_bit_cache_holds_more_and_stays_close(saved, dtype, runner, share, most):
    (model, folder), texts = saved("llama"), [random_tokens(300), random_tokens(86, seed=1)]
    wide, narrow = (start(folder, runner=runner, kv_cache_dtype=each) for each in (None, dtype))
    assert narrow.info.kv_cache_bytes <= share * wide.info.kv_cache_bytes
    gap = (served_logprobs(narrow, texts) - own_logprobs(model, texts)).abs().mean()
    assert 10 * (served_logprobs(wide, texts) - own_logprobs(model, texts)).abs().mean() < gap < most


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_cache_dtype": "fp8"}, "Give --kv-cache-dtype int8"),
        ({"kv_cache_dtype": "int8", "runner": "per-sequence"}, "does not go with the per-sequence runner"),
        ({"kv_cache_dir_bytes": 2**20}, "needs --kv-cache-dir"),
        ({"kv_cache_host_bytes": 2**20, "tensor_parallel": 2}, "do not go with --tensor-parallel"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(saved, options, message):
    with pytest.raises(StartupError, match=message):
        start(saved("llama")[1], **options)
