"""~ is the home folder in every path, although no shell expands it in --flag=~/file, a variable or a TOML file."""

import re

import click
import pytest
from click.testing import CliRunner

from tokenport_cli.config import read_config
from tokenport_cli.embedded import _read_flags
from tokenport_cli.main import main


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    (tmp_path / "mine").write_text('{"top_k": 5}')
    return tmp_path


@pytest.mark.parametrize("name", main.list_commands(None))
def test_in_each_flag_and_variable(name, home):
    command = main.get_command(None, name)
    paths = [
        flag
        for flag in command.params
        if re.search("FILE|=PATH|MODEL|FOLDER", flag.metavar or "") or flag.opts == ["model"]
    ]
    assert paths
    for flag in paths:
        value = "a=~/mine" if "=" in (flag.metavar or "") else "~/mine"
        word = f"{flag.opts[0]}={value}" if isinstance(flag, click.Option) else value
        needed = [
            {"output": "--output=x"}.get(p.name, "127.0.0.1:1") for p in command.params if p.required and p is not flag
        ]
        for words, env in [([word], {}), ([], {flag.envvar: value})][: 2 if flag.envvar else 1]:
            with CliRunner().isolation(env=env):
                read = command.make_context(name, needed + words).params[flag.name]
            assert read == {"top_k": 5} or (home.name in str(read) and "~" not in str(read)), (flag.name, read)


def test_in_a_toml_file_and_in_keywords(home):
    (folder := home / "elsewhere").mkdir()
    (folder / "m.toml").write_text('[models.m]\nmodel = "~/mine"\nadapter = { a = "~/mine" }\nbase = "~/mine"')
    (model,) = read_config(folder / "m.toml").models
    options, site = _read_flags({"chat_template": "~/mine", "request_log": "~/mine", "api_key_file": "~/mine"}, "m")
    paths = {model["model"], model["base"], model["adapters"][0][1], options.chat_template}
    assert paths | {site.request_log, site.api_key_file} == {str(home / "mine")}
