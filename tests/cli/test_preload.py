"""Models that a config loads at the start."""

import asyncio
import os
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.gateway.scripted import Http
from tests.processes import SMALL_MODEL, Command
from tests.rpc.test_catalog import Host, on_a_loop
from tokenport_cli.main import main


def config(folder, top):
    tables = "".join(f'[models.{name}]\nmodel = "{SMALL_MODEL}"\n' for name in "abc")
    (folder / "site.toml").write_text(f"{top}\n{tables}")
    return f"--config={folder / 'site.toml'}"


@on_a_loop
async def test_health_waits_for_every_named_model():
    host = Host("abc", preload=["c", "b"])
    starting = asyncio.create_task(host.catalog.start())
    await host.finish_load("c")
    assert (await host.states(), host.catalog.serving) == (["UNLOADED", "LOADING", "LOADED"], False)
    await host.finish_load("b")
    await starting
    assert (host.catalog.serving, host.catalog.serving_changed.is_set()) == (True, True)


@pytest.mark.slow
def test_a_server_is_ready_once_they_are_loaded(tmp_path):
    stand_in = Path(__file__).parents[1] / "replicas" / "stand_in"
    env = os.environ | {"PYTHONPATH": str(stand_in), "STAND_IN_FAULT": str(tmp_path / "fault")}
    with Command("serve", config(tmp_path, 'preload = ["b", "c"]'), "--port=0", "--grpc-port=0", env=env) as command:
        api = Http(command.expect(r"OpenAI API +(\S+)/v1")[1])
        assert api.get("/health").status == 200
        assert [model["state"] for model in api.get("/v1/models").json["data"]] == ["unloaded", "loaded", "loaded"]


@pytest.mark.parametrize(
    ("top", "words"), [('preload = "d"', "The models are: a, b, c"), ('preload = ["a", "b"]\nmax_loaded = 1', "is 1")]
)
def test_a_list_that_cannot_be_loaded_stops_the_start(tmp_path, top, words):
    result = CliRunner().invoke(main, ["serve", config(tmp_path, top)])
    assert (result.exit_code, words in result.output) == (2, True)
