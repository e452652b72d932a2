"""A second start maps the packed model and skips the check at load, but only where the first one's result holds."""

import logging
import re
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file

from tests.adapters.making import answer, lora, new_engine, save_adapter
from tests.decoder.cases import case_model
from tests.gguf.files import write_model
from tests.models.quantized.packing import save_gptq
from tests.runners.driving import random_tokens, served_logprobs, start
from tests.tiny_models import edit_config, save_tiny_model, tiny_model
from tokenport_server.errors import StartupError
from tokenport_server.files import packed
from tokenport_server.startup import loading, packed_cache, progress, tiers


@pytest.fixture
def folder(tmp_path):
    save_tiny_model(tmp_path / "model", "llama")
    return tmp_path / "model"


@pytest.fixture
def restart(folder, monkeypatch):
    """Starts a model, and says whether it was read and checked."""
    checks, open_checkpoint = [], loading.open_checkpoint
    monkeypatch.setattr(loading, "open_checkpoint", lambda *given: checks.append(1) or open_checkpoint(*given))
    monkeypatch.setattr(packed, "user_cache_path", lambda _: folder.parent)

    def restart(path=folder, **options):
        checks.clear()
        started = start(path, packed_cache_bytes=10**9, **options)
        return started, bool(checks)

    return restart


def answers(started):
    return served_logprobs(started, [random_tokens(90)])


def rounded_shards(path):
    tiny_model("qwen3").save_pretrained(path, max_shard_size="100KB")
    return path, {"quantize": "q4"}


def mixture_in_gguf(path):
    return write_model(path.with_suffix(".gguf"), case_model("mixtral", sliding_window=None), Type.Q8_0), {}


@pytest.mark.parametrize("save", [rounded_shards, mixture_in_gguf])
def test_a_mapped_model_answers_as_one_that_was_just_packed(tmp_path, restart, save):
    path, options = save(tmp_path / "other")
    plain = start(path, **options)
    (first, checked), (second, checked_again) = restart(path, **options), restart(path, **options)
    assert (checked, checked_again) == (True, False)
    assert plain.info == first.info == second.info
    assert torch.equal(answers(plain), answers(first))
    assert torch.equal(answers(plain), answers(second))


def test_a_lora_runs_on_a_mapped_model_that_was_quantized_out_of_order(tmp_path, restart):
    model = tiny_model("llama3")
    (tmp_path / "gptq").mkdir()
    save_gptq(tmp_path / "gptq", model, act_order=True)
    save_adapter(tmp_path / "lora", model, lora())
    plain, _, (mapped, checked) = start(tmp_path / "gptq"), restart(tmp_path / "gptq"), restart(tmp_path / "gptq")
    asked = [[(random_tokens(20), each.adapters.load(str(tmp_path / "lora")))] for each in (plain, mapped)]
    assert not checked
    [(_, expected, _)], [(_, got, _)] = answer(new_engine(plain), asked[0]), answer(new_engine(mapped), asked[1])
    assert torch.equal(got, expected)


def test_a_later_start_imports_no_model_library(folder, restart):
    restart()
    script = """
import sys
from tokenport_server.backends import child
from tokenport_server.files import packed
from tokenport_server.startup.start import start_runner
packed.user_cache_path = lambda _: child.Path(sys.argv[1]).parent
options = child.EngineOptions(path=sys.argv[1], packed_cache_bytes=10**9, device="cpu")
start_runner(options, lambda: child.Vocabulary(256))
print(*{"transformers", "huggingface_hub", "torch._dynamo", "triton"} & sys.modules.keys())
"""
    command = [sys.executable, "-c", script, folder]
    assert subprocess.check_output(command, text=True).strip() == ""


def test_a_slow_first_start_shows_its_progress(restart, monkeypatch, caplog):
    monkeypatch.setattr(progress, "_SECONDS", 0)
    with caplog.at_level(logging.INFO, "tokenport_server.startup"):
        restart()
    shares = list(map(int, re.findall(r"Loading the weights: (\d+)%", caplog.text)))
    assert shares == sorted(set(shares))
    assert shares[0] < 10 < 90 < shares[-1]


def other_config(folder, monkeypatch):
    edit_config(folder, rms_norm_eps=0.01)


def other_weights(folder, monkeypatch):
    weights = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    weights["model.layers.1.mlp.up_proj.weight"][0] += 0.01
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def other_libraries(folder, monkeypatch):
    monkeypatch.setattr(tiers, "version", lambda _: "0")


def other_processor(folder, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": False})


def removed(folder, monkeypatch):
    packed.remove_packed(folder)


def damaged_file(folder, monkeypatch):
    (file,) = (folder.parent / "packed").iterdir()
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.unlink()
    file.write_bytes(content)


@pytest.mark.parametrize(
    "change", [other_config, other_weights, other_libraries, other_processor, removed, damaged_file]
)
def test_after_a_change_the_model_is_packed_once_more(folder, restart, monkeypatch, change):
    restart()
    change(folder, monkeypatch)
    assert [restart()[1], restart()[1]] == [True, False]


def test_weights_that_change_during_a_load_are_not_kept_under_the_old_ones_name(folder, restart, monkeypatch):
    open_checkpoint = loading.open_checkpoint
    monkeypatch.setattr(loading, "open_checkpoint", lambda given: other_weights(folder, None) or open_checkpoint(given))
    restart()
    assert not list(folder.parent.glob("packed/*"))


def test_the_options_of_a_later_start_count(restart):
    restart()
    started, checked = restart(context_length=64)
    assert (started.info.context_length, checked) == (64, False)
    assert restart(dtype="bfloat16")[0].info.dtype == "bfloat16"
    assert restart(runner="paged")[0].info.runner == "paged"
    assert restart(attn_implementation="eager")[0].info.runner == "per-sequence"
    with pytest.raises(StartupError, match="at most 512"):
        restart(context_length=513)


def test_a_longrope_model_is_packed_again_for_another_context(tmp_path, restart):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 6, "long_factor": [5.0] * 6}
    case_model("phi3", rope_parameters=rope, original_max_position_embeddings=90).save_pretrained(tmp_path / "phi")
    assert [restart(tmp_path / "phi", context_length=length)[1] for length in (90, 256, 256)] == [True, True, False]


def test_a_cache_that_cannot_be_written_is_harmless(folder, restart, caplog):
    (folder.parent / "packed").write_text("not a folder")
    assert [restart()[1], restart()[1]] == [True, True]
    assert "cannot be kept" in caplog.text


def test_a_user_with_no_home_can_start_a_model(restart, monkeypatch):
    monkeypatch.setattr(packed, "user_cache_path", Mock(side_effect=RuntimeError))
    assert restart()[0].info.runner == "fused"


def test_a_file_that_is_gone_once_it_is_written_is_harmless(restart, monkeypatch):
    monkeypatch.setattr(packed_cache.PackedFile, "write", Mock())
    assert restart()[0].info.runner == "fused"
