"""A closed HTTP connection, seen from the engine of a real `tokenport serve`."""

import http.client
import json
import time
from urllib.parse import urlsplit
from urllib.request import urlopen

import pytest
from prometheus_client.parser import text_string_to_metric_families

MAX_TOKENS = 4000
PATIENCE = 60


def wait_for_running(served, count):
    """The server's figures, once its engine runs this many sequences."""
    deadline = time.monotonic() + PATIENCE
    while True:
        with urlopen(f"{served.url}/metrics") as reply:
            families = text_string_to_metric_families(reply.read().decode())
        figures = {sample.name: sample.value for family in families for sample in family.samples}
        if figures.get("tokenport_running_sequences") == count:
            return figures
        assert time.monotonic() < deadline, figures
        time.sleep(0.02)


@pytest.mark.parametrize("stream", [False, True])
def test_a_closed_connection_frees_its_sequences(served, stream):
    wait_for_running(served, 0)
    body = {"prompt": ["a", "b"], "n": 2, "max_tokens": MAX_TOKENS, "ignore_eos": True, "stream": stream}
    connection = http.client.HTTPConnection(urlsplit(served.url).netloc)
    connection.request("POST", "/v1/completions", json.dumps(body))
    before = wait_for_running(served, 4)
    connection.close()
    after = wait_for_running(served, 0)
    assert before["tokenport_kv_blocks_used"] >= 4
    assert (after["tokenport_kv_blocks_used"], after["tokenport_queue_sequences"]) == (0, 0)
    assert after["tokenport_steps_total"] - before["tokenport_steps_total"] < MAX_TOKENS / 10  # it did not just finish
