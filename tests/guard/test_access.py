"""Keys and TLS on both tiers."""

import asyncio
import errno
import os
import socket
import ssl
import subprocess
import urllib.error
import urllib.request
from contextlib import contextmanager
from functools import partial
from queue import Queue

import grpc
import psutil
import pytest
from click.testing import CliRunner

from tests.guard.stack import WAIT, Certificates, bearer
from tokenport import Client, Tls, TokenportError
from tokenport._access.key_file import KeyFile
from tokenport.v1 import inference_pb2 as pb
from tokenport.v1.inference_pb2_grpc import InferenceServiceStub
from tokenport_cli import running
from tokenport_cli.banner import banner
from tokenport_cli.main import main
from tokenport_cli.site import Site
from tokenport_gateway.app import ROUTES
from tokenport_server.errors import StartupError
from tokenport_server.rpc.access import server_credentials

CHAT, HI = "/v1/chat/completions", {"messages": "Hi"}


@pytest.fixture(scope="module")
def keyed(module_stack):
    keys = {"api_keys": ["ann", "bob"], "admin_key": "root", "rpc_keys": ["own", "eve"], "backend_key": "own"}
    with module_stack.tiers(**keys) as tiers:
        yield tiers


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def site(**fields):
    return Site(
        **{"host": "127.0.0.1", "grpc_port": 0, "admin_key": None, "request_log": None, "log_content": False} | fields
    )


def test_every_route_but_health_needs_a_key(keyed, stack):
    for route in ROUTES:
        reply = keyed.http.send(route.method, route.path, route.body and route.body.example)
        assert reply.status == (200 if route.path in ("/health", "/live") else 401), route.path
    assert keyed.http.post("/v1/messages").json["error"]["type"] == "authentication_error"
    assert stack.backend.streams.empty()


@pytest.mark.parametrize("headers", [bearer("an"), bearer("own"), bearer(""), bearer("é"), {"Authorization": "ann"}])
def test_a_wrong_key_is_refused_however_large_the_body(keyed, headers):
    reply = keyed.http.send("POST", CHAT, b" " * 2**23, headers)
    assert (reply.refusal, reply.headers["www-authenticate"]) == ((401, "invalid_api_key", None), "Bearer")


def test_a_preflight_needs_no_key_and_a_page_can_read_its_refusal(keyed):
    origin = {"Origin": "http://localhost:3000"}
    assert keyed.http.send("OPTIONS", CHAT, None, origin | {"Access-Control-Request-Method": "POST"}).status == 200
    reply = keyed.http.send("POST", CHAT, HI, origin)
    assert (reply.status, reply.headers["access-control-allow-origin"]) == (401, origin["Origin"])


def test_each_key_has_its_own_cache_salt_which_no_body_can_leave(keyed, stack):
    def salt(headers, **fields):
        assert keyed.http.send("POST", CHAT, HI | fields, headers).status == 200
        return stack.next_stream().request.cache_salt

    ann = salt(bearer("ann"))
    assert ann == salt({"x-api-key": "ann"} | bearer("stale")) == salt(bearer("ann"), tenant="bob", priority=1)
    salts = {ann, salt(bearer("bob")), salt(bearer("root"))}
    with grpc.insecure_channel(keyed.address) as channel:
        for key, tenant in [("own", ""), ("own", "a"), ("eve", ""), ("eve", "a")]:
            request = pb.GenerateRequest(prompt="a", tenant=tenant)
            InferenceServiceStub(channel).Generate(request, metadata=[("x-api-key", key)])
            salts.add(stack.next_stream().request.cache_salt)
    assert len(salts) == 7


def test_a_callers_salt_divides_its_cache_and_earns_no_share(keyed, stack):
    def sent(key, salt):
        assert keyed.http.send("POST", CHAT, HI | {"cache_salt": salt}, bearer(key)).status == 200
        return stack.next_stream().request

    anns, bobs = [sent("ann", salt) for salt in (None, "a", "b")], sent("bob", "a")
    assert len({request.cache_salt for request in (*anns, bobs)}) == 4
    assert sent("ann", "a").cache_salt == anns[1].cache_salt
    assert anns[0].tenant == anns[1].tenant == anns[2].tenant != bobs.tenant


def test_a_tenant_outlasts_the_key_that_serve_makes_for_its_gateway(stack):
    def salt(key, tenant):
        with stack.tiers() as tiers:
            port = stack.run(tiers.rpc.start("127.0.0.1:0", [key], for_gateway=True))
            with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
                request = pb.GenerateRequest(prompt="a", tenant=tenant)
                InferenceServiceStub(channel).Generate(request, metadata=[("x-api-key", key)])
        return stack.next_stream().request.cache_salt

    assert salt("first-run", "ann") == salt("second-run", "ann") != salt("second-run", "bob")


def test_priority_reaches_the_engine(keyed, stack):
    keyed.http.send("POST", CHAT, HI | {"priority": -2}, bearer("ann"))
    assert stack.next_stream().request.priority == -2


def test_grpc_needs_a_key_except_for_health(keyed):
    for key in (None, "ann"):
        with Client(keyed.address, api_key=key) as client:
            for call in (client.models, lambda: client.generate_stream("a")):
                with pytest.raises(TokenportError) as caught:
                    call()
                assert caught.value.reason == "INVALID_KEY"
    for key in ("eve", "root"):
        with Client(keyed.address, api_key=key) as client:
            assert client.generate("a").text
    assert command("health", keyed.address).exit_code == command("health", keyed.http.url).exit_code == 0


def test_an_api_key_is_no_admin_key(keyed):
    assert keyed.http.send("POST", "/shutdown", None, bearer("ann")).status == 401
    with grpc.insecure_channel(keyed.address) as channel:
        load = InferenceServiceStub(channel).LoadModel.future
        calls = [load(pb.LoadModelRequest(), metadata=[("authorization", f"Bearer {key}")]) for key in ("eve", "root")]
        assert [call.code() for call in calls] == [grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.OK]


def test_a_gateway_with_the_wrong_key_blames_itself(stack):
    with stack.tiers(rpc_keys=["right"], backend_key="mistyped") as tiers:
        reply, health, live = tiers.http.chat(), tiers.http.get("/health"), tiers.http.get("/live")
    assert reply.refusal == (502, "backend_key", None)
    assert (health.refusal, live.status) == ((503, "backend_key", None), 200)
    assert "mistyped" not in reply.text


def test_mutual_tls_admits_only_its_own_authoritys_callers_and_can_be_probed(stack, pem, tmp_path):
    mine, other = Tls(pem.ca, pem.cert, pem.key), Certificates.make(tmp_path)
    with stack.tiers(rpc_tls=server_credentials(pem.cert, pem.key, pem.ca), backend_tls=mine) as tiers:
        assert tiers.http.chat().status == 200
        with Client(tiers.address, tls=mine) as client:
            assert client.generate("a").text
        assert (
            command("health", tiers.address, "--ca", pem.ca, "--cert", pem.cert, "--cert-key", pem.key).exit_code == 0
        )
        for flags in [], ["--ca", pem.ca], ["--ca", pem.ca, "--cert", other.cert, "--cert-key", other.key]:
            assert "is not ready" in command("health", tiers.address, *flags).output

        plain = f"127.0.0.1:{stack.run(tiers.rpc.start_health('127.0.0.1:0'))}"
        assert command("health", plain).exit_code == 0
        with grpc.insecure_channel(plain) as channel:
            call = InferenceServiceStub(channel).ListModels.future(pb.ListModelsRequest())
            assert call.code() == grpc.StatusCode.UNIMPLEMENTED


def test_the_chat_command_takes_a_key_and_certificates(stack, pem):
    theirs, mine = server_credentials(pem.cert, pem.key, pem.ca), Tls(pem.ca, pem.cert, pem.key)
    with stack.tiers(rpc_keys=["ann"], backend_key="ann", rpc_tls=theirs, backend_tls=mine) as tiers:
        words = ["chat", "--server", tiers.address, "--ca", pem.ca, "--cert", pem.cert, "--cert-key", pem.key]
        chat = partial(CliRunner().invoke, main, list(map(str, words)), input="Hi")
        assert "--api-key" in chat().stderr
        answered = chat(env={"TOKENPORT_API_KEY": "ann bob"})
    assert (answered.exit_code, bool(answered.stdout.strip())) == (0, True)


@contextmanager
def serving(stack, site):
    """What `tokenport serve` runs, with its gateway in a real process."""
    stopping, ready = asyncio.Event(), Queue()
    serve = running.serve_until(stopping, stack.catalog(), site, lambda *addresses: ready.put(addresses))
    served = asyncio.run_coroutine_threadsafe(serve, stack.loop)
    try:
        yield ready.get(timeout=WAIT)
    finally:
        stack.loop.call_soon_threadsafe(stopping.set)
        served.result(WAIT)


def test_serve_guards_both_ports_and_shows_no_key(stack, pem, monkeypatch):
    monkeypatch.setenv("TOKENPORT_BACKEND_TLS", "1")  # meant for another gateway
    tls = {"tls_cert": pem.cert, "tls_key": pem.key, "tls_client_ca": pem.ca}
    guarded = site(port=0, api_key=["secret-1", "secret-2"], max_body_size=1000, **tls)
    with serving(stack, guarded) as (model, rpc, http):

        def status(headers, body=b'{"messages": "Hi"}'):
            request = urllib.request.Request(f"https://{http}{CHAT}", body, headers)
            try:
                return urllib.request.urlopen(request, context=ssl.create_default_context(cafile=pem.ca)).status
            except urllib.error.HTTPError as error:
                return error.status

        assert (status({}), status(bearer("secret-2")), status(bearer("secret-1"), b" " * 2**22)) == (401, 200, 413)
        with Client(str(rpc), api_key="secret-1", tls=Tls(pem.ca, pem.cert, pem.key)) as client:
            assert client.models()
        with Client(str(rpc), tls=Tls(pem.ca, pem.cert, pem.key)) as client, pytest.raises(TokenportError, match="key"):
            client.models()

        shown = banner(model, rpc, http, guarded)
        lines = [" ".join(child.cmdline()) for child in psutil.Process().children() if child.status() != "zombie"]
        assert any("gateway" in line for line in lines)
        assert "secret" not in shown + "".join(lines)
        variables = os.environ | {"TOKENPORT_API_KEY": "secret-1" if os.name == "nt" else "secret-1 secret-2"}
        assert b'"choices"' in subprocess.check_output(shown.splitlines()[-1], shell=True, env=variables)


def test_a_key_file_saved_on_windows_reads_as_a_clean_one(tmp_path):
    (tmp_path / "keys").write_bytes("one\r\n\r\n two \r\n".encode("utf-8-sig"))
    assert KeyFile(str(tmp_path / "keys")).secrets == ["one", "two"]


def test_a_bad_key_or_certificate_is_one_clear_line(pem, tmp_path, stack):
    (blank := tmp_path / "blank").write_text("\n")
    (spaced := tmp_path / "spaced").write_text("my secret\n")
    (commented := tmp_path / "commented").write_text("one\n\n#staging\ntwo\n")
    other = Certificates.make(tmp_path)
    for flags, words in [
        ({"api_key_file": blank}, "holds no key"),
        ({"api_key_file": spaced}, "one key to a line"),
        ({"api_key_file": commented}, "see line 3. It takes no comments"),
        ({"api_key_file": tmp_path / "gone"}, "Cannot read"),
        ({"tls_cert": tmp_path / "gone", "tls_key": pem.key}, "Cannot read"),
        ({"tls_cert": blank, "tls_key": pem.key}, "no certificate"),
        ({"tls_cert": pem.cert, "tls_key": other.key}, "not the private key"),
        ({"tls_cert": pem.cert}, "together"),
    ]:
        result = command("gateway", "--port=0", *(f"--{name.replace('_', '-')}={file}" for name, file in flags.items()))
        assert (result.exit_code, result.output.count("\n"), words in result.output) == (1, 1, True), result.output
        assert "my secret" not in result.output
        with pytest.raises(StartupError, match=words):
            stack.run(running.serve_until(asyncio.Event(), stack.catalog(), site(**flags), print))
    assert "not empty" in command("gateway", "--port=0", "--api-key=").output


@pytest.mark.parametrize(
    ("host", "keys", "warns"),
    [("0.0.0.0", [], True), ("::", [], True), ("0.0.0.0", ["k"], False), ("localhost", [], False)],
)
def test_a_public_address_without_a_key_gets_a_warning(stack, monkeypatch, capsys, host, keys, warns):
    def open_nothing(*_):
        raise OSError(errno.EACCES, "no port is opened")

    monkeypatch.setattr(socket.socket, "bind", open_nothing)  # both tiers try this first
    output = command("gateway", "--host", host, *(f"--api-key={key}" for key in keys)).output
    with pytest.raises(StartupError, match="Cannot listen"):
        stack.run(running.serve_until(asyncio.Event(), stack.catalog(), site(host=host, api_key=keys), print))
    assert ("Warning" in output, "Warning" in capsys.readouterr().err) == (warns, warns)


def test_a_toml_file_sets_keys_and_limits_unless_a_flag_does(tmp_path, monkeypatch):
    sites = []
    monkeypatch.setattr(running, "run", lambda *_, site, **__: sites.append(site))
    top = 'api_key = ["a", "b"]\ntls_cert = "./c.pem"\nmax_queue = 5\nmax_tools = 6\nmax_body_size = "1MiB"\n'
    (tmp_path / "site.toml").write_text(top + '[models.m]\nmodel = "org/name"')
    assert command("serve", "--config", tmp_path / "site.toml", "--max-tools", 7).exit_code == 0
    (read,) = sites
    assert (read.api_key, read.max_queue, read.max_tools, read.max_body_size) == (("a", "b"), 5, 7, 2**20)
    assert os.path.normpath(read.tls_cert) == str(tmp_path / "c.pem")
