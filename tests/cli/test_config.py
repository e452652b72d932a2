import re
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from tokenport_cli.config import read_config
from tokenport_cli.embedded import _read_flags
from tokenport_cli.flags import variable_for
from tokenport_cli.main import main
from tokenport_cli.model_settings import MODEL_SETTINGS
from tokenport_cli.site import SITE_SETTINGS
from tokenport_server.catalog.residency import Limits
from tokenport_server.options import LOADING

TWO = """
default = "b 1.5"

[models.a]
model = "org/name"
kv_cache_size = "2GB"
context-length = 512
trust_remote_code = true
generation_defaults = { temperature = 0.2 }

[models."b 1.5"]
model = "mon modèle"
chat_template = "./mine.jinja"
draft_model = "cpu"
device = "cpu"
"""


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "models.toml").write_bytes(text.encode(encoding))
        return read_config(tmp_path / "models.toml").models

    return read


def test_keys_are_the_flags_and_paths_start_at_the_file(read, tmp_path):
    for name in ("mon modèle", "cpu"):
        (tmp_path / name).mkdir()
    b, a = read(TWO)
    assert (b["name"], Path(b["model"]), b["device"]) == ("b 1.5", tmp_path / "mon modèle", "cpu")
    assert (Path(b["chat_template"]), Path(b["draft_model"])) == (tmp_path / "mine.jinja", tmp_path / "cpu")
    assert a == {
        "name": "a",
        "model": "org/name",
        "kv_cache_bytes": 2 * 10**9,
        "context_length": 512,
        "trust_remote_code": True,
        "generation_defaults": {"temperature": 0.2},
    }


def test_a_file_saved_on_windows_reads_the_same(read):
    assert read(TWO.replace("\n", "\r\n"), "utf-8-sig") == read(TWO)


@pytest.mark.parametrize("value", ['["x=here", "y=org/name"]', '{ x = "here", y = "org/name" }'])
def test_adapters_are_a_list_or_a_table(read, tmp_path, value):
    (tmp_path / "here").mkdir()
    (model,) = read(f'[models.a]\nmodel = "m"\nadapter = {value}')
    assert model["adapters"] == (("x", str(tmp_path / "here")), ("y", "org/name"))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (TWO.replace("context-length", "contxt_lenght"), "'contxt_lenght' is unknown. Did you mean 'context_length'?"),
        (TWO.replace("default =", "defualt ="), "'defualt' is unknown. Did you mean 'default'?"),
        (TWO.replace("512", "5.5"), "In [models.a], 'context-length' is wrong"),
        (TWO.replace('"2GB"', '"lots"'), "such as 2GB"),
        (TWO.replace('"cpu"', '["cpu"]'), "not a list"),
        (TWO.replace('t = "b 1.5"', 't = "c"'), "'c', is not one of the models: a, b 1.5"),
        (TWO.replace('model = "org/name"', ""), "[models.a] has no model"),
        ('[models.qwen2.5]\nmodel = "m"', '[models."qwen2.5"]'),
        ('quantize = "q8"' + TWO, "'quantize' is at the top, and belongs in a model's table"),
        (TWO + "max_loaded = 1", "'max_loaded' is in [models.b 1.5], and belongs at the top"),
        (TWO + 'api-key = "k"', "'api-key' is in [models.b 1.5], and belongs at the top"),
        ('[[models]]\nmodel = "m"', "Give each model a table"),
        ("", "Give each model a table"),
        ("[models.a]\n[models.a]", "line 2"),
    ],
)
def test_a_mistake_is_named(read, text, complaint):
    with pytest.raises(ValueError, match=re.escape(complaint)):
        read(text)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["serve", "--config", "absent.toml"], "absent.toml: It cannot be read"),
        (["serve", "org/name", "--config", "a.toml"], "neither MODEL nor --name"),
        (["serve", "--log-content"], "needs --request-log"),
        (["serve", "--admin-key", "clé"], "printable ASCII"),
        (["model-server"], "Give a MODEL, or --config"),
    ],
)
def test_wrong_flags_are_refused_before_anything_starts(arguments, complaint):
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code
    assert complaint in result.output


def test_the_top_of_the_file_limits_what_is_loaded_unless_a_flag_does(tmp_path, monkeypatch):
    given = []
    monkeypatch.setattr("tokenport_cli.running.run", lambda models, spawner, limits, **_: given.append(limits))
    (tmp_path / "models.toml").write_text(f"max_loaded = 1\nidle_unload = 9\n{TWO}", encoding="utf-8")
    CliRunner().invoke(main, ["serve", "--config", str(tmp_path / "models.toml"), "--idle-unload", "5"])
    assert given == [Limits(max_loaded=1, idle_seconds=5)]


@pytest.mark.parametrize("setting", [*MODEL_SETTINGS, *SITE_SETTINGS], ids=lambda setting: setting.key)
def test_a_flag_a_variable_a_key_and_a_keyword_give_the_same_value(setting, tmp_path, monkeypatch):
    given = []
    monkeypatch.setattr("tokenport_cli.running.run", lambda models, *_, site, **__: given.append((models[0], site)))
    monkeypatch.setattr("tokenport_cli.serve.Spawner", lambda ahead: None)
    texts = {"NAME=PATH": "a=org/b", "HOST[:PORT]": "a:7", "JSON|FILE": '{"top_k": 3}', "FOLDER": str(tmp_path)}
    text = getattr(setting.kind.read, "choices", [texts.get(setting.kind.metavar, "77")])[-1]
    word = f"--{setting.key}={text}"
    if setting.kind.read is click.BOOL:
        text, word = str(not setting.default), f"--{'no-' * setting.default}{setting.key}"
    needed = ["--request-log=log"] if setting.field == "log_content" else []
    line, table = f"{setting.key} = '{text}'\n", '[models.m]\nmodel = "m"\n'
    (tmp_path / "m.toml").write_text(table + line if setting in MODEL_SETTINGS else line + table)
    runs = [(["m"], {}), (["m", word], {}), (["m"], {variable_for(setting.key): text.replace(" ", "")})]
    for words, env in runs + [(["--config", str(tmp_path / "m.toml")], {})] * (setting.field != "name"):
        assert CliRunner().invoke(main, ["serve", *words, *needed], env=env).exit_code == 0
    if setting.flag.section != LOADING:
        given.append(_read_flags({setting.key: text} | ({"request_log": "log"} if needed else {}), "m"))
    unset, first, *others = given
    assert first != unset
    assert all(other == first for other in others)


def test_an_adapter_for_several_models_is_sent_to_its_bases_table(tmp_path):
    (tmp_path / "models.toml").write_text(TWO, encoding="utf-8")
    result = CliRunner().invoke(main, ["serve", "--config", str(tmp_path / "models.toml"), "--adapter", "x=y"])
    assert (result.exit_code, "An adapter has one base" in result.output) == (2, True)
