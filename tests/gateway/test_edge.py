import pytest

from tests.gateway.scripted import MODEL

CHAT = "/v1/chat/completions"


@pytest.mark.parametrize(
    "origin", ["http://localhost:3000", "http://[::1]", "vscode-webview://abc", "https://allowed.example"]
)
def test_an_allowed_origin_passes_its_preflight_and_reads_the_reply(api, origin):
    asks = {"Origin": origin, "Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    preflight = api.send("OPTIONS", CHAT, headers=asks)
    assert (preflight.status, preflight.headers["access-control-allow-headers"]) == (200, "x-api-key")
    for body in ({"messages": "Hi", "stream": True}, {}):
        assert api.send("POST", CHAT, body, {"Origin": origin}).headers["access-control-allow-origin"] == origin


def test_the_gateways_own_origin_is_allowed(api):
    own = {"Origin": "https://llm.localhost", "Host": "llm.localhost"}
    assert api.send("POST", CHAT, {"messages": "Hi"}, own).status == 200


@pytest.mark.parametrize("origin", ["https://other.example", "http://localhost.other.example", "null"])
def test_any_other_origin_is_refused_before_any_work(api, backend, origin):
    reply = api.send("POST", CHAT, {"messages": "Hi"}, {"Origin": origin})
    assert reply.refusal == (403, "origin_not_allowed", None)
    assert "access-control-allow-origin" not in reply.headers
    assert not backend.requests


def test_unknown_routes_and_methods_have_the_error_shape(api):
    assert api.get("/v2/nothing").refusal == (404, "not_found", None)
    assert api.get(CHAT).refusal == (405, "method_not_allowed", None)
    assert api.get(CHAT).headers["allow"] == "POST"


def test_every_reply_has_its_own_id_which_the_model_server_gets(api, backend):
    replies = [api.chat(), api.chat(stream=True), api.chat(n="two"), api.get("/nothing"), api.get("/docs")]
    ids = [reply.headers["x-request-id"] for reply in replies]
    assert len(set(ids) - {None}) == len(replies)
    assert [request.request_id for request in backend.requests] == ids[:2]


def test_models_are_found_by_ids_with_slashes(api, sdk):
    assert [(model.id, model.max_model_len) for model in sdk.models.list()] == [(MODEL, 512)]
    assert api.get("/v1/models/org%2Fmodel").json == api.get("/v1/models/org/model").json
    missing = api.get("/v1/models/org/other")
    assert missing.refusal == (404, "model_not_found", "model")
    assert MODEL in missing.text
    assert api.get("/").json == {"status": "ok", "models": [MODEL], "device": "cpu"}


def test_every_example_in_the_docs_works(api):
    paths = api.get("/openapi.json").json["paths"]
    posts = {path: methods["post"] for path, methods in paths.items() if "post" in methods}
    assert CHAT in posts
    for path in [path for path, operation in posts.items() if "admin key" in operation["summary"]]:
        example = posts.pop(path).get("requestBody", {}).get("content", {}).get("application/json", {}).get("example")
        assert api.post(path, **example or {}).refusal == (403, "admin_off", None), path
    for path, operation in posts.items():
        assert api.post(path, **operation["requestBody"]["content"]["application/json"]["example"]).status == 200, path
