"""A second start skips the check at load, but only where the first one's verdict still holds."""

import json
import subprocess
import sys
from importlib.metadata import PackageNotFoundError
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.runners.driving import random_tokens, served_logprobs, start
from tests.tiny_models import save_tiny_model, tiny_model
from tokenport_server.errors import StartupError
from tokenport_server.startup import loading, remembered


@pytest.fixture
def folder(tmp_path):
    save_tiny_model(tmp_path / "model", "llama")
    return tmp_path / "model"


@pytest.fixture
def restart(folder, monkeypatch):
    """Starts the model, and says whether it was checked."""
    checks, open_checkpoint = [], loading.open_checkpoint
    monkeypatch.setattr(loading, "open_checkpoint", lambda *given: checks.append(1) or open_checkpoint(*given))
    monkeypatch.setattr(remembered, "user_cache_path", lambda _: folder.parent)

    def restart(**options):
        checks.clear()
        started = start(folder, remember_check=True, **options)
        return started, bool(checks)

    return restart


def answers(started):
    return served_logprobs(started, [random_tokens(90)])


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {"dtype": "bfloat16"}), ("qwen2", {"quantize": "q8"}), ("qwen3", {"quantize": "q4"}), ("mistral", {})],
)
def test_a_remembered_model_answers_as_the_checked_one(folder, restart, family, options):
    (folder / "model.safetensors").unlink()
    tiny_model(family).save_pretrained(folder, max_shard_size="100KB")
    (first, checked), (second, checked_again) = restart(**options), restart(**options)
    assert (checked, checked_again) == (True, False)
    assert first.info == second.info
    assert torch.equal(answers(first), answers(second))


def test_a_tied_head_that_is_saved_twice_is_remembered(folder, restart):
    weights = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    assert [restart(dtype="float16")[1], restart(dtype="float16")[1]] == [True, False]


def test_a_remembered_start_imports_no_model_library(folder, restart):
    restart()
    script = """
import sys
from tokenport_server.backends import child
from tokenport_server.startup import remembered
from tokenport_server.startup.start import start_runner
remembered.user_cache_path = lambda _: child.Path(sys.argv[1]).parent
options = child.EngineOptions(path=sys.argv[1], remember_check=True, device="cpu")
start_runner(options, lambda: child.Vocabulary(256))
print(*{"transformers", "huggingface_hub", "torch._dynamo", "triton"} & sys.modules.keys())
"""
    command = [sys.executable, "-c", script, folder]
    assert subprocess.check_output(command, text=True).strip() == ""


def other_config(folder, monkeypatch):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"rms_norm_eps": 0.01}))


def other_weights_with_the_same_fingerprint(folder, monkeypatch):
    before = remembered.fingerprint(folder)
    monkeypatch.setattr(remembered, "fingerprint", lambda *_: before)
    weights = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    weights["model.layers.1.mlp.up_proj.weight"][0] += 0.01
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def other_libraries(folder, monkeypatch):
    monkeypatch.setattr(remembered, "version", lambda _: "0")


def damaged_record(folder, monkeypatch):
    (file,) = (folder.parent / "checks").iterdir()
    file.write_bytes(file.read_bytes().replace(b'"max_positions":512', b'"max_positions":612'))


def half_written_record(folder, monkeypatch):
    (file,) = (folder.parent / "checks").iterdir()
    file.write_bytes(file.read_bytes()[:200])


@pytest.mark.parametrize(
    "change",
    [other_config, other_weights_with_the_same_fingerprint, other_libraries, damaged_record, half_written_record],
)
def test_after_a_change_the_model_is_checked_once_more(folder, restart, monkeypatch, change):
    restart()
    change(folder, monkeypatch)
    assert [restart()[1], restart()[1]] == [True, False]


def test_a_record_is_not_trusted_by_other_code(folder, restart, monkeypatch):
    package = folder.parent / "package"
    (package / "runners").mkdir(parents=True)
    monkeypatch.setattr(remembered.tokenport_server, "__file__", str(package / "__init__.py"))
    restart()
    (package / "runners" / "opening.py").write_text("# another version")
    assert [restart()[1], restart()[1]] == [True, False]


def test_the_options_of_a_later_start_count(restart):
    restart()
    started, checked = restart(context_length=64)
    assert (started.info.context_length, checked) == (64, False)
    assert restart(runner="paged")[0].info.runner == "paged"
    assert restart(attn_implementation="eager")[0].info.runner == "per-sequence"
    with pytest.raises(StartupError, match="at most 512"):
        restart(context_length=513)


def test_a_cache_that_cannot_be_written_is_harmless(folder, restart):
    (folder.parent / "checks").write_text("not a folder")
    assert [restart()[1], restart()[1]] == [True, True]


@pytest.mark.parametrize(
    ("call", "error"),
    [("user_cache_path", RuntimeError), ("version", PackageNotFoundError)],
    ids=["a user with no home", "a library with no metadata"],
)
def test_a_check_that_cannot_be_remembered_still_starts_the_model(restart, monkeypatch, call, error):
    monkeypatch.setattr(remembered, call, Mock(side_effect=error))
    started, checked = restart()
    assert (started.info.runner, checked) == ("fused", True)
