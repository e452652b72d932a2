import json
import sys
import threading
import tracemalloc
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from click.testing import CliRunner

from tests.gateway.scripted import CRASH, HANG, HELLO, MODEL, Failure, running_backend, running_gateway
from tests.processes import SMALL_MODEL, Command
from tokenport_cli.batch import batch
from tokenport_cli.batch.files import open_results, read_rows
from tokenport_cli.model_settings import model_options
from tokenport_cli.serve import serve

BUSY = Failure(grpc.StatusCode.RESOURCE_EXHAUSTED, "QUEUE_FULL")


@pytest.fixture(scope="module")
def servers():
    with running_backend() as backend, running_gateway(backend.address) as api:
        yield backend, api.url


@pytest.fixture
def backend(servers):
    servers[0].reset()
    return servers[0]


def row(name, **fields):
    body = {"model": MODEL, "messages": [{"role": "user", "content": name}], "max_tokens": 4}
    return json.dumps(
        {"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body} | fields, ensure_ascii=False
    )


def asked(request):
    return request.chat.messages[0].content[0].text


def results_in(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture
def run(servers, backend, tmp_path):
    def run(text, *flags, url=servers[1], encoding="utf-8"):
        (tmp_path / "in.jsonl").write_bytes(text if isinstance(text, bytes) else text.encode(encoding))
        return CliRunner().invoke(
            batch, [str(tmp_path / "in.jsonl"), "--output", str(run.output), "--url", url, *flags]
        )

    run.output = tmp_path / "out.jsonl"
    return run


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n"), ("utf-16", "\r\n")])
def test_a_file_is_answered_however_it_was_saved(run, backend, encoding, ending):
    names = ["a", "é\u2028二"]
    assert run(ending + ending.join(map(row, names)), encoding=encoding).exit_code == 0
    results = results_in(run.output)
    assert sorted(each["custom_id"] for each in results) == sorted(map(asked, backend.requests)) == names
    for each in results:
        assert (each["error"], each["response"]["status_code"]) == (None, 200)
        assert each["response"]["body"]["choices"][0]["message"]["content"] == "Hello"
        assert each["response"]["request_id"]


def test_a_bad_row_gets_an_error_row_once_and_the_rest_go_on(run, backend):
    bad = [
        "{",
        "[1]",
        row(None),
        row("a"),
        row("b", url="http://elsewhere/v1/x"),
        row("c", body=3),
        row("d", method="GET"),
    ]
    text = "\n".join([row("a"), *bad, row("e", body={"messages": 3})]).encode() + b'\n{"custom_id": "\xe9"}'
    for _ in range(2):
        assert "has 10 results, of which 9 are errors" in run(text).stderr
    results = results_in(run.output)
    errors = sorted(each["error"]["message"] for each in results if each["error"])
    causes = ["UTF-8", "not JSON", "not a JSON object", "no custom_id", "earlier row", "its url", "its body", "POST"]
    for line, cause, error in zip([10, *range(2, 9)], causes, errors, strict=True):
        assert error.startswith(f"Line {line} ")
        assert cause in error
    assert {e["custom_id"]: e["response"]["status_code"] for e in results if e["response"]} == {"a": 200, "e": 400}
    assert len(backend.requests) == 1


def test_a_busy_server_is_asked_again_and_a_lasting_fault_is_a_result(run, backend):
    tries = Counter()

    def refuse(request):
        tries[name := asked(request)] += 1
        return CRASH if name == "broken" else BUSY if name == "busy" and tries[name] == 1 else None

    backend.refuse = refuse
    assert run("\n".join(map(row, ["busy", "broken"]))).exit_code == 0
    assert {e["custom_id"]: e["response"]["status_code"] for e in results_in(run.output)} == {
        "busy": 200,
        "broken": 500,
    }
    assert tries == {"busy": 2, "broken": 3}


def test_after_a_kill_no_row_is_repeated_or_lost(run, servers, backend, tmp_path):
    text, stuck = "\n".join(row(f"r{number}") for number in range(30)), threading.Event()

    def hang_from_the_tenth(request):
        if asked(request) == "r10":
            backend.script = [HANG]
            stuck.set()

    backend.refuse = hang_from_the_tenth
    (tmp_path / "in.jsonl").write_text(text)
    with Command(
        "batch", tmp_path / "in.jsonl", "--output", run.output, "--url", servers[1], "--concurrency=1"
    ) as first:
        assert stuck.wait(60)
        assert "Another batch" in run(text).stderr
        first.process.kill()
    assert len(results_in(run.output)) == 10
    run.output.write_bytes(run.output.read_bytes()[:-20])  # as if the kill had come in the middle of a write
    backend.reset()
    assert backend.script == HELLO
    assert run(text).exit_code == 0
    assert sorted(map(asked, backend.requests)) == sorted(f"r{number}" for number in range(9, 30))
    assert sorted(each["custom_id"] for each in results_in(run.output)) == sorted(f"r{number}" for number in range(30))


def test_a_server_that_cannot_answer_leaves_the_rows_for_the_next_run(run, servers, backend):
    assert "has no /v1/models" in run(row("a"), url=servers[1] + "/wrong").stderr
    backend.refuse = lambda _: Failure(grpc.StatusCode.UNAVAILABLE, "SHUTTING_DOWN")
    result = run(row("a"), "--patience=0.01")
    assert (result.exit_code, results_in(run.output)) == (1, [])
    assert "Run this again" in result.stderr


def test_a_row_whose_model_sleeps_is_left_for_the_next_run_and_the_rest_go_on(run, backend):
    asleep, text = Failure(grpc.StatusCode.FAILED_PRECONDITION, "MODEL_ASLEEP"), "\n".join(map(row, "abc"))
    backend.refuse = lambda request: asleep if asked(request) == "a" else None
    result = run(text, "--patience=0.01", "--concurrency=1")
    assert (result.exit_code, [each["custom_id"] for each in results_in(run.output)]) == (1, ["b", "c"])
    assert "no answer to 1 of the rows" in result.stderr
    assert "model_asleep" in result.stderr
    backend.reset()
    assert (run(text).exit_code, list(map(asked, backend.requests))) == (0, ["a"])


def test_rows_do_not_each_wait_for_a_model_that_sleeps(run, backend):
    asleep = Failure(grpc.StatusCode.FAILED_PRECONDITION, "MODEL_ASLEEP")
    backend.refuse = lambda request: None if asked(request) == "c" else asleep
    result = run("\n".join(map(row, "abcd")), "--patience=0.01", "--concurrency=1")
    assert "no answer to 3 of the rows" in result.stderr
    assert "".join(map(asked, backend.requests)) == "aabcdd"


def test_a_mistyped_model_flag_leaves_the_rows_for_the_next_run(run, backend):
    backend.refuse = lambda r: Failure(grpc.StatusCode.NOT_FOUND, "MODEL_NOT_FOUND") if r.model != MODEL else None
    assert "refuses --model" in run(row("a"), "--model=typo").stderr
    assert run(row("a") + "\n" + row("b", body={"model": "typo", "messages": "Hi"})).exit_code == 0
    assert {e["custom_id"]: e["response"]["status_code"] for e in results_in(run.output)} == {"a": 200, "b": 404}


@pytest.mark.parametrize(("status", "words"), [(301, "redirects to"), (403, "refuses this caller")])
def test_so_does_an_address_that_would_refuse_every_row(run, servers, status, words):
    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("Location", servers[1] + self.path)
            self.end_headers()

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        result = run(row("a"), url=f"http://127.0.0.1:{proxy.server_port}")
        proxy.shutdown()
    assert (words in result.stderr, results_in(run.output)) == (True, [])


@pytest.mark.parametrize("name", ["model", "model.gguf"])
def test_a_model_that_is_started_from_a_path_answers_to_that_path(servers, backend, tmp_path, monkeypatch, name):
    served = []

    @contextmanager
    def own_server(_, model, flags):
        given = serve.make_context("serve", [*flags, "--", model]).params
        served.append(model_options(given["model"], given["name"]).name)
        yield servers[1], "key"

    monkeypatch.setattr(sys.modules["tokenport_cli.batch"], "own_server", own_server)
    (tmp_path / "model").mkdir()
    (file := tmp_path / "in.jsonl").write_text(row("a"))
    CliRunner().invoke(batch, [str(file), "--output", str(tmp_path / "out.jsonl"), "--model", str(tmp_path / name)])
    assert [request.model for request in backend.requests] == served == [str(tmp_path / name)]


@pytest.mark.parametrize("held", [row("a"), "notes", "notes\n"])
def test_a_file_that_holds_something_else_is_not_written_to(run, held):
    run.output.write_text(held)
    assert "is not a batch's result" in run(row("a")).stderr
    assert run.output.read_text() == held


def test_only_the_ids_stay_in_memory(tmp_path):
    count, long = 2000, {"prompt": "x" * 4000}
    (tmp_path / "in.jsonl").write_text("\n".join(row(f"r{number}", body=long) for number in range(count)))
    tracemalloc.start()
    for _ in range(2):
        with open_results(tmp_path / "out.jsonl") as results:
            for each in read_rows(tmp_path / "in.jsonl"):
                if each.id not in results.done:
                    results.add_response(each, 200, None, long)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(results.done) == count
    assert peak < 600 * count


@pytest.mark.slow
def test_it_starts_the_model_that_the_rows_name(tmp_path):
    body = {"model": SMALL_MODEL, "prompt": "The capital of France is", "max_tokens": 1, "temperature": 0}
    (tmp_path / "in.jsonl").write_text(row("a", url="/v1/completions", body=body))
    with Command(
        "batch", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl", "--", "--context-length=64"
    ) as run:
        assert run.wait(300) == 0, run.output
    assert results_in(tmp_path / "out.jsonl")[0]["response"]["body"]["choices"][0]["text"] == " Paris"
