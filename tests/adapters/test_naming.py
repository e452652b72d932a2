"""How an operator names adapters, and which of a repository's files are fetched for one."""

import pytest

from tokenport_cli.config import read_config
from tokenport_server.catalog.loras import Loras
from tokenport_server.errors import StartupError
from tokenport_server.files.locating import needed_files
from tokenport_server.options import EngineOptions, ModelOptions


def test_a_config_names_adapters_beside_itself(tmp_path):
    (tmp_path / "sql").mkdir()
    (tmp_path / "models.toml").write_text('[models.a]\nmodel = "org/a"\nadapter = { sql = "sql", hub = "org/b" }')
    [table] = read_config(tmp_path / "models.toml").models
    assert table["adapters"] == (("sql", str(tmp_path / "sql")), ("hub", "org/b"))


@pytest.mark.parametrize("names", [["one", "one"], ["base"]])
def test_an_adapter_cannot_take_a_name_that_is_in_use(names):
    options = ModelOptions(name="base", engine=EngineOptions(path="."), adapters=[(name, ".") for name in names])
    with pytest.raises(StartupError, match=f"no other model has, which '{names[0]}' is not"):
        Loras([options])


def test_only_an_adapters_own_files_are_downloaded():
    wanted = ["adapter_config.json", "adapter_model.safetensors", "chat_template.jinja", "tokenizer.json"]
    others = ["adapter_model.bin", "optimizer.pt", "training_args.bin", "checkpoint-50/adapter_model.safetensors"]
    assert needed_files([*wanted, *others], "everything", with_code=False) == wanted
