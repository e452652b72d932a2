"""Names, models and limits on both ports of what `tokenport serve` runs."""

import json
from types import SimpleNamespace

import grpc
import openai
import pytest
from google.rpc import error_details_pb2
from grpc_status import rpc_status

from tests.access.helpers import Held, chat, ends_well, held_chat, total
from tests.gateway.scripted import Http
from tests.guard.stack import bearer
from tests.guard.test_access import serving, site
from tests.waiting import wait_until
from tokenport import Client, OverloadedError, TokenportError
from tokenport.v1 import inference_pb2 as pb
from tokenport.v1.inference_pb2_grpc import InferenceServiceStub

KEYS = """
sk-plain
sk-single name=single max-requests=1
sk-thrifty name=thrifty tokens-per-minute=20
sk-leaver name=leaver tokens-per-minute=5
sk-narrow name=narrow models=other
sk-own name=own models=m
sk-counted name=counted
sk-counted-too name=counted
"""


@pytest.fixture(scope="module")
def server(module_stack, tmp_path_factory):
    folder = tmp_path_factory.mktemp("teams")
    (folder / "keys").write_text(KEYS)
    files = {"api_key_file": str(folder / "keys"), "request_log": str(folder / "log"), "log_content": True}
    with serving(module_stack, site(port=0, **files)) as (_, rpc, http):
        yield SimpleNamespace(http=Http(f"http://{http}"), rpc=str(rpc), log=folder / "log")


def logged(server, name, count):
    def lines():
        return [line for line in map(json.loads, server.log.read_text().splitlines()) if line.get("key") == name]

    wait_until(lambda: len(lines()) >= count)
    return lines()


def test_a_key_uses_and_sees_only_its_models(server, stack):
    for path, body in [
        ("/v1/chat/completions", {"messages": "Hi", "stream": True}),
        ("/v1/completions", {"prompt": ["a", "b"]}),
        ("/v1/embeddings", {"input": "a"}),
        ("/tokenize", {"prompt": "a"}),
    ]:
        reply = server.http.send("POST", path, body | {"model": "m"}, bearer("sk-narrow"))
        assert reply.refusal == (403, "model_not_allowed", "model")
    assert chat(server.http, "sk-narrow").status == 404  # its own first model, and not the server's default
    with Client(server.rpc, api_key="sk-narrow") as client:
        assert client.models() == []
        for model, reason in ("m", "MODEL_NOT_ALLOWED"), ("", "MODEL_NOT_FOUND"):
            with pytest.raises(TokenportError) as caught:
                client.generate("a", model=model)
            assert caught.value.reason == reason
    assert stack.backend.streams.empty()
    listed = [server.http.send("GET", "/v1/models", None, bearer(key)).json["data"] for key in ("sk-narrow", "sk-own")]
    assert [len(models) for models in listed] == [0, 1]
    assert chat(server.http, "sk-own").json["model"] == "m"


def test_an_error_does_not_show_a_key_the_models_of_others(server):
    with Client(server.rpc, api_key="sk-narrow") as client, pytest.raises(TokenportError) as caught:
        client.generate("a")
    info = server.http.send("GET", "/tokenizer_info", None, bearer("sk-narrow"))
    replies = info, chat(server.http, "sk-narrow"), chat(server.http, "sk-narrow", stream=True)
    messages = {str(caught.value), *(reply.json["error"]["message"] for reply in replies)}
    assert messages == {"That model is not served. This key's models are: other."}
    assert chat(server.http, "sk-plain", model="other").json["error"]["message"].endswith("are: m.")


def test_requests_at_once_are_limited_over_both_ports_and_others_notice_nothing(server, stack):
    held = held_chat(stack, server.http, "sk-single")
    assert held.caller.headers["x-ratelimit-remaining-requests"] == "0"
    sdk = openai.OpenAI(base_url=f"{server.http.url}/v1", api_key="sk-single", max_retries=0)
    with sdk, pytest.raises(openai.RateLimitError, match="1 request at once") as caught:
        sdk.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hi"}])
    headers = caught.value.response.headers
    assert (headers["retry-after"], headers["x-ratelimit-limit-requests"]) == ("1", "1")
    with Client(server.rpc, api_key="sk-single") as client:
        with pytest.raises(OverloadedError, match="1 request at once"):
            client.generate("a")
        assert chat(server.http, "sk-plain").status == 200
        assert ends_well(held)

        held = Held(stack, lambda: client.generate_stream("a"))
        assert chat(server.http, "sk-single").refusal == (429, "rate_limit_exceeded", None)
        held.finish()
        assert list(held.caller)
        for _ in range(10):  # a batch is one request, and a caller that waits its turn is never refused
            assert (
                server.http.send("POST", "/v1/completions", {"prompt": ["a", "b"]}, bearer("sk-single")).status == 200
            )
            assert client.generate("a").text


def test_tokens_are_limited_over_both_ports_and_counted_once(server, stack):
    def complete():
        return server.http.send("POST", "/v1/completions", {"prompt": [5] * 9}, bearer("sk-thrifty"))

    assert [complete().headers["x-ratelimit-remaining-tokens"] for _ in range(2)] == ["20", "10"]
    refused = complete()
    assert (refused.status, refused.json["error"]["type"]) == (429, "rate_limit_error")
    assert (refused.headers["x-ratelimit-limit-tokens"], 1 < int(refused.headers["retry-after"]) <= 60) == ("20", True)
    with grpc.insecure_channel(server.rpc) as channel:
        request, metadata = pb.GenerateRequest(prompt="a"), [("x-api-key", "sk-thrifty")]
        call = InferenceServiceStub(channel).Generate.future(request, metadata=metadata)
        assert call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    retry = error_details_pb2.RetryInfo()
    assert any(detail.Unpack(retry) for detail in rpc_status.from_call(call).details)
    assert str(retry.retry_delay.seconds) == dict(call.trailing_metadata())["retry-after"]


def test_an_answer_counts_while_it_runs_and_after_its_caller_has_left(server, stack):
    body = {"prompt": [5] * 4, "stream": True}
    held = Held(stack, lambda: server.http.open("POST", "/v1/completions", body, bearer("sk-leaver")))
    wait_until(lambda: server.http.send("POST", "/tokenize", {"prompt": "a"}, bearer("sk-leaver")).status == 429)
    held.caller.close()
    wait_until(lambda: total(server.http.get("/metrics").text, "key_tokens_total", key="leaver") == 5)
    wait_until(lambda: any(line["status"] == "CANCELLED" for line in logged(server, "leaver", 1)))
    assert logged(server, "leaver", 1)[-1]["usage"] == {"prompt_tokens": 4, "completion_tokens": 1}


def test_a_name_is_counted_once_whichever_port_and_its_keys_keep_their_own_caches(server, stack):
    usages = [chat(server.http, key).json["usage"]["total_tokens"] for key in ("sk-counted", "sk-counted-too")]
    assert stack.next_stream().request.cache_salt != stack.next_stream().request.cache_salt
    with grpc.insecure_channel(server.rpc) as channel:
        for key in ("sk-counted", "sk-plain"):  # the second may not pass for the first
            metadata = [("x-api-key", key), ("x-key-name", "counted")]
            InferenceServiceStub(channel).Generate(pb.GenerateRequest(token_ids={"ids": [5, 6]}), metadata=metadata)
    wait_until(lambda: total(server.http.get("/metrics").text, "key_requests_total", key="counted") >= 3)
    page = server.http.get("/metrics").text
    assert total(page, "key_requests_total", key="counted") == 3
    assert total(page, "key_tokens_total", key="counted") == sum(usages) + 3
    used = [line["usage"] for line in logged(server, "counted", 3)]
    assert [each["prompt_tokens"] + each["completion_tokens"] for each in used] == [*usages, 3]
    assert "sk-" not in page + server.log.read_text()
