"""`tokenport chat` as a real process, on pipes and on a real terminal."""

import io
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial

import grpc
import pexpect
import psutil
import pytest

from tests.gateway.conftest import backend, module_backend  # noqa: F401
from tests.gateway.scripted import CRASH, HANG, HELLO, LENGTH, MODEL, STOP, Failure
from tests.processes import START_SECONDS
from tokenport.v1 import inference_pb2 as pb
from tokenport_cli.chat.piped import read_message

# ruff: noqa: F811 (the fixtures are imported)

CHAT = [sys.executable, "-m", "tokenport_cli", "chat"]
UP, ALT_ENTER = "\x1b[A", "\x1b\r"
ESCAPES = "a\x1b]0;title\x07b\x9b2J\rc"
needs_pty = pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")


def chat_by_default_at(address):
    """The command with another default address, since the real one may be somebody's server."""
    script = f"from tokenport_cli.main import main; main(default_map={{'chat': {{'server': {address!r}}}}})"
    return [sys.executable, "-c", script, "chat"]


@pytest.fixture
def nobody():
    with socket.socket() as held:  # bound, so that it is ours, but not listening
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def piped(command, given=b"Hi", **env):
    done = subprocess.run(command, input=given, capture_output=True, env=os.environ | env, timeout=START_SECONDS)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


@contextmanager
def terminal(command, timeout=30, **env):
    env = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"} | env
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # as at a prompt: a job in the background ignores it
    with pexpect.spawn(command[0], command[1:], env=env, encoding="utf-8", timeout=timeout, preexec_fn=heed) as screen:
        yield screen


def enter(screen, keys):
    screen.expect_exact("\x1b[?2004h")  # a prompt begins by asking for bracketed paste
    screen.send(keys)


def leave(screen):
    enter(screen, "\x04")
    screen.expect(pexpect.EOF)
    assert screen.wait() == 0


def texts(request):
    return [turn.content[0].text for turn in request.chat.messages]


@needs_pty
def test_an_image_goes_with_the_next_message_and_stays_in_the_chat(backend, tmp_path):
    (file := tmp_path / "my photo.png").write_bytes(b"pixels")
    with terminal([*CHAT, "--server", backend.address]) as screen:
        enter(screen, f"/image {tmp_path}/absent.png\r")
        screen.expect("Cannot read")
        for line in (f"/image '{file}'", "What?", "Why?"):
            enter(screen, line + "\r")
        leave(screen)
    first, _, last = backend.requests[-1].chat.messages
    assert (first.content[0].image, first.content[1].text) == (pb.Image(data=b"pixels", name=file.name), "What?")
    assert [part.text for part in last.content] == ["Why?"]


@needs_pty
def test_a_conversation_at_a_terminal(backend):
    with terminal([*CHAT, "--server", backend.address, "--system", "Be brief."]) as screen:
        backend.script = [pb.Choice(reasoning="Hm."), pb.Choice(text="The Nile"), HANG]
        enter(screen, "Rivers?\r")
        screen.expect(r"(?s)Hm\..*The Nile")
        assert backend.cancelled.empty()
        screen.sendintr()
        backend.cancelled.get(timeout=5)

        backend.script = [pb.Choice(text=ESCAPES, finish_reason=STOP)]
        enter(screen, f"{UP}{ALT_ENTER}\x1b[200~pasted\r河\x1b[201~\r")
        screen.expect_exact(r"a\x1b]0;title\x07b\x9b2Jc")
        assert texts(backend.requests[-1]) == ["Be brief.", "Rivers?", "The Nile", "Rivers?\npasted\n河"]

        backend.script = [CRASH]
        enter(screen, "unsent\x03")
        enter(screen, "/clear\r")
        enter(screen, "/etc/hosts?\r")
        screen.expect_exact("Error: The script says no.")
        assert [texts(request) for request in backend.requests[2:]] == [["Be brief.", "/etc/hosts?"]]
        leave(screen)


@needs_pty
def test_a_held_ctrl_c_stops_the_answer_and_not_the_chat(backend):
    with terminal([*CHAT, "--server", backend.address]) as screen:
        backend.script = [HELLO[0], HANG]
        enter(screen, "Hi\r")
        screen.expect_exact("Hel")
        for _ in range(200):  # as signals, so that they also come where the terminal would send a key
            screen.kill(signal.SIGINT)
            time.sleep(0.001)
        backend.script = HELLO
        enter(screen, "Again\r")
        leave(screen)
    assert texts(backend.requests[-1]) == ["Hi", "Hel", "Again"]


@needs_pty
def test_a_full_context_loses_its_older_half_but_not_to_a_message_that_cannot_fit(backend):
    too_long = Failure(reason="CONTEXT_LENGTH_EXCEEDED")
    backend.refuse = lambda request: too_long if len(texts(request)) > 7 or "huge" in texts(request) else None
    with terminal([*CHAT, "--server", backend.address]) as screen:
        for text in ("1", "2", "3", "4", "huge"):
            enter(screen, f"{text}\r")
        screen.expect_exact("Error: The script says no.")
        enter(screen, "5\r")
        screen.expect_exact("no longer sees the oldest 4 messages")
        leave(screen)
    assert texts(backend.requests[-1]) == ["3", "Hello", "4", "Hello", "5"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_piped_input_is_one_message_and_only_its_answer_is_output(backend, encoding):
    backend.script = [pb.Choice(reasoning="Hm."), pb.Choice(text=f"河{ESCAPES}", finish_reason=LENGTH)]
    command = [*chat_by_default_at(backend.address), MODEL, "--temperature=0", "--max-tokens=3"]
    outcome = piped(command, "Où?\r\nThere.\r\n".encode(encoding), PYTHONIOENCODING="ascii")
    assert outcome == (0, f"河{ESCAPES}\n", "The answer was cut off by --max-tokens.\n")
    (request,) = backend.requests
    assert (texts(request), request.model) == (["Où?\nThere."], MODEL)
    assert (request.HasField("temperature"), request.HasField("top_p")) == (True, False)


def test_a_failure_gives_one_line_and_a_status(backend, nobody):
    at_backend = [*CHAT, "--server", backend.address]
    backend.script = [HELLO[0], CRASH]
    assert piped(at_backend) == (1, "Hel\n", "Error: The script says no.\n")
    assert piped([*at_backend, "other"]) == (1, "", f"Error: The server has no model 'other'. It has: {MODEL}.\n")
    assert piped(at_backend, b" \n")[0] == 2
    assert "Give a MODEL" in piped(chat_by_default_at(nobody))[2]
    assert piped([*CHAT, MODEL, "--server", nobody])[2].startswith(f"Error: No server answers at {nobody}.")
    backend.refuse = lambda request: Failure(grpc.StatusCode.UNAUTHENTICATED, "INVALID_KEY")
    assert "refuses this key. Give its key with --api-key" in piped([*at_backend, "--api-key=wrong"])[2]


@pytest.mark.parametrize(
    ("given", "problem"),
    [(b"\xef\xbb\xbfa\xff", "see byte 4"), *(("Hi".encode(name), "zero byte") for name in ("utf-16-le", "utf-32"))],
)
def test_input_that_is_no_text_is_refused(given, problem):
    with pytest.raises(ValueError, match=problem):
        read_message(io.BytesIO(given))


@pytest.mark.skipif(sys.platform != "linux", reason="needs a shell and /dev/full")
@pytest.mark.parametrize(
    ("redirection", "status", "said"),
    [("<&-", 2, "closed"), (">&-", 2, "closed"), ("2>&-", 0, ""), (">/dev/full", 1, "space"), ("</dev/zero", 1, "MiB")],
)
def test_an_unusable_stream_gives_no_traceback(backend, redirection, status, said):
    backend.script = [pb.Choice(reasoning="Hm."), *HELLO]
    outcome = piped(["sh", "-c", f'exec "$@" {redirection}', "sh", *CHAT, "--server", backend.address])
    assert (outcome[0], said in outcome[2], "Traceback" in outcome[2]) == (status, True, False)


def test_a_model_that_cannot_chat_is_passed_over_or_refused(backend):
    at_backend = [*CHAT, "--server", backend.address]
    backend.kinds = {"vectors": pb.MODEL_KIND_EMBEDDING, "unloaded": pb.MODEL_KIND_UNSPECIFIED}
    assert piped(at_backend)[0] == 0
    assert piped([*at_backend, "vectors"])[2].startswith("Error: vectors is for embedding, and cannot chat.")
    assert [request.model for request in backend.requests] == ["unloaded"]


def test_a_real_model_answers(served):
    status, answer, _ = piped([*CHAT, "--server", served.grpc_address, "--temperature=0"], b"The capital of France?")
    assert (status, "Paris" in answer) == (0, True)


@pytest.mark.slow
def test_a_server_that_cannot_start_says_why(nobody, tmp_path):
    status, answer, error = piped([*chat_by_default_at(nobody), str(tmp_path)])
    assert (status, answer, error.count("\n")) == (1, "", 1)
    assert "config.json" in error


@pytest.fixture
def alone(nobody, tmp_path):
    """A chat at a terminal, with a model and no server."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 512, **sizes}))
    env = {"TOKENPORT_RANDOM_WEIGHTS": "1", "TOKENPORT_RUNNER": "paged", "TOKENPORT_TLS_CERT": "another server's"}
    command = [*chat_by_default_at(nobody), str(tmp_path), "--max-tokens=2", "--seed=1"]
    with terminal(command, START_SECONDS, **env) as screen:
        yield screen


def server_and_engine(screen):
    while len(family := psutil.Process(screen.pid).children(recursive=True)) < 2:
        assert screen.isalive()
        time.sleep(0.05)
    return family


def still_running(family, timeout):
    return [each for each in psutil.wait_procs(family, timeout)[1] if each.status() != psutil.STATUS_ZOMBIE]


@needs_pty
@pytest.mark.slow
def test_it_starts_its_own_server_which_ends_with_it(alone):
    alone.expect_exact("/clear starts again")
    assert alone.before.count("\n") == 1  # that it is starting, and nothing of the server's
    family = server_and_engine(alone)
    assert os.getsid(alone.pid) not in {os.getsid(member.pid) for member in family}  # out of Ctrl-C's reach
    enter(alone, "Hi\r")
    alone.expect_exact("cut off by --max-tokens")
    leave(alone)
    assert not still_running(family, timeout=0)


@needs_pty
@pytest.mark.slow
@pytest.mark.parametrize(("ending", "status"), [("SIGINT", 130), ("SIGKILL", None)])
def test_a_chat_that_ends_while_its_server_starts_leaves_nothing(alone, ending, status):
    family = server_and_engine(alone)
    alone.kill(getattr(signal, ending))
    alone.expect(pexpect.EOF)
    assert (alone.wait(), "Traceback" in alone.before) == (status, False)
    assert not still_running(family, timeout=60)
