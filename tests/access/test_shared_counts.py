"""Gateways that share their counts: through a real Valkey, and as the workers of one command."""

import json
import signal
import subprocess
from contextlib import contextmanager

import pytest
from aiohttp.test_utils import unused_port
from click.testing import CliRunner

from tests.access.helpers import chat, ends_well, gateway, held_chat
from tests.programs import find_program
from tests.waiting import wait_until
from tokenport_cli.main import main


@pytest.fixture
def keys(tmp_path):
    (tmp_path / "keys").write_text("sk-one name=one max-requests=1\nsk-few name=few tokens-per-minute=5\n")
    return f"--api-key-file={tmp_path / 'keys'}"


@contextmanager
def valkey(port, folder):
    flags = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--requirepass", "hush"]
    with subprocess.Popen([find_program("valkey-server"), *flags], stdout=subprocess.PIPE, cwd=folder) as server:
        try:
            assert any(b"Ready to accept" in line for line in server.stdout)
            yield server
        finally:
            server.kill()


@pytest.mark.slow
def test_gateways_share_counts_and_count_alone_while_valkey_is_down(stack, keys, tmp_path):
    find_program("valkey-server")
    port = unused_port()
    flags = keys, f"--redis-url=valkey://:hush@127.0.0.1:{port}", "--log-format=json"
    with stack.tiers() as tiers, gateway(tiers.address, *flags) as a, gateway(tiers.address, *flags) as b:

        def statuses():
            return [chat(each.http, "sk-one").status for each in (a, b)]

        a.expect("counts for itself")
        held = held_chat(stack, a.http, "sk-one")
        assert statuses() == [429, 200]
        with valkey(port, tmp_path) as server:
            for each in (a, b):
                each.expect("shared again")
            assert statuses() == [429, 429]  # the stream that began without it counts too
            assert chat(a.http, "sk-few").status == 200
            wait_until(lambda: b.http.send("POST", "/tokenize", {"prompt": "a"}, {"x-api-key": "sk-few"}).status == 429)
            server.send_signal(signal.SIGSTOP)  # it keeps its connections, and says nothing
            assert statuses() == [429, 200]
            server.send_signal(signal.SIGCONT)
            wait_until(lambda: statuses() == [429, 429])
            assert ends_well(held)
            assert statuses() == [200, 200]
        assert (statuses(), chat(a.http, "sk-few").status) == ([200, 200], 429)
    lines = [json.loads(line) for line in a.output.splitlines()]
    assert next(line for line in lines if line.get("key") == "few")["usage"]["completion_tokens"] == 1
    assert not any(secret in a.output + b.output for secret in ("sk-", "hush"))


@pytest.mark.slow
def test_workers_share_counts_and_all_reload_on_a_hangup(stack, keys, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with stack.tiers() as tiers, gateway(tiers.address, keys, "--workers=2") as command:
        held = held_chat(stack, command.http, "sk-one")
        wait_until(lambda: len(list(tmp_path.glob("tokenport-*/*.prom"))) == 2)  # each worker's sign of life
        command.process.send_signal(signal.SIGHUP)
        command.expect(r"(?s)Reloaded.*Reloaded")
        assert {chat(command.http, "sk-one").status for _ in range(20)} == {429}
        assert ends_well(held)


@pytest.mark.parametrize("url", ["hush@127.0.0.1:6379", "redis://:hush@127.0.0.1:port", "redis://:hush@127.0.0.1?no=1"])
def test_a_wrong_address_stops_the_start_and_shows_no_password(url):
    result = CliRunner().invoke(main, ["gateway", "--port=0", f"--redis-url={url}"])
    assert (result.exit_code, "--redis-url must be" in result.output, "hush" in result.output) == (1, True, False)
