"""Which of a checkpoint's files are fetched and read."""

import shutil
from types import SimpleNamespace

import pytest

from tests.catalog.loading import write
from tokenport_server.errors import StartupError
from tokenport_server.files.locating import locate, stored_weights

INDEX = "model.safetensors.index.json"
SHARDS = ["layers/part.safetensors", "model-00001-of-00002.safetensors", "model_head.safetensors"]
WANTED = {
    **dict.fromkeys([*SHARDS, "tekken.json", "additional_chat_templates/tool_use.jinja"], ""),
    "config.json": {},
    INDEX: {"weight_map": dict(enumerate(SHARDS))},
}
STALE = dict.fromkeys(["model-00001-of-00003.safetensors", "consolidated.safetensors"], "")


def files_in(folder):
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """A folder that stands for a repository on the hub."""
    remote, cache = write(tmp_path / "remote", WANTED | STALE), tmp_path / "cache"

    def info(model, **_):
        return SimpleNamespace(sha="0" * 40, siblings=[SimpleNamespace(rfilename=name) for name in files_in(remote)])

    def download(model, name, **_):
        (cache / name).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(remote / name, cache / name)

    def snapshot(model, allow_patterns, **_):
        for name in allow_patterns:
            download(model, name)
        return cache

    for name, stand_in in {"model_info": info, "hf_hub_download": download, "snapshot_download": snapshot}.items():
        monkeypatch.setattr(f"huggingface_hub.{name}", stand_in)
    return remote


def test_the_index_picks_the_shards_and_every_template_is_fetched(repository):
    assert files_in(locate("tokenport-tests/sharded")) == sorted(WANTED)
    assert stored_weights(repository) == SHARDS


def test_a_config_may_name_its_weights(repository):
    write(repository, {"config.json": {"transformers_weights": "consolidated.safetensors"}})
    assert stored_weights(locate("tokenport-tests/sharded")) == ["consolidated.safetensors"]


@pytest.mark.parametrize(("shard", "words"), [("gone.safetensors", "lists gone"), ("../up.safetensors", "weight_map")])
def test_an_index_that_is_wrong_is_named(repository, shard, words):
    write(repository, {INDEX: {"weight_map": {"a": shard}}})
    with pytest.raises(StartupError, match=words):
        locate("tokenport-tests/sharded")
