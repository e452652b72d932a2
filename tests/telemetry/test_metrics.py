import json
import re
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from tests.gateway.scripted import CRASH, HELLO, running_backend
from tests.replicas.cluster import start_gateway
from tests.telemetry.reading import AUTH, Scraped, complete, post
from tests.waiting import wait_until
from tokenport import Client, TokenportError
from tokenport_telemetry.metrics import Durations, histogram

ROOT = Path(__file__).parents[2]


def growth(api):
    before = Scraped(api)
    return lambda name, **labels: Scraped(api)(name, **labels) - before(name, **labels)


def test_a_duration_on_a_bound_is_in_that_bucket_and_all_above():
    durations = Durations()
    for seconds in (0.005, 0.0051, 10_000):
        durations.add(seconds)
    samples = histogram("h", "", (), {(): durations}).samples
    buckets = {sample.labels["le"]: sample.value for sample in samples if sample.labels}
    assert [buckets[bound] for bound in ("0.0025", "0.005", "0.01", "600.0", "+Inf")] == [0, 1, 2, 2, 3]


def test_tokens_prefix_hits_and_timings_agree_with_the_answers(watched):
    grown, prompt = growth(watched.api), "x" * 100
    complete(watched.api, 3, prompt)
    chunks = complete(watched.api, 25, prompt, n=2, stream=True, stream_options={"include_usage": True}).chunks
    wait_until(lambda: grown("requests_total", model="m", status="OK") == 2)
    assert grown("gateway_requests_total", route="/v1/completions", status="200") == 2
    assert grown("prompt_tokens_total", model="m") == 200
    assert grown("cached_prompt_tokens_total") == chunks[-1]["usage"]["prompt_tokens_details"]["cached_tokens"] == 96
    assert grown("generated_tokens_total") == 53
    assert grown("step_tokens_total") == (100 + 2) + 2 * (4 + 24)
    assert (grown("first_token_seconds_count"), grown("gateway_first_token_seconds_count")) == (2, 1)
    assert 0 < grown("inter_token_seconds_count") <= 2 + 2 * 24  # fewer where tokens came together
    assert 0 < grown("gateway_inter_token_seconds_count") <= 2 * 24


def test_the_gauges_show_the_load_and_fall_to_zero_when_its_caller_leaves(watched):
    def gauges():
        now = Scraped(watched.api)
        return now("running_sequences"), now("queue_sequences"), now("kv_blocks_used") > 0, now("gateway_open_requests")

    grown = growth(watched.api)
    body = {"prompt": "a", "n": 70, "min_tokens": 4000, "max_tokens": 4000, "stream": True}
    with closing(watched.api.open("POST", "/v1/completions", body, AUTH)):
        wait_until(lambda: gauges() == (64, 6, True, 1))
    wait_until(lambda: gauges() == (0, 0, False, 0))
    assert grown("requests_total", status="CANCELLED") == grown("gateway_requests_total", status="499") == 1
    assert (Scraped(watched.api)("kv_blocks"), Scraped(watched.api)("waiting_requests")) == (4096, 0)


def test_errors_are_counted_and_no_label_holds_a_callers_text(watched):
    grown = growth(watched.api)
    assert post(watched.api, prompt="a", model="intruder").status == 404
    assert watched.api.send("GET", "/v1/models/intruder", None, AUTH).status == 404
    assert post(watched.api, "/intruder").status == 404
    assert watched.api.complete().status == 401
    with Client(watched.grpc_address, api_key="intruder") as client, pytest.raises(TokenportError):
        client.generate("a")
    assert grown("gateway_errors_total", code="model_not_found") == 2
    assert grown("gateway_errors_total", code="not_found") == grown("gateway_errors_total", code="invalid_api_key") == 1
    assert grown("requests_total", model="", status="MODEL_NOT_FOUND") == 1
    assert grown("requests_total", status="INVALID_KEY") >= 1
    assert "intruder" not in Scraped(watched.api).text


def test_the_metrics_port_has_the_model_server_and_its_engine_alone(watched):
    now = Scraped(watched.metrics_port)
    assert "tokenport_gateway" not in now.text
    for process in ("server", "engine"):
        assert now("memory_bytes", process=process) > 1e6
        assert now("open_files", process=process) > 2
    assert watched.metrics_port.get("/").status == 404


def test_the_dashboard_the_chart_and_the_manual_name_only_real_series(watched):
    complete(watched.api, 2, stream=True)
    post(watched.api, prompt="a", model="unknown")
    labels = {sample.name: set(sample.labels) for sample in Scraped(watched.api).samples}
    dashboard = json.loads((ROOT / "deploy/monitoring/dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    for query in queries:
        names = re.findall(r"tokenport_\w+", query)
        assert names
        for name in names:
            assert set(re.findall(r"(\w+)[=!]~", query) + re.findall(r"by \((\w+)\)", query)) <= labels[name] | {
                "instance"
            }
    others = json.dumps(dashboard["templating"]) + (ROOT / "deploy/helm/templates/scaling.yaml").read_text()
    assert set(re.findall(r"tokenport_\w+", others)) <= labels.keys()
    families = {re.sub("_(bucket|sum|count)$", "", name) for name in labels}
    families |= set(re.findall(r"# TYPE (tokenport\w*_key_\w+)", Scraped(watched.api).text))  # empty with no named key
    assert set(re.findall(r"`(tokenport_\w+)`", (ROOT / "docs/monitoring.md").read_text())) == families


def test_any_worker_answers_for_all_and_errors_in_mid_stream_count():
    with ExitStack() as stack:
        backend = stack.enter_context(running_backend())
        _, api = start_gateway(stack, [backend.address], "--workers", 2)
        backend.script = [HELLO[0], CRASH]
        for _ in range(20):
            assert "error" in api.chat(stream=True).chunks[-1]
        wait_until(lambda: Scraped(api)("gateway_errors_total", code="internal") == 20)
        for now in (Scraped(api) for _ in range(10)):
            assert now("gateway_requests_total", status="200") == now("gateway_first_token_seconds_count") == 20
            assert now("gateway_ready_replicas") == 1
