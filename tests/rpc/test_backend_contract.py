"""What the server asks of a backend, and what callers see when it fails. The backend here is scripted."""

import asyncio
import json
import shutil
import threading
from queue import Queue

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.processes import SMALL_MODEL
from tests.rpc.calls import chat, details
from tokenport.v1 import inference_pb2 as pb
from tokenport.v1.inference_pb2_grpc import InferenceServiceStub
from tokenport_server.catalog.catalog import Catalog
from tokenport_server.catalog.load_model import load_model
from tokenport_server.catalog.residency import Limits
from tokenport_server.engine.messages import TokenMade
from tokenport_server.files.locating import locate
from tokenport_server.options import EngineInfo, EngineOptions, ModelOptions
from tokenport_server.rpc.server import RpcServer

WAIT = 20


class ScriptedStream:
    def __init__(self, request):
        self.request = request
        self.script = asyncio.Queue()
        self.stopped = Queue()
        self.closed = threading.Event()
        self.stop, self.close = self.stopped.put, self.closed.set

    async def read(self):
        step = await self.script.get()
        if isinstance(step, Exception):
            raise step
        return step


class ScriptedBackend:
    def __init__(self, options):
        self.streams = Queue()

    async def start(self):
        pass

    async def ready(self, vocabulary):
        sizes = {"context_length": 300, "vocab_size": 49200, "kv_cache_tokens": 300, "kv_cache_bytes": 1}
        return EngineInfo(device="cpu", dtype="float32", runner="paged", **sizes)

    def generate(self, request):
        self.streams.put(stream := ScriptedStream(request))
        return stream

    async def lost(self):
        await asyncio.Future()

    async def close(self):
        pass


@pytest.fixture(scope="module")
def run():
    """Runs a coroutine on the server's loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    yield lambda coroutine: asyncio.run_coroutine_threadsafe(coroutine, loop).result(WAIT)
    loop.call_soon_threadsafe(loop.stop)


@pytest.fixture(scope="module")
def model(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(locate(SMALL_MODEL, need="tokenizer") / name, folder)
    defaults = {"temperature": 0.6, "top_p": 0.9, "eos_token_id": [7, 8]}
    (folder / "generation_config.json").write_text(json.dumps(defaults), encoding="utf-8-sig")
    template = "{% for m in messages %}{{ m.content }}<|endoftext|>\r\n{% endfor %}"
    (folder / "mine.txt").write_bytes(template.encode("utf-8-sig"))
    options = ModelOptions(name="m", engine=EngineOptions(path=str(folder)), chat_template=str(folder / "mine.txt"))
    return run(load_model(options, ScriptedBackend))


@pytest.fixture
def loading(run, model):
    catalog = Catalog({"m": lambda: asyncio.sleep(0, model)}, Limits(), preload=True)

    async def start():
        server = RpcServer(catalog)
        return server, await server.start("127.0.0.1:0")

    server, port = run(start())
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        yield catalog, channel
    run(catalog.close())
    run(server.stop())


@pytest.fixture
def stub(run, loading, model):
    catalog, channel = loading
    run(catalog.start())
    return InferenceServiceStub(channel)


@pytest.fixture
def begin(stub, model):
    def begin(**fields):
        call = stub.GenerateStream(pb.GenerateRequest(**fields), timeout=WAIT)
        assert next(call).HasField("accepted")
        return call, model.backend.streams.get(timeout=WAIT)

    return begin


def test_health_and_calls_wait_for_the_model(run, loading, model):
    catalog, channel = loading

    def health():
        requests = [health_pb2.HealthCheckRequest(service=name) for name in ("", "tokenport.v1.InferenceService")]
        return {health_pb2_grpc.HealthStub(channel).Check(request).status for request in requests}

    assert health() == {health_pb2.HealthCheckResponse.NOT_SERVING}
    error = InferenceServiceStub(channel).Generate.future(pb.GenerateRequest(prompt="a")).exception()
    assert (error.code(), details(error)) == (grpc.StatusCode.UNAVAILABLE, ("UNAVAILABLE", None))
    run(catalog.start())
    assert health() == {health_pb2.HealthCheckResponse.SERVING}


def test_absent_values_come_from_the_checkpoint(begin):
    request = begin(prompt="a", top_p=1)[1].request
    assert (request.sampling.temperature, request.sampling.top_p, request.max_tokens) == (0.6, 1, 299)


def test_every_end_token_of_model_tokenizer_and_template_counts(begin):
    assert begin(prompt="a", stop_token_ids=[9])[1].request.stop_tokens == {0, 2, 7, 8, 9}
    assert begin(prompt="a", stop_token_ids=[9], ignore_eos=True)[1].request.stop_tokens == {9}


def test_a_template_saved_on_windows_reads_as_a_clean_one(begin, model):
    assert model.detokenize(begin(chat=chat("a"))[1].request.prompt) == "a<|endoftext|>\n"


def test_max_tokens_is_what_the_context_has_left(begin):
    assert begin(chat=chat("a"))[1].request.max_tokens == 297
    lowered = begin(token_ids={"ids": [5] * 290}, max_tokens=4096, min_tokens=50)[1].request
    assert (lowered.max_tokens, lowered.min_tokens) == (10, 10)


def test_a_stop_string_ends_its_choice_in_the_backend(begin, run, model):
    call, stream = begin(prompt="a", n=2, stop=["two"])
    run(stream.script.put([TokenMade(1, token) for token in model.tokenize("one two three")]))
    assert next(call).delta.text == "one "
    assert stream.stopped.get(timeout=WAIT) == 1
    assert not stream.closed.is_set()


def test_cancelling_a_stream_closes_it(begin):
    call, stream = begin(prompt="a")
    call.cancel()
    assert stream.closed.wait(WAIT)


@pytest.mark.parametrize("how", ["cancel", "deadline"])
def test_an_abandoned_unary_call_is_closed(stub, model, how):
    call = stub.Generate.future(pb.GenerateRequest(prompt="a"), timeout=1 if how == "deadline" else None)
    stream = model.backend.streams.get(timeout=WAIT)
    if how == "cancel":
        call.cancel()
    assert stream.closed.wait(WAIT)


@pytest.mark.parametrize("step", [OSError("/secret/path"), [TokenMade(0, None, finish="error", error="/secret/path")]])
def test_a_failure_is_logged_and_not_shown(begin, run, step, caplog):
    call, stream = begin(prompt="a")
    run(stream.script.put(step))
    with pytest.raises(grpc.RpcError) as caught:
        next(call)
    assert (caught.value.code(), details(caught.value)[0]) == (grpc.StatusCode.INTERNAL, "INTERNAL")
    assert "secret" not in caught.value.details()
    assert "/secret/path" in caplog.text
    assert stream.closed.is_set()
