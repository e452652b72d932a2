import shutil

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from huggingface_hub import constants

from tests.gguf.files import byte_vocabulary, write_model
from tests.tiny_models import tiny_model
from tokenport_server.errors import StartupError
from tokenport_server.files.gguf import read_gguf
from tokenport_server.files.locating import locate, served_name
from tokenport_server.text.gguf_tokenizer import load_gguf_tokenizer
from tokenport_server.weights.gguf.blocks import read_codes


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("modèles à") / "tiny one.gguf", tiny_model("llama"), Type.Q8_0)


def test_the_header_reads_as_the_gguf_package_reads_it(file):
    ours, theirs = read_gguf(file), gguf.GGUFReader(file)
    assert ours.metadata == {key: field.contents() for key, field in theirs.fields.items() if "GGUF." not in key}
    assert {name: tensor.read().tobytes() for name, tensor in ours.tensors.items()} == {
        tensor.name: tensor.data.tobytes() for tensor in theirs.tensors
    }


@pytest.mark.parametrize("name", "Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS".split())  # noqa: SIM905
def test_codes_stand_for_what_the_gguf_package_makes_of_any_block(name):
    kind = Type[name]
    rows = np.random.default_rng(0).integers(0, 256, (200, 2 * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(rows, kind)
    largest = np.abs(expected).max(axis=1)
    ordinary = (largest > 0.01) & (largest < 1000)  # random bytes also make scales that no model has
    weight = read_codes(rows, kind)
    assert ordinary.sum() > 10
    assert (np.abs(weight.float().numpy()[ordinary] - expected[ordinary]).max(axis=1) < 0.003 * largest[ordinary]).all()
    assert -(2 ** (weight.bits - 1)) <= weight.codes.min() <= weight.codes.max().item() < 2 ** (weight.bits - 1)


def test_a_file_cut_anywhere_says_so(file, tmp_path):
    data = file.read_bytes()
    for size in [*range(4, 12_000, 97), len(data) // 2, len(data) - 40]:
        (tmp_path / "cut.gguf").write_bytes(data[:size])
        with pytest.raises(StartupError, match=r"^[^\n]*cut short[^\n]*Download it again\.$"):
            read_gguf(tmp_path / "cut.gguf")


@pytest.mark.parametrize("data", [b"", b"<!DOCTYPE html>", b"version https://git-lfs"])
def test_a_foreign_file_says_so(tmp_path, data):
    (tmp_path / "page.gguf").write_bytes(data)
    with pytest.raises(StartupError, match="is not a GGUF file"):
        read_gguf(tmp_path / "page.gguf")


def test_any_part_of_a_split_file_gives_the_whole_and_a_missing_one_is_named(file, tmp_path):
    write_model(tmp_path / "tiny.gguf", tiny_model("llama"), Type.Q8_0, split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    whole = {name: tensor.read().tobytes() for name, tensor in read_gguf(file).tensors.items()}
    assert {name: tensor.read().tobytes() for name, tensor in read_gguf(second).tensors.items()} == whole
    assert locate(str(second)) == first
    assert served_name(str(first)) == "tiny"
    third.unlink()
    with pytest.raises(StartupError, match=third.name):
        read_gguf(first)


def test_a_file_of_a_repository_is_found_in_the_cache(file, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--org--name", "0" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    (repository / "snapshots" / commit / "q8").mkdir(parents=True)
    cached = shutil.copy(file, repository / "snapshots" / commit / "q8" / "tiny.gguf")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate("org/name:q8/tiny.gguf") == cached
    assert served_name("org/name:q8/tiny.gguf") == "tiny"
    with pytest.raises(StartupError, match=r"other\.gguf"):
        locate("org/name:other.gguf")


@pytest.mark.parametrize("name", [r"C:\models\tiny.gguf", "C:/models/tiny.gguf", "c:tiny.gguf", "./a/b:c.gguf"])
def test_a_path_with_a_colon_is_no_repository(name):
    with pytest.raises(StartupError, match="There is no file"):
        locate(name)


def test_an_unknown_pre_tokenizer_is_refused_and_not_guessed(tmp_path):
    path = write_model(tmp_path / "x.gguf", tiny_model("llama"), vocabulary=byte_vocabulary() | {"pre": "novel"})
    with pytest.raises(StartupError, match="'novel'"):
        load_gguf_tokenizer(read_gguf(path))
