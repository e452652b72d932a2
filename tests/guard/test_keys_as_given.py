"""A key that is empty stops the start, and one that was pasted works, wherever it is given."""

import pytest
from click.testing import CliRunner

from tests.gateway.scripted import Http
from tests.guard.stack import bearer
from tests.guard.test_access import CHAT, HI, serving, site
from tokenport import Client
from tokenport._access.key_file import KeyFile
from tokenport_cli import running
from tokenport_cli.embedded import _read_flags
from tokenport_cli.main import main

GUARDS = ["api_key", "api_key_file", "admin_key", "tls_cert", "tls_key", "tls_client_ca"]
GATEWAYS = [*GUARDS[:-1], "backend_key", "backend_key_file", "backend_ca", "backend_cert", "backend_cert_key"]
PASTED = ['"sesame"', "'sesame'", "sesame\r", "sesame ", ' "sesame"\r\n', "\u00a0`sesame`"]


@pytest.fixture
def start(monkeypatch, tmp_path):
    """The site that a command would serve, or else its last words."""

    def start(command, *words, top=None, **variables):
        started = []
        monkeypatch.setattr(running, "run", lambda *_, site, **__: started.append(site))
        monkeypatch.setattr("tokenport_cli.serve.Spawner", lambda **_: None)
        monkeypatch.setattr("tokenport_gateway.server.listen", lambda *_: pytest.fail("It would have listened."))
        if top is not None:
            (tmp_path / "site.toml").write_text(f'{top}\n[models.m]\nmodel = "org/name"')
            words += (f"--config={tmp_path / 'site.toml'}",)
        env = {f"TOKENPORT_{name.upper()}": value for name, value in variables.items()}
        result = CliRunner().invoke(main, [command, *words], env=env)
        assert bool(result.exit_code) != bool(started), result.output
        return started[0] if started else result.output.splitlines()[-1]

    return start


@pytest.mark.parametrize("empty", ["", " \r\n"])
@pytest.mark.parametrize(("command", "names"), [("serve", GUARDS), ("model-server", GUARDS), ("gateway", GATEWAYS)])
def test_an_empty_flag_or_variable_stops_the_start(start, command, names, empty):
    for name in names:
        assert f"TOKENPORT_{name.upper()} is set but empty" in start(command, **{name: empty})
        assert "empty" in start(command, f"--{name.replace('_', '-')}={empty}")
    assert "empty" in start(command, api_key='""')
    assert "empty" in start(command, f"--host={empty}")


@pytest.mark.parametrize("name", GUARDS)
@pytest.mark.parametrize("empty", ["", [], [""]])
def test_an_empty_setting_or_keyword_stops_the_start(start, name, empty):
    if name != "admin_key":  # which a TOML file does not take
        assert f"{name!r} is wrong" in start("serve", top=f"{name} = {empty!r}")
    with pytest.raises(ValueError, match=f"{name!r} is wrong"):
        _read_flags({name: empty}, "m")


@pytest.mark.parametrize("key", [[None], False, b"sesame"])
def test_the_name_of_a_python_value_never_becomes_a_key(key):
    with pytest.raises(ValueError, match="must be text"):
        _read_flags({"api_key": key}, "m")


def test_a_flag_wins_over_an_empty_variable_and_other_variables_may_be_empty(start):
    assert start("serve", "--api-key=sesame", api_key="", threads="", request_log="").api_key == ("sesame",)


@pytest.mark.parametrize("pasted", PASTED)
def test_a_pasted_key_is_read_as_the_key(start, tmp_path, pasted):
    escaped = "".join(f"\\u{ord(character):04x}" for character in pasted)
    for read in (
        start("serve", f"--api-key={pasted}", f"--admin-key={pasted}"),
        start("serve", api_key=pasted, admin_key=pasted),
        _read_flags({"api_key": pasted, "admin_key": pasted}, "m")[1],
    ):
        assert (read.api_key, read.admin_key) == (("sesame",), "sesame")
    assert start("serve", top=f'api_key = "{escaped}"').api_key == ("sesame",)
    (tmp_path / "keys").write_text(pasted, encoding="utf-8")
    assert KeyFile(str(tmp_path / "keys")).secrets == ["sesame"]


@pytest.mark.parametrize("listed", ['"one two"', "'one' \"two\"", "one\r\ntwo\r\n"])
def test_a_variable_lists_keys_with_or_without_quotes(start, listed):
    assert start("serve", api_key=listed).api_key == ("one", "two")


@pytest.mark.parametrize("listed", ["Bearer sesame", "sesame # staging", "sesame, other", '["sesame", "other"]'])
def test_no_word_beside_a_key_becomes_one(start, listed):
    complaint = start("serve", api_key=listed)
    assert ("Give only the keys" in complaint, "sesame" in complaint) == (True, False)


def test_both_ports_take_a_pasted_key_from_either_side(stack):
    with serving(stack, site(port=0, api_key=['"sesame"\r', "odd,", "#odd"])) as (_, rpc, http):
        offers = {"sesame": 200, '"sesame"': 200, "odd,": 200, "#odd": 200, '""': 401, '"sesame': 401}
        assert {key: Http(f"http://{http}").send("POST", CHAT, HI, bearer(key)).status for key in offers} == offers
        with Client(str(rpc), api_key="'sesame'\r\n") as client:
            assert client.models()
