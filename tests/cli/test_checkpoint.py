import pytest

from tests.processes import SMALL_MODEL
from tokenport_server.errors import StartupError
from tokenport_server.files import locating
from tokenport_server.files.gguf import read_gguf

TEXT_FILES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
CLUTTER = ["README.md", "onnx/model.onnx", "original/consolidated.00.pth", "training_args.bin", "modeling_mine.py"]
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "model.safetensors.index.json"]


@pytest.mark.parametrize(
    ("wanted", "duplicates"),
    [
        (["model.safetensors"], ["pytorch_model.bin", "model.fp16.safetensors", "tf_model.h5"]),
        (SHARDS, ["consolidated.safetensors", "pytorch_model-00001-of-00002.bin", "pytorch_model.bin.index.json"]),
        (["pytorch_model.bin"], ["flax_model.msgpack"]),
    ],
)
def test_weights_are_downloaded_in_one_format(wanted, duplicates):
    names = TEXT_FILES + CLUTTER + wanted + duplicates
    index = {"weight_map": dict(enumerate(SHARDS[:2]))}
    assert locating.needed_files(names, "everything", False, lambda name: index) == sorted(TEXT_FILES + wanted)
    assert locating.needed_files(names, "config", with_code=True) == ["config.json", "modeling_mine.py"]


def test_the_cache_serves_when_the_hub_cannot_be_reached(monkeypatch):
    online = locating.locate(SMALL_MODEL)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert locating.locate(SMALL_MODEL) == online


def test_a_wrong_path_is_named(tmp_path):
    with pytest.raises(StartupError, match=r"has no config\.json"):
        locating.locate(str(tmp_path))
    with pytest.raises(StartupError, match="neither a folder nor a hub id"):
        locating.locate(str(tmp_path / "absent"))


def test_naming_a_checkpoints_file_points_to_its_folder(tmp_path):
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).write_text("{}")
    with pytest.raises(StartupError, match="Name its folder"):
        read_gguf(locating.locate(str(tmp_path / "model.safetensors")))
