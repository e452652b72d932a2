"""Keys and certificates change under open streams."""

import http.client
import json
import os
import signal
import ssl
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import grpc
import pytest

from tests.access.helpers import CHAT, Held, chat, ends_well, gateway, held_chat
from tests.gateway.scripted import Http
from tests.guard.stack import Certificates, bearer
from tests.guard.test_access import serving, site
from tests.processes import SMALL_MODEL, serve
from tests.waiting import wait_until
from tokenport import Client, Tls, TokenportError
from tokenport.v1 import inference_pb2 as pb
from tokenport.v1.inference_pb2_grpc import InferenceServiceStub

pytestmark = pytest.mark.skipif(os.name == "nt", reason="has no SIGHUP, and links need a privilege")


class Secret:
    """As Kubernetes mounts one: each file is a link through `..data`, and that link is swapped."""

    def __init__(self, folder, keys):
        self._folder, self._count = folder, 0
        self.first = self.swap(keys)
        for name in ("ca", "cert", "key", "keys"):
            (folder / name).symlink_to(f"..data/{name}")
            setattr(self, name, str(folder / name))

    def swap(self, keys, pem=None):
        self._count += 1
        (version := self._folder / f"..{self._count}").mkdir(parents=True)
        (version / "keys").write_text(keys)
        made = Certificates.make(version)
        for name in ("ca", "cert", "key") if pem else ():
            (version / name).write_bytes(Path(getattr(pem, name)).read_bytes())
        (self._folder / "..new").symlink_to(version.name)
        (self._folder / "..new").replace(self._folder / "..data")
        return made


def over_https(address, pem, key, **fields):
    context = ssl.create_default_context(cafile=pem.ca)
    connection = http.client.HTTPSConnection(str(address), context=context, timeout=10)
    connection.request("POST", CHAT, json.dumps({"messages": "Hi", **fields}), bearer(key))
    return connection.getresponse()


def test_a_swapped_secret_reaches_both_ports_and_cuts_no_stream(stack, tmp_path, caplog, capfd):
    secret = Secret(tmp_path, "sk-old\n")
    old, files = secret.first, {"tls_cert": secret.cert, "tls_key": secret.key, "tls_client_ca": secret.ca}
    with serving(stack, site(port=0, api_key_file=secret.keys, **files)) as (_, rpc, web):

        def accepted(pem, key):
            try:
                by_http = over_https(web, pem, key).status == 200
            except ssl.SSLError:
                by_http = False
            credentials, own = Tls(pem.ca, pem.cert, pem.key).credentials(), [("grpc.use_local_subchannel_pool", 1)]
            with grpc.secure_channel(str(rpc), credentials, own) as channel:
                call = InferenceServiceStub(channel).ListModels.future(pb.ListModelsRequest(), 5, [("x-api-key", key)])
                return by_http, call.code() == grpc.StatusCode.OK

        with Client(str(rpc), api_key="sk-old", tls=Tls(old.ca, old.cert, old.key)) as client:
            by_grpc = Held(stack, lambda: client.generate_stream("a"))
            by_http = Held(stack, lambda: over_https(web, old, "sk-old", stream=True))
            new = secret.swap("sk-new\n")
            wait_until(lambda: accepted(new, "sk-new") == (True, True))
            assert accepted(old, "sk-new") == accepted(new, "sk-old") == (False, False)
            with pytest.raises(TokenportError, match="valid API key"):
                client.generate("a")
            by_grpc.finish()
            assert list(by_grpc.caller)
            assert ends_well(by_http)

        Path(secret.keys).write_text("")
        Path(secret.key).write_bytes(Path(old.key).read_bytes())
        said = []
        wait_until(lambda: said.append(capfd.readouterr().err) or "".join(said).count("stays in force") >= 2)
        wait_until(lambda: caplog.text.count("stays in force") == 2)
        assert "holds no key" in caplog.text
        assert "is not the private key" in caplog.text
        assert over_https(web, new, "sk-new").status == 200


@pytest.mark.slow
def test_a_gateway_takes_a_new_key_and_certificate_to_its_model_server(stack, tmp_path):
    theirs = Secret(tmp_path / "theirs", "sk-old\n")
    ours, files = Secret(tmp_path / "ours", "sk-wrong\n"), {"tls_cert": theirs.cert, "tls_key": theirs.key}
    ours.swap("sk-wrong\n", theirs.first)
    flags = f"--backend-ca={ours.ca}", f"--backend-cert={ours.cert}", f"--backend-cert-key={ours.key}"
    guarded = site(port=None, api_key_file=theirs.keys, tls_client_ca=theirs.ca, **files)
    with ExitStack() as lasting:
        with serving(stack, guarded) as (_, rpc, _):
            command = lasting.enter_context(gateway(rpc, f"--backend-key-file={ours.keys}", *flags))
            wait_until(lambda: command.http.get("/health").refusal[1] == "backend_key")
            ours.swap("sk-old\n", theirs.first)
            wait_until(lambda: command.http.get("/health").status == 200)
            held = held_chat(stack, command.http, "")
            ours.swap("sk-old\n", theirs.swap("sk-old\n"))
            statuses = set()
            wait_until(lambda: statuses.add(chat(command.http, "").status) or f"Reloaded {ours.ca}" in command.output)
            statuses |= {chat(command.http, "").status for _ in range(100)}
            assert (statuses, ends_well(held)) == ({200}, True)
        with serving(stack, replace(guarded, grpc_port=rpc.port)):  # which only the new certificates can reach
            wait_until(lambda: chat(command.http, "").status == 200)


def test_a_hangup_reloads_a_gateway_in_mid_stream_and_its_last_words_are_its_own(stack, tmp_path):
    (keys := tmp_path / "keys").write_text("sk-old\n")
    with stack.tiers() as tiers, gateway(tiers.address, f"--api-key-file={keys}") as command:
        first, second = (held_chat(stack, command.http, "sk-old") for _ in range(2))
        command.process.send_signal(signal.SIGHUP)
        command.expect("Reloaded")  # although nothing has changed
        assert ends_well(first)

        command.process.terminate()
        wait_until(lambda: command.http.get("/health").status == 503)
        for reply in command.http.get("/health"), chat(command.http, "sk-old"):
            assert (reply.status, "The gateway is shutting down" in reply.text) == (503, True)
        command.process.send_signal(signal.SIGINT)
        assert "The gateway is shutting down" in second.caller.read().decode()
        assert command.wait() == 0


@pytest.mark.slow
def test_serve_passes_a_hangup_and_its_end_on_to_its_gateway(tmp_path):
    (keys := tmp_path / "keys").write_text("sk-old\n")
    stand_in = Path(__file__).parents[1] / "replicas" / "stand_in"
    env = os.environ | {"PYTHONPATH": str(stand_in), "STAND_IN_FAULT": str(tmp_path / "fault")}
    with serve(SMALL_MODEL, f"--api-key-file={keys}", env=env) as served:
        api, body = Http(served.url), {"prompt": "Hi", "stream": True, "max_tokens": 3000, "min_tokens": 3000}
        connection = api.open("POST", "/v1/completions", body, bearer("sk-old"))
        stream = connection.getresponse()
        served.command.process.send_signal(signal.SIGHUP)
        served.command.expect(r"(?s)Reloaded.*Reloaded")
        served.command.process.terminate()
        wait_until(lambda: "The gateway is shutting down" in chat(api, "sk-old").text)
        served.command.process.send_signal(signal.SIGINT)
        rest = stream.read().decode()
        assert (rest.count('"error"'), "The gateway is shutting down" in rest) == (1, True)
