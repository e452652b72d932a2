"""What --draft-model is refused for, before an engine has answered anything."""

import asyncio

import pytest

from tests.catalog.loading import checkpoint, write
from tests.rpc.test_backend_contract import ScriptedBackend
from tests.text.samples import byte_level
from tokenport_server.catalog.load_model import ModelOptions, load_model
from tokenport_server.errors import StartupError
from tokenport_server.options import EngineOptions


def load(tmp_path, draft, **options):
    """The options that the engine gets."""
    given, engine = [], EngineOptions(path=str(checkpoint(tmp_path / "large")), draft_model=str(draft), **options)
    asyncio.run(load_model(ModelOptions(name="m", engine=engine), lambda own: ScriptedBackend(given.append(own))))
    return given[0]


def test_a_draft_model_with_the_same_tokens_reaches_the_engine(tmp_path):
    assert load(tmp_path, checkpoint(tmp_path / "small")).draft_model == str(tmp_path / "small")


def test_another_vocabulary_is_refused_with_both_names(tmp_path):
    byte_level().pretrained.save_pretrained(write(tmp_path / "small", {"config.json": {"model_type": "llama"}}))
    with pytest.raises(StartupError, match=r"small has another vocabulary than .*large"):
        load(tmp_path, tmp_path / "small")


def test_so_is_one_of_the_same_size_in_another_order(tmp_path):
    file = checkpoint(tmp_path / "small") / "tokenizer.json"
    text = file.read_text(encoding="utf-8")
    file.write_text(text.replace("<0x41>", "<0x>").replace("<0x42>", "<0x41>").replace("<0x>", "<0x42>"), "utf-8")
    with pytest.raises(StartupError, match="is 'B' in one and 'A' in the other"):
        load(tmp_path, tmp_path / "small")


@pytest.mark.parametrize(
    ("options", "message"), [({"speculation": False}, "--no-speculation"), ({"engine": "llama.cpp"}, "llama.cpp")]
)
def test_a_draft_model_that_would_never_run_is_refused(tmp_path, options, message):
    with pytest.raises(StartupError, match=f"--draft-model does not go with {message}"):
        load(tmp_path, checkpoint(tmp_path / "small"), **options)


def test_a_missing_draft_model_is_named_as_one(tmp_path):
    with pytest.raises(StartupError, match=r"--draft-model: .*absent"):
        load(tmp_path, tmp_path / "absent")
