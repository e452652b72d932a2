"""Bad images and fetched ones, through both tiers. Every address is that of a server which the test has started."""

import threading
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from tests.guard.stack import Backend, Stack
from tests.images.pictures import data_url, drawn, saved
from tokenport import Client, Image, InvalidRequestError
from tokenport_server.limits import RequestLimits

FILE = saved(drawn())


@contextmanager
def web_server():
    asked, ended = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            route, _, target = self.path.partition("?")
            self.send_response({"/to": 302, "/loop": 307, "/gone": 404}.get(route, 200))
            self.send_header("Location", target or "/loop")
            self.end_headers()
            if route == "/slow":
                ended.wait()
            else:
                self.wfile.write(FILE * (40 if route == "/large" else 1))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield SimpleNamespace(host=f"127.0.0.1:{server.server_port}", asked=asked)
        ended.set()
        server.shutdown()


@pytest.fixture(scope="module")
def hosts():
    with web_server() as allowed, web_server() as other:
        yield allowed, other


@pytest.fixture(scope="module")
def stack(text_layer):
    stack = Stack()
    stack.text_only, stack.backend = stack.model, Backend(None)
    stack.model = replace(text_layer("qwen3_vl"), backend=stack.backend)
    return stack


@pytest.fixture(scope="module")
def tiers(stack, hosts):
    sizes = {"max_images": 30, "max_image_pixels": 100_000, "max_fetched_size": 10 * len(FILE)}
    with stack.tiers(rpc_limits=RequestLimits(image_host=[hosts[0].host], image_fetch_seconds=0.5, **sizes)) as tiers:
        yield tiers


def ask(tiers, *urls):
    parts = [{"type": "text", "text": "See"}, *({"type": "image_url", "image_url": {"url": url}} for url in urls)]
    return tiers.http.post("/v1/chat/completions", messages=[{"role": "user", "content": parts}])


def assert_refused(reply, words, index=1):
    name, error = f"messages[0].content[{index}]", reply.json["error"]
    assert (reply.status, error["param"]) == (400, name)
    assert error["message"].startswith(f"Could not process image {name}: ")
    assert words in error["message"]


@pytest.mark.parametrize(
    ("file", "words"),
    [
        (b"Not found", "not a PNG"),
        (FILE[:-400], "cut short"),
        (saved(drawn(400, 300)), "400 by 300 pixels"),
        (saved(drawn(900, 2)), "too narrow"),
    ],
    ids=range(4),
)
def test_a_bad_image_is_refused_by_its_place(tiers, file, words):
    assert_refused(ask(tiers, data_url(FILE), data_url(file)), words, index=2)


def test_too_many_images_and_too_many_tokens_are_refused_before_any_is_decoded(tiers):
    cut_short = data_url(FILE[:-400])
    assert_refused(ask(tiers, *31 * [cut_short]), "the limit is 30", index=31)
    assert ask(tiers, *30 * [cut_short]).refusal == (400, "context_length_exceeded", "messages")


def test_usage_and_the_token_counts_include_an_images_tokens(tiers):
    plain, reply = ask(tiers).json, ask(tiers, data_url(FILE)).json
    assert reply["usage"]["prompt_tokens"] == plain["usage"]["prompt_tokens"] + 4 * 6 + 2
    with Client(tiers.address) as client:
        assert (
            len(client.tokenize([{"role": "user", "content": ["See", Image(FILE)]}])) == reply["usage"]["prompt_tokens"]
        )
        assert client.models()[0].takes_images


def test_an_allowed_host_is_fetched_from_and_may_redirect_to_itself(tiers, hosts):
    for path in ("a.png", "to?/b.png"):
        assert ask(tiers, f"http://{hosts[0].host}/{path}").json["usage"] == ask(tiers, data_url(FILE)).json["usage"]
    assert "/b.png" in hosts[0].asked


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("http://{other}/a.png", "--image-host"),
        ("http://{allowed}@{other}/a.png", "--image-host"),
        ("http://{allowed}/to?http://{other}/a.png", "redirects to a host"),
        ("http://{allowed}/to?//{other}/a.png", "redirects to a host"),
        ("http://{allowed}/to?file://{file}", "redirects to a host"),
        ("http://{allowed}/loop", "redirects more than"),
        ("http://{allowed}/gone", "404"),
        ("http://{allowed}/large", "--max-fetched-size"),
        ("http://{allowed}/slow", "--image-fetch-seconds"),
        pytest.param("QUJD" * 5000, "Base64 goes in a data: URL", id="bare base64"),
        ("file://{file}", "opens no files"),
        ("{file}", "opens no files"),
    ],
)
def test_fetching_stays_within_its_hosts_and_limits(tiers, hosts, tmp_path, url, words):
    (file := tmp_path / "a.png").write_bytes(FILE)
    assert_refused(ask(tiers, url.format(allowed=hosts[0].host, other=hosts[1].host, file=file)), words)
    assert not hosts[1].asked


def test_nothing_is_fetched_by_default(stack, hosts):
    with stack.tiers() as tiers:
        assert_refused(ask(tiers, f"http://{hosts[1].host}/a.png"), "--image-host")
    assert not hosts[1].asked


def test_a_model_without_a_tower_refuses_in_the_words_that_agents_know(stack, monkeypatch):
    monkeypatch.setattr(stack, "model", stack.text_only)
    result = {
        "type": "function_call_output",
        "call_id": "c",
        "output": [{"type": "input_image", "image_url": data_url(FILE)}],
    }
    with stack.tiers() as tiers, Client(tiers.address) as client:
        assert_refused(ask(tiers, data_url(FILE)), "reads only text")
        with pytest.raises(InvalidRequestError, match=r"^Could not process image a\.png: ") as raised:
            client.chat([{"role": "user", "content": [Image(FILE, name="a.png")]}])
        assert (raised.value.reason, raised.value.field) == ("UNSUPPORTED", "chat.messages[0].content[0]")
        assert tiers.http.post("/v1/responses", input=[{"role": "user", "content": "Hi"}, result]).status == 200
    prompt = stack.model.detokenize(stack.model.backend.streams.get().request.prompt)
    assert "Could not process image: this model reads only text." in prompt
