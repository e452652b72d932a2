"""`tokenport pull` and `tokenport models`, with the hub's own library and a stand-in for the hub."""

import hashlib
import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from click.testing import CliRunner

from tests.gateway.scripted import MODEL, running_backend
from tests.processes import Command
from tokenport_cli.models import models
from tokenport_server.errors import StartupError
from tokenport_server.files.downloads import downloaded_models, remove_model
from tokenport_server.files.locating import pick_gguf

COMMIT = "1" * 40
NAMES = ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-IQ4_K_M.gguf", "mmproj-F16.gguf", "m.f16.gguf", "README.md"]
NAMES += [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (2, 1)]


@contextmanager
def running_hub(files):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            listing = {"id": "org/m", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            self.body = files.get(self.path.partition("/resolve/main/")[2]) or json.dumps(listing).encode()
            self.send_response(200)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(self.body).hexdigest())
            self.send_header("Content-Length", str(len(self.body)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def tokenport(tmp_path):
    def tokenport(*words, status=0):
        env = os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_ENDPOINT": tokenport.hub}
        with Command(*words, env=env) as command:
            assert command.wait(300) == status, command.output
        return command.output

    return tokenport


@pytest.mark.parametrize(
    ("choice", "name"),
    [
        ("Q4_K_M", "m-Q4_K_M.gguf"),
        ("ud-q4_k_m", "m-UD-Q4_K_M.gguf"),
        ("F16", "m.f16.gguf"),
        ("Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
        ("m-IQ4_K_M.gguf", "m-IQ4_K_M.gguf"),
        ("Q4_K", None),
    ],
)
def test_a_type_picks_one_file(choice, name):
    assert pick_gguf(NAMES, choice) == name


def test_files_are_pulled_listed_and_removed(tokenport, tmp_path):
    with running_hub({name: name.encode().ljust(10**6) for name in NAMES}) as tokenport.hub:
        assert "m-UD-Q4_K_M.gguf" in tokenport("pull", "org/m:Q5_0", status=1)
        for kind in "Q4_K_M", "Q8_0":
            tokenport("pull", f"org/m:{kind}", "--no-prepare")
    listed = [line.split()[:3] for line in tokenport("models").splitlines()[1:]]
    assert listed == [["org/m:m-Q4_K_M.gguf", "1.0", "MB"], ["org/m:Q8_0/m-Q8_0-00001-of-00002.gguf", "2.0", "MB"]]
    assert "frees 2.0 MB" in tokenport("models", "--remove", "org/m:Q8_0")
    assert [file.name for file in (tmp_path / "hub").rglob("*.gguf")] == ["m-Q4_K_M.gguf"]
    assert "frees 1.0 MB" in tokenport("models", "--remove", "org/m")
    assert not list((tmp_path / "hub").glob("models--*"))


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Puts a repository in the hub's cache. All have one commit, as a model and its copy do."""
    monkeypatch.setattr("huggingface_hub.utils._cache_manager.HF_HUB_CACHE", str(tmp_path / "hub"))

    def cached(repository, *names):
        root = tmp_path / "hub" / f"models--{repository.replace('/', '--')}"
        (snapshot := root / "snapshots" / COMMIT).mkdir(parents=True)
        (root / "blobs").mkdir()
        for name in names:
            (blob := root / "blobs" / name.encode().hex()).write_text(name)
            (snapshot / name).symlink_to(blob)
        return snapshot

    return cached


def on_this_machine():
    return [model.name for model in downloaded_models()]


def test_a_removal_spares_other_repositories_with_the_same_commit(cached):
    names = [f"org/m{number}" for number in range(8)]
    for name in names:
        cached(name, "model.safetensors")
    while names:
        remove_model(names.pop())
        assert on_this_machine() == names


def test_a_checkpoint_goes_without_the_gguf_files_beside_it(cached):
    cached("org/m", "config.json", "model.safetensors", "m-Q8_0.gguf")
    assert on_this_machine() == ["org/m", "org/m:m-Q8_0.gguf"]
    assert remove_model("org/m") == len("config.json" + "model.safetensors")
    assert on_this_machine() == ["org/m:m-Q8_0.gguf"]


@pytest.mark.parametrize(("choice", "words"), [("", "No file"), ("Q4_K_M", "Both"), ("K_M", "Both")])
def test_a_removal_does_not_guess(cached, choice, words):
    cached("org/m", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf")
    with pytest.raises(StartupError, match=words):
        remove_model(f"org/m:{choice}")
    assert len(on_this_machine()) == 2


def test_a_removal_spares_a_file_that_was_linked_into_the_cache(cached, tmp_path):
    (own := tmp_path / "own.gguf").write_text("weights")
    (cached("org/m", "m-Q8_0.gguf") / "m-F16.gguf").symlink_to(own)
    remove_model("org/m:F16")
    assert (on_this_machine(), own.exists()) == (["org/m:m-Q8_0.gguf"], True)


@pytest.mark.slow
def test_a_pulled_model_starts_with_the_hub_gone(tokenport, tmp_path):
    from gguf import GGMLQuantizationType as Type

    from tests.gguf.files import write_model
    from tests.tiny_models import tiny_model

    file = write_model(tmp_path / "x.gguf", tiny_model("llama"), Type.Q8_0)
    with running_hub({"m-Q8_0.gguf": file.read_bytes()}) as tokenport.hub:
        assert "is ready" in tokenport("pull", "org/m:q8_0")
    env = os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_ENDPOINT": tokenport.hub}
    with Command("model-server", "org/m:Q8_0", "--port=0", env=env) as server:
        address = server.expect(r"gRPC +(\S+)")[1]
        assert tokenport("models", "--server", address).splitlines()[1].split()[:2] == ["org/m:Q8_0", "loaded"]


def test_a_servers_models_are_listed():
    with running_backend() as backend:
        result = CliRunner().invoke(models, ["--server", backend.address])
    assert result.stdout.splitlines()[1].split()[0] == MODEL
    assert "No server answers" in CliRunner().invoke(models, ["--server", backend.address]).stderr
