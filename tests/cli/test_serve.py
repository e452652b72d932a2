import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.processes import SMALL_MODEL, Command, serve
from tokenport.v1 import inference_pb2 as pb
from tokenport.v1.inference_pb2_grpc import InferenceServiceStub
from tokenport_cli.values import byte_size

posix_only = pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals or quoting")


@pytest.fixture
def bare_config(tmp_path):
    folder = tmp_path / "tiny modèle"
    folder.mkdir()
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = {"model_type": "llama", "vocab_size": 512, "max_position_embeddings": 32768, **sizes}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def failure(*arguments, **variables):
    with Command(*arguments, env={**os.environ, **variables}) as command:
        assert command.wait() == 1
    progress = ("INFO: Checking the model", "INFO: Loading the weights")
    (line,) = [line for line in command.output.splitlines() if not line.startswith(progress)]
    return line


def survivors(processes):
    _, alive = psutil.wait_procs(processes, timeout=10)
    return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


@posix_only
def test_the_banner_describes_the_model_and_its_curl_line_works(served):
    for label in (
        "Device",
        "Dtype",
        "Runner +fused",
        "Context +8,192",
        "KV cache",
        "Tool calls +the server's general",
        "Sampling +temperature 1.0",
    ):
        assert re.search(f"^{label}", served.command.output, re.MULTILINE)
    assert f"Playground  {served.url}/\n" in served.command.output
    line = served.command.expect("curl .*")[0]
    reply = json.loads(subprocess.run(shlex.split(line), capture_output=True, check=True).stdout)
    assert reply["choices"][0]["message"]["content"]


def test_the_server_process_imports_no_torch():
    script = f"""
import sys
import tokenport_cli.running
from tokenport_server.catalog import load_model as loading
tokenizer = loading.load_tokenizer(loading.locate("{SMALL_MODEL}", need="tokenizer"), {{}})
loading.ChatTemplate(tokenizer.templates, tokenizer)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(("text", "size"), [("2GB", 2 * 10**9), ("1.5 gib", 3 * 2**29), ("64M", 64 * 10**6), ("9", 9)])
def test_sizes_take_units(text, size):
    assert byte_size(text) == size


@pytest.mark.parametrize("text", ["", "0", "-1GB", "2 bananas"])
def test_other_sizes_are_refused(text):
    with pytest.raises(ValueError, match="such as 2GB"):
        byte_size(text)


def test_a_wrong_model_name_is_one_line():
    line = failure("serve", "no/such-model", "--port", 0, "--grpc-port", 0, HF_HUB_OFFLINE="1")
    assert "'no/such-model' is not a folder" in line


@pytest.mark.parametrize(("taken", "free"), [("--port", "TOKENPORT_GRPC_PORT"), ("--grpc-port", "TOKENPORT_PORT")])
def test_a_taken_port_is_found_before_the_model(taken, free):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        line = failure("serve", "./absent", taken, port, **{free: "0"})
    assert f"127.0.0.1:{port}" in line
    assert f"another {taken}" in line


def test_too_little_memory_is_one_line(bare_config):
    line = failure("model-server", bare_config, "--port", 0, "--random-weights", "--kv-cache-size", "1000TB")
    assert "memory" in line


@posix_only
@pytest.mark.parametrize(("ending", "status"), [("SIGINT", 0), ("SIGTERM", 0), ("SIGKILL", -9)])
def test_no_child_outlives_a_server_that_is_still_loading(bare_config, ending, status):
    with Command("serve", bare_config, "--random-weights", "--port", 0, "--grpc-port", 0) as command:
        while len(children := command.children()) < 2:
            with pytest.raises(subprocess.TimeoutExpired):
                command.process.wait(0.05)
        command.process.send_signal(getattr(signal, ending))
        assert (command.wait(), survivors(children)) == (status, [])
    assert "Traceback" not in command.output


def test_a_lost_engine_ends_calls_and_the_gateway_dies_with_the_server(bare_config):
    flags = ("--random-weights", "--runner", "per-sequence")
    with serve(bare_config, *flags) as served, grpc.insecure_channel(served.grpc_address) as channel:
        assert served.model == "tiny modèle"
        call = InferenceServiceStub(channel).GenerateStream(pb.GenerateRequest(prompt="a", max_tokens=30_000))
        assert next(call).accepted.model == served.model
        assert next(call).delta.text
        children = served.command.children()
        next(child for child in children if "gateway" not in child.cmdline()).kill()
        with pytest.raises(grpc.RpcError) as caught:
            list(call)
        assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
        served.command.expect("engine .* has stopped")
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health_pb2.HealthCheckResponse.NOT_SERVING
        served.command.process.kill()
        assert survivors(children) == []
