from urllib.parse import urljoin

import pytest

from tests.gateway.scripted import running_gateway

BROWSER, KEY = {"Accept": "text/html"}, {"Authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def module_gateway(module_backend):
    with running_gateway(module_backend.address, path_prefix="/teams/llm/", api_keys=["sesame"]) as gateway:
        yield gateway


@pytest.mark.parametrize("prefix", ["/teams/llm", ""], ids=["passed on", "taken off"])
def test_every_part_is_served_whatever_the_proxy_does_with_the_prefix(api, prefix):
    for path in ("/health", "/metrics", "/playground/main.js", "/docs"):
        assert api.get(prefix + path).status == 200
    assert "<title>" in api.send("GET", f"{prefix}/", None, BROWSER).text
    for path in ("/v1/chat/completions", "/v1/chat/completions/"):
        statuses = [api.send("POST", prefix + path, {"messages": "Hi"}, headers).status for headers in ({}, KEY)]
        assert statuses == [401, 200]
    assert api.post(f"{prefix}/v1/messages").json["error"]["type"] == "authentication_error"


def test_no_link_leaves_the_prefix(api):
    outside = "https://proxy.example/teams/llm"
    assert urljoin(outside, api.send("GET", "/teams/llm", None, BROWSER).headers["location"]) == f"{outside}/"
    assert "url: 'openapi.json'" in api.get("/teams/llm/docs").text
    (server,) = api.get("/teams/llm/openapi.json").json["servers"]
    assert urljoin(f"{outside}/openapi.json", server["url"]) == f"{outside}/"
    assert api.send("GET", "/teams/llm2/v1/models", None, KEY).status == 404
