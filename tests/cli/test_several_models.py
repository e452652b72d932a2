"""A real `tokenport serve --config`, on tiny models with random weights."""

import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc
import openai
import psutil
import pytest

from tests.processes import Command
from tests.rpc.calls import details
from tokenport import Client, ModelNotFoundError
from tokenport.v1 import inference_pb2 as pb
from tokenport.v1.inference_pb2_grpc import InferenceServiceStub

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the SDK's word on completions

STAND_IN = Path(__file__).parents[1] / "replicas" / "stand_in"
KEY = "an-admin-key"
ADMIN = [("authorization", f"Bearer {KEY}")]
CONFIG = """
default = "a"
[models.broken]
model = "./cut short"
[models.a]
model = "modèle a"
context_length = 256
[models.b]
model = "modèle b"
"""


@contextmanager
def hosting(folder, *flags, env=None):
    for name, layers in (("modèle a", 1), ("modèle b", 2)):
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": layers, "num_attention_heads": 2}
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(
            json.dumps({"model_type": "llama", "vocab_size": 16_000 * layers, **sizes})
        )
    (folder / "cut short").mkdir()
    (folder / "cut short" / "config.json").write_text("{")
    (folder / "models.toml").write_text(CONFIG, encoding="utf-8")
    shared = ("--random-weights", "--runner", "paged", "--threads", 1, "--port", 0, "--grpc-port", 0)
    with Command("serve", "--config", folder / "models.toml", *shared, *flags, env=env) as command:
        url = command.expect(r"OpenAI API +(\S+)\n")[1]
        with openai.OpenAI(base_url=url, api_key="a-callers-key", max_retries=0) as sdk:
            yield command, sdk, command.expect(r"gRPC +(\S+:\d+)")[1]


def states(sdk):
    return {model.id: model.state for model in sdk.models.list()}


def refusal(call, request, metadata=()):
    error = call.future(request, metadata=metadata).exception()
    return error.code(), details(error)[0]


def test_a_day_in_the_life_of_a_server_with_several_models(tmp_path):
    log = tmp_path / "requests.jsonl"
    with (
        hosting(tmp_path, "--admin-key", KEY, "--request-log", log) as (command, sdk, address),
        grpc.insecure_channel(address) as channel,
        Client(address) as client,
    ):
        stub = InferenceServiceStub(channel)
        assert list(states(sdk).items()) == [("a", "unloaded"), ("broken", "unloaded"), ("b", "unloaded")]

        for unlisted in (str(tmp_path / "modèle b"), "distilbert/distilgpt2"):
            with pytest.raises(ModelNotFoundError):
                client.generate("x", model=unlisted)
        with pytest.raises(openai.InternalServerError, match=r"'broken' could not be loaded.*Cannot read") as caught:
            sdk.completions.create(model="broken", prompt="x")
        assert (caught.value.code, tmp_path.name in str(caught.value)) == ("model_load_failed", False)
        command.expect("broken could not be loaded.*cut short")

        reply = sdk.completions.create(model="", prompt="private words", max_tokens=3, extra_body={"ignore_eos": True})
        assert (reply.model, sdk.models.retrieve("a").max_model_len) == ("a", 256)
        assert states(sdk) == {"a": "loaded", "broken": "failed", "b": "unloaded"}

        for metadata in ((), [("authorization", "Bearer wrong")], [("authorization", KEY)]):
            assert refusal(stub.UnloadModel, pb.UnloadModelRequest(), metadata)[0] == grpc.StatusCode.UNAUTHENTICATED
            assert refusal(stub.LoadModel, pb.LoadModelRequest(), metadata)[0] == grpc.StatusCode.UNAUTHENTICATED
        assert refusal(stub.LoadModel, pb.LoadModelRequest(model="org/name"), ADMIN)[1] == "MODEL_NOT_FOUND"
        assert stub.LoadModel(pb.LoadModelRequest(), metadata=ADMIN).model.state == pb.MODEL_STATE_LOADED
        assert stub.UnloadModel(pb.UnloadModelRequest(), metadata=ADMIN).model.state == pb.MODEL_STATE_UNLOADED
        assert ["gateway" in child.cmdline() for child in command.children()] == [True]

        root = str(sdk.base_url).removesuffix("/v1/")
        with pytest.raises(openai.AuthenticationError):
            sdk.post(f"{root}/shutdown", cast_to=object)
        sdk.with_options(api_key=KEY).post(f"{root}/shutdown", cast_to=object)
        assert command.wait() == 0

    text = log.read_text()
    assert not [secret for secret in (KEY, "a-callers-key", "private words") if secret in text + command.output]
    lines = [json.loads(line) for line in text.splitlines()]
    assert [line["status"] for line in lines[:4]] == ["MODEL_NOT_FOUND", "MODEL_NOT_FOUND", "MODEL_LOAD_FAILED", "OK"]
    line = lines[3]
    assert (f"cmpl-{line['request_id']}", line["model"], line["finish_reasons"]) == (reply.id, "a", ["length"])
    assert (line["parameters"]["max_tokens"], line["usage"]["completion_tokens"]) == (3, 3)
    assert 0 < line["timings"]["first_token_ms"] <= line["timings"]["total_ms"]


@pytest.mark.slow
@pytest.mark.parametrize(("swaps", "torch"), [(20, False), (2, True)])
def test_swaps_under_load_fail_no_request_and_memory_returns(tmp_path, swaps, torch):
    """Importing torch is nearly all of a swap's time, so the twenty are between processes with a stand-in for it."""
    stand_in = {"PYTHONPATH": str(STAND_IN), "STAND_IN_FAULT": str(tmp_path / "no fault")}
    env = None if torch else os.environ | stand_in
    with hosting(tmp_path, "--max-loaded", 1, "--idle-unload", 2, env=env) as (command, sdk, _):

        def ask(model):
            options = {"prompt": "abc", "max_tokens": 8, "seed": 1, "extra_body": {"ignore_eos": True}}
            chunks = list(sdk.completions.create(model=model, stream=True, temperature=0, **options))
            assert (chunks[-1].model, chunks[-1].choices[0].finish_reason) == (model, "length")
            return "".join(chunk.choices[0].text for chunk in chunks)

        def level():
            while states(sdk) != {"a": "unloaded", "broken": "unloaded", "b": "unloaded"}:
                time.sleep(0.2)
            family = [psutil.Process(command.process.pid), *command.children()]
            return len(family), sum(member.memory_info().rss for member in family)

        expected = {model: ask(model) for model in "ab"}
        assert expected["a"] != expected["b"]
        processes, memory = level()
        failed = threading.Event()

        def keep_asking(model):
            count = 0
            try:
                while command.output.count("Loaded ") < 2 + 1 + swaps and not failed.is_set():
                    assert ask(model) == expected[model]
                    count += 1
            except BaseException:
                failed.set()
                raise
            return count

        with ThreadPoolExecutor(8) as callers:
            counts = list(callers.map(keep_asking, "abababab"))
        assert min(counts) >= max(swaps // 4, 1)
        processes_after, memory_after = level()
        print(f"{sum(counts)} requests; memory {memory / 1e6:.0f} MB before, {memory_after / 1e6:.0f} MB after")
        assert processes_after == processes
        assert memory_after < memory * 1.2
        if torch:
            return

        ask("a")
        next(child for child in command.children() if "gateway" not in child.cmdline()).kill()
        command.expect("engine of a has stopped")
        assert ask("a") == expected["a"]


@pytest.mark.parametrize(
    "line", ['model = "./modle"', 'model = "modle.gguf"', 'model = "."\nadapter = { a = "./modle" }']
)
def test_a_mistyped_path_stops_the_start(tmp_path, line):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "models.toml").write_text(f'[models.a]\nmodel = "."\n[models.b]\n{line}')
    with Command("model-server", "--config", tmp_path / "models.toml", "--port", 0, "--health-port", 0) as command:
        assert command.wait() == 1
    assert "In [models.b]" in command.output
    assert "modle" in command.output
    assert "Health on" not in command.output
