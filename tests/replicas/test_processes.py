"""Draining and restarting, with the real commands over a stand-in for the model."""

import os
from pathlib import Path

import grpc
import openai
import pytest

from tests.gateway.scripted import Http
from tests.processes import serve
from tests.replicas.cluster import Cluster, is_serving, start_gateway
from tests.waiting import wait_until
from tokenport.v1 import inference_pb2 as pb
from tokenport.v1.inference_pb2_grpc import InferenceServiceStub

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals")


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    fault = tmp_path_factory.mktemp("fault") / "fault"
    return os.environ | {"PYTHONPATH": str(Path(__file__).parent / "stand_in"), "STAND_IN_FAULT": str(fault)}


@pytest.fixture(scope="module")
def cluster(checkpoint, env):
    with Cluster(checkpoint, "--step-timeout", 2, tokens=90, env=env) as cluster:
        cluster.start()
        yield cluster


def begin(api, tokens):
    client = openai.OpenAI(base_url=f"{api.url}/v1", api_key="none", max_retries=0)
    lengths = {"min_tokens": tokens, "max_tokens": tokens}
    stream = client.chat.completions.create(model="", messages="Hi", stream=True, extra_body=lengths)
    next(stream)
    return stream


@pytest.mark.parametrize("fault", ["break", pytest.param("hang", marks=pytest.mark.slow)])
def test_an_engine_that_fails_every_step_or_hangs_is_restarted(cluster, env, fault):
    def strike():
        draft = Path(env["STAND_IN_FAULT"] + ".draft")
        draft.write_text(fault)
        draft.rename(env["STAND_IN_FAULT"])
        wait_until(lambda: not is_serving(cluster.addresses[0]))
        assert is_serving(cluster.addresses[0], "liveness")

    cluster.survives(strike)


def test_a_caller_may_ping_through_a_quiet_call(cluster):
    options = [("grpc.keepalive_time_ms", 100), ("grpc.http2.max_pings_without_data", 0)]
    with grpc.insecure_channel(cluster.addresses[0], options) as channel:
        request = pb.GenerateRequest(prompt="a", min_tokens=100, max_tokens=100)
        assert InferenceServiceStub(channel).Generate(request).usage.completion_tokens == 100


def test_a_gateway_finishes_what_it_can_and_ends_the_rest_with_an_error(cluster):
    gateway, api = start_gateway(cluster, cluster.addresses, "--grace-period", 2)
    endless, short = begin(api, 4000), begin(api, 30)
    gateway.process.terminate()
    wait_until(lambda: api.get("/health").status == 503)
    assert (api.get("/live").status, api.complete().status) == (200, 503)
    assert list(short)[-1].choices[0].finish_reason == "length"
    with pytest.raises(openai.APIError, match="The gateway is shutting down"):
        list(endless)
    assert gateway.wait() == 0


@pytest.mark.slow
def test_workers_drain_together(cluster):
    gateway, api = start_gateway(cluster, cluster.addresses, "--workers", 2)
    wait_until(lambda: len(list(filter(has_connections, gateway.children()))) == 2)
    workers, streams = list(filter(has_connections, gateway.children())), [begin(api, 100) for _ in range(4)]
    gateway.process.terminate()
    assert {list(stream)[-1].choices[0].finish_reason for stream in streams} == {"length"}
    assert gateway.wait() == 0
    assert not any(worker.is_running() for worker in workers)


def has_connections(process):
    return any(connection.raddr for connection in process.net_connections())


def test_serve_turns_not_ready_and_then_lets_its_calls_finish(checkpoint, env):
    with serve(checkpoint, env=env) as served:
        api = Http(served.url)
        stream = begin(api, 100)
        served.command.process.terminate()
        wait_until(lambda: api.get("/health").status == 503)
        assert (is_serving(served.grpc_address), is_serving(served.grpc_address, "liveness")) == (False, True)
        assert (api.get("/live").status, api.complete().status) == (200, 503)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert served.command.wait(15) == 0
