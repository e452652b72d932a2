"""The project as a user gets it: built from its git URL, and installed outside the checkout."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path
from urllib.request import urlopen

import pytest

from tests.processes import serve

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
SOURCES = ("cli/", "clients/python/", "gateway/", "model_server/", "telemetry/")


def run(*command, **options):
    return subprocess.check_output(command, text=True, **options)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, f"git+{ROOT.as_uri()}")
    (wheel,) = folder.iterdir()
    return wheel


def test_the_wheel_has_every_source_file(wheel):
    tracked = run("git", "ls-tree", "-r", "--name-only", "HEAD", cwd=ROOT).splitlines()
    expected = {name.removeprefix(top) for name in tracked for top in SOURCES if name.startswith(f"{top}tokenport")}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


def test_an_installed_copy_answers(wheel, tmp_path, monkeypatch):
    site, model = tmp_path / "site packages", tmp_path / "tiny"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, wheel)
    monkeypatch.chdir(tmp_path)
    env = os.environ | {"PYTHONPATH": str(site)}  # which comes before the checkout's editable install
    assert str(site) in run(sys.executable, "-c", "import tokenport_server; print(tokenport_server.__file__)", env=env)
    assert list((site / "bin").glob("tokenport*"))

    model.mkdir()
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    (model / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 512, **sizes}))
    body = json.dumps({"messages": "Hi", "max_tokens": 3, "ignore_eos": True}).encode()
    # The fused decoder would compile its kernels anew, since they are in another place.
    with (
        serve(model, "--random-weights", "--runner", "paged", env=env) as served,
        urlopen(f"{served.url}/v1/chat/completions", body) as reply,
    ):
        assert json.load(reply)["usage"]["completion_tokens"] == 3
