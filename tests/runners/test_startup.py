"""What start-up reports, and the one line that it gives when a model cannot be served."""

from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.runners.driving import random_tokens, served_logprobs, start
from tests.tiny_models import VOCAB, edit_config, save_tiny_model, tiny_model
from tokenport_server.errors import MemoryShortage, StartupError
from tokenport_server.options import EngineInfo
from tokenport_server.startup import start as startup


@pytest.fixture
def folder(tmp_path):
    save_tiny_model(tmp_path, "llama")
    return tmp_path


def assert_refused(folder, cause, **options):
    with pytest.raises(StartupError, match=cause) as caught:
        start(folder, **options)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("runner", ["fused", "paged", "per-sequence"])
def test_the_default_cache_holds_one_context_and_an_eighth(tmp_path, runner):
    save_tiny_model(tmp_path, "qwen3")
    assert start(tmp_path, runner=runner).info == EngineInfo(
        device="cpu",
        dtype="float32",
        runner=runner,
        context_length=512,
        vocab_size=VOCAB,
        kv_cache_tokens=576,
        kv_cache_bytes=576 * 2 * 2 * 2 * 32 * 4,  # tokens, layers, keys and values, heads, head_dim, bytes
    )


def test_memory_that_other_caches_have_yet_to_fill_is_not_free(folder):
    with pytest.raises(MemoryShortage):
        start(folder, promised_bytes=psutil.virtual_memory().total)


def test_a_bare_config_runs_on_random_weights(folder):
    (folder / "model.safetensors").unlink()
    started = start(folder, random_weights=True)
    assert started.info.runner == "fused"
    assert served_logprobs(started, [random_tokens(10)]).std() > 0


def test_a_context_shorter_than_the_check_starts(tmp_path):
    save_tiny_model(tmp_path, "gpt2", max_position_embeddings=16)
    info = start(tmp_path).info
    assert (info.runner, info.context_length) == ("paged", 16)


def test_a_config_saved_with_a_byte_order_mark_is_read(folder):
    file = folder / "config.json"
    file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert start(folder).info.runner == "fused"


@pytest.mark.skipif(not hasattr(psutil.Process, "memory_maps"), reason="this system does not list mappings")
def test_a_fused_model_lets_go_of_its_file(folder):
    started = start(folder)
    assert started.info.runner == "fused"
    assert not [each.path for each in psutil.Process().memory_maps() if Path(each.path).parent == folder]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device": "cuda:99"}, "no device cuda:99"),
        ({"device": "gpu"}, "'gpu' is not a device"),
        ({"dtype": "int3"}, "'int3' is not a dtype"),
        ({"context_length": 513}, "513.*at most 512"),
        ({"kv_cache_bytes": 2**50}, "Too little memory"),
    ],
)
def test_an_impossible_option_is_named(folder, options, cause):
    assert_refused(folder, cause, **options)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model_type": "novel"}, "'novel' is unknown"),
        ({"model_type": "t5"}, "'t5' is not supported"),
        ({"model_type": "novel", "auto_map": {"AutoModelForCausalLM": "novel.Model"}}, "--trust-remote-code"),
        ({"hidden_size": "wide"}, "config.json.*hidden_size"),
        ({"intermediate_size": 128}, "gate_proj.weight has the shape .96, 64., and should have .128, 64."),
        ({"vocab_size": 2**36}, "Too little memory: the weights take"),
    ],
)
def test_a_config_that_cannot_be_served_is_explained(folder, fields, cause):
    edit_config(folder, **fields)
    assert_refused(folder, cause)


@pytest.mark.parametrize(("vocab", "kind"), [(VOCAB, MemoryShortage), (2**36, StartupError)])
def test_only_a_model_that_could_fit_has_others_make_way(folder, monkeypatch, vocab, kind):
    monkeypatch.setattr("tokenport_server.fallback.checkpoint.free_memory", lambda _: 0)
    edit_config(folder, vocab_size=vocab)
    with pytest.raises(StartupError, match="Too little memory") as caught:
        start(folder)
    assert caught.type is kind


def test_a_checkpoints_own_code_runs_when_trusted(folder):
    (folder / "novel.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class NovelConfig(LlamaConfig):\n    model_type = 'novel_llama'\n"
        "class NovelModel(LlamaForCausalLM):\n    config_class = NovelConfig\n"
    )
    classes = {"AutoConfig": "novel.NovelConfig", "AutoModelForCausalLM": "novel.NovelModel"}
    edit_config(folder, model_type="novel_llama", auto_map=classes)
    assert start(folder, trust_remote_code=True).info.runner == "paged"


@pytest.mark.parametrize(("name", "cause"), [("config.json", "no config.json"), ("model.safetensors", "no file named")])
def test_a_missing_file_is_named(folder, name, cause):
    (folder / name).unlink()
    assert_refused(folder, cause)


@pytest.mark.parametrize(("name", "cause"), [("config.json", "config.json"), ("model.safetensors", "cut short")])
def test_a_truncated_file_is_refused(folder, name, cause):
    (folder / name).write_bytes((folder / name).read_bytes()[:-40])
    assert_refused(folder, cause)


def test_a_missing_shard_is_named(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path, max_shard_size="100KB")
    shard = min(tmp_path.glob("*.safetensors"))
    shard.unlink()
    assert_refused(tmp_path, shard.name)


def test_a_missing_weight_is_not_made_up(folder):
    weights = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, folder / "model.safetensors")
    assert_refused(folder, "model.layers.1.mlp.up_proj.weight")


def test_a_model_that_looks_ahead_is_refused(tmp_path):
    save_tiny_model(tmp_path, "bert")
    assert_refused(tmp_path, "does not run")


def test_a_model_that_overflows_is_refused(tmp_path):
    model = tiny_model("gpt2")
    model.transformer.ln_f.weight.fill_(torch.inf)
    model.save_pretrained(tmp_path)
    assert_refused(tmp_path, "--dtype")


@pytest.mark.parametrize("runner", ["fused", "paged"])
def test_a_failed_allocation_is_too_little_memory(folder, monkeypatch, runner):
    monkeypatch.setattr(startup, "free_memory", lambda device: 2**62)
    assert_refused(folder, "Too little memory on cpu", runner=runner, kv_cache_bytes=2**60)
