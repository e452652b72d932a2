import inspect
import json
import subprocess
import sys

import grpc
import pytest

import tokenport
from tests.gateway.scripted import CITY, CRASH, HANG, HELLO, MODEL, THINKS_AND_CALLS, VANISH, Failure, running_backend
from tokenport.v1 import inference_pb2 as pb


def test_zero_is_sent_and_none_is_not(client, backend):
    answer = client.generate([1, 2], temperature=0, top_p=None, stop="END", logit_bias={3: -1}, regex="a+")
    assert (answer.text, answer.model, answer.seed, answer.usage.cached_tokens) == ("Hello", MODEL, 5, 4)
    assert backend.requests == [
        pb.GenerateRequest(
            token_ids={"ids": [1, 2]}, temperature=0, stop=["END"], logit_bias={3: -1}, output_format={"regex": "a+"}
        )
    ]


def test_a_stream_yields_its_pieces_and_then_has_usage(client):
    stream = client.chat_stream("Hi")
    assert (stream.model, stream.usage) == (MODEL, None)
    assert [(piece.text, piece.finish_reason) for piece in stream] == [("Hel", None), ("lo", "stop")]
    assert stream.usage.completion_tokens == 3


def test_closing_a_stream_cancels_it(client, backend):
    backend.script = [HELLO[0], HANG]
    stream = client.generate_stream("Hi")
    assert next(stream).text == "Hel"
    backend.hanging.get(timeout=5)
    stream.close()
    assert backend.cancelled.get(timeout=5).prompt == "Hi"
    assert list(stream) == []


@pytest.mark.parametrize(("ending", "reason"), [(CRASH, "INTERNAL"), (VANISH, "UNAVAILABLE")])
def test_a_broken_stream_raises(client, backend, ending, reason):
    backend.script = [HELLO[0], ending]
    with pytest.raises(tokenport.TokenportError) as raised:
        list(client.generate_stream("Hi"))
    assert raised.value.reason == reason


def test_an_answer_goes_back_into_the_chat(client, backend):
    backend.script = THINKS_AND_CALLS
    messages, tools = [{"role": "user", "content": "Weather?"}], [{"name": "weather", "parameters": CITY}]
    messages.append(client.chat(messages, tools=tools, tool_name="weather").message)
    messages.append({"role": "tool", "tool_call_id": "c1", "content": "rain"})
    client.chat(messages, tools=tools, json_schema=CITY, strict=True)
    first, second = backend.requests
    assert (first.chat.tool_choice, json.loads(first.chat.tools[0].parameters)) == (pb.TOOL_CHOICE_NAMED, CITY)
    assert second.output_format == pb.OutputFormat(json_schema=json.dumps(CITY), strict=True)
    _, turn, result = second.chat.messages
    assert turn.tool_calls[0] == pb.ToolCall(id="c1", name="weather", arguments='{"city": "Oslo"}')
    assert (turn.reasoning, result.role, result.tool_call_id) == ("Hmm.", pb.ROLE_TOOL, "c1")


def test_the_other_calls(client):
    assert client.detokenize(client.tokenize("Hi")) == "Hi"
    assert client.embed(["a", "bc"]) == [[1, -0.5], [2, -0.5]]
    assert [(ranked.index, ranked.score) for ranked in client.rerank("q", ["a", "b"])] == [(1, 2), (0, -1)]
    assert [(m.name, m.kind, m.context_length) for m in client.models()] == [(MODEL, "generation", 512)]


@pytest.mark.parametrize("method", ["generate", "generate_stream"])
def test_a_refusal_is_typed_and_raised_by_the_call(client, backend, method):
    backend.refuse = lambda _: Failure(grpc.StatusCode.NOT_FOUND, "MODEL_NOT_FOUND", "model")
    with pytest.raises(tokenport.ModelNotFoundError, match="The script says no") as raised:
        getattr(client, method)("Hi")
    assert (raised.value.reason, raised.value.field) == ("MODEL_NOT_FOUND", "model")


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"seed": 2**63}, "seed"),
        ({"temperature": "hot"}, "temperature"),
        ({"messages": "cut \ud83e"}, "chat.messages[0].content"),
        ({"messages": [{"role": "robot"}]}, "chat.messages[0].role"),
        ({"messages": {"role": "user"}}, "chat.messages"),
        ({"messages": ["Hi"]}, "chat.messages[0]"),
        ({"tools": len}, "chat.tools"),
        ({"tools": ["weather"]}, "chat.tools[0]"),
        ({"tools": [{"name": "weather", "parameters": "{}"}]}, "chat.tools[0].parameters"),
        ({"chat_template_kwargs": {"a": {1}}}, "chat.chat_template_kwargs"),
        ({"json_schema": {"enum": {1}}}, "output_format.json_schema"),
        ({"regex": "a", "grammar": "b"}, "output_format"),
    ],
)
def test_what_cannot_be_sent_is_named(client, options, field):
    with pytest.raises(tokenport.InvalidRequestError) as raised:
        client.chat(**{"messages": "Hi", **options})
    assert raised.value.field == field


@pytest.mark.parametrize("prompts", [["One", "Two"], [[1], [2]]])
def test_a_list_of_prompts_is_told_to_make_several_calls(client, prompts):
    with pytest.raises(tokenport.InvalidRequestError, match="For several prompts"):
        client.generate(prompts)


def test_a_misspelt_option_is_a_type_error(client):
    with pytest.raises(TypeError, match="max_token"):
        client.generate("Hi", max_token=3)


def test_addresses_may_be_joined_by_commas(connect, backend):
    assert connect(f"{backend.address}, {backend.address}").chat("Hi").text == "Hello"


@pytest.mark.parametrize("address", ["", [], "127.0.0.1:1,", "http://127.0.0.1:8000"])
def test_what_is_no_address_is_refused_at_once(address):
    with pytest.raises(ValueError, match="HOST:PORT"):
        tokenport.Client(address)


def test_a_slow_or_absent_server_is_told_apart(connect, backend):
    backend.script = [HANG]
    with pytest.raises(tokenport.DeadlineExceededError):
        connect(backend.address, timeout=0.05).generate("Hi")
    with running_backend() as gone:
        pass
    with pytest.raises(tokenport.UnavailableError):
        connect(gone.address).models()


def test_both_clients_take_the_same_arguments():
    def surface(kind):
        return {name: inspect.signature(f).parameters for name, f in vars(kind).items() if not name.startswith("_")}

    assert surface(tokenport.Client) == surface(tokenport.AsyncClient)


def test_the_client_imports_no_server_package():
    loaded = subprocess.check_output([sys.executable, "-c", "import sys, tokenport; print(*sys.modules)"], text=True)
    assert not {"torch", "numpy", "fastapi", "msgspec", "tokenport_gateway"} & set(loaded.split())
