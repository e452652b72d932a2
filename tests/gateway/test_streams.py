import openai
import pytest

from tests.gateway.scripted import CRASH, HANG, HELLO, LENGTH, MODEL, STOP, VANISH, Failure
from tokenport.v1 import inference_pb2 as pb


def test_each_choice_has_one_role_and_one_finish_and_usage_comes_last(api, backend):
    backend.script = [pb.Choice(index=1), *HELLO, pb.Choice(index=1), pb.Choice(index=1, finish_reason=LENGTH)]
    reply = api.chat(stream=True, n=2, stream_options={"include_usage": True})
    *pieces, last = reply.chunks
    assert [(c["index"], c["delta"], c["finish_reason"]) for piece in pieces for c in piece["choices"]] == [
        (1, {"role": "assistant", "content": ""}, None),
        (0, {"role": "assistant", "content": "Hel"}, None),
        (0, {"content": "lo"}, "stop"),
        (1, {}, "length"),
    ]
    assert {(c["id"], c["object"], c["model"]) for c in reply.chunks} == {
        (f"chatcmpl-{reply.headers['x-request-id']}", "chat.completion.chunk", MODEL)
    }
    assert (last["choices"], last["usage"]["total_tokens"]) == ([], 10)
    assert reply.text.endswith("data: [DONE]\n\n")
    assert "usage" not in api.chat(stream=True).text


@pytest.mark.parametrize("ending", [CRASH, VANISH])
def test_a_stream_that_breaks_makes_the_sdk_raise(sdk, backend, ending):
    backend.script = [HELLO[0], ending]
    stream = sdk.chat.completions.create(model=MODEL, messages="Hi", stream=True)
    assert next(stream).choices[0].delta.content == "Hel"
    with pytest.raises(openai.APIError):
        next(stream)


def test_a_quiet_stream_has_pings_and_nothing_else(api, backend):
    backend.script = [HANG]
    connection = api.open("POST", "/v1/chat/completions", {"messages": "Hi", "stream": True})
    assert connection.getresponse().read(16) == b": ping\n\n" * 2
    connection.close()


@pytest.mark.parametrize("stream", [False, True])
def test_a_closed_connection_cancels_every_call(api, backend, stream):
    backend.script = [HANG]
    connection = api.open("POST", "/v1/completions", {"prompt": ["a", "b"], "stream": stream})
    assert {backend.hanging.get(timeout=5).prompt for _ in range(2)} == {"a", "b"}
    assert backend.cancelled.empty()
    connection.close()
    assert {backend.cancelled.get(timeout=5).prompt for _ in range(2)} == {"a", "b"}


@pytest.mark.parametrize("stream", [False, True])
def test_one_refused_prompt_refuses_the_batch_and_cancels_the_rest(api, backend, stream):
    backend.script = [HANG]
    backend.refuse = lambda request: request.prompt == "bad" and backend.hanging.get(timeout=5) and Failure()
    assert api.complete(prompt=["good", "bad"], stream=stream).status == 400
    assert backend.cancelled.get(timeout=5).prompt == "good"


def scored(token, logprob, *others):
    alternatives = [pb.TokenLogprob(token=other, logprob=score) for other, score in others]
    return pb.TokenLogprob(token=token, logprob=logprob, alternatives=alternatives)


SCORED = [
    pb.Echo(text="a b", logprobs=[scored(b"a", None), scored(b" b", -1, (b" c", -0.5))]),
    pb.Choice(logprobs=[scored(b"\xc3", float("-inf"), (b"x", -0.25))]),
    pb.Choice(text="\u00e9!", logprobs=[scored(b"\xa9", -2), scored(b"!", -3)], finish_reason=STOP),
]


def test_legacy_logprobs_cover_the_echo_and_are_valid_json(api, backend):
    backend.script = SCORED
    whole = api.complete(echo=True, logprobs=1).json["choices"][0]
    assert whole["text"] == "a b\u00e9!"
    assert whole["logprobs"] == {
        "tokens": ["a", " b", "bytes:\\xc3", "bytes:\\xa9", "!"],
        "token_logprobs": [None, -1, -9999, -2, -3],
        "top_logprobs": [
            None,
            {" c": -0.5, " b": -1},
            {"x": -0.25, "bytes:\\xc3": -9999},
            {"bytes:\\xa9": -2},
            {"!": -3},
        ],
        "text_offset": [0, 1, 3, 3, 4],
    }
    pieces = [chunk["choices"][0] for chunk in api.complete(echo=True, logprobs=1, stream=True).chunks]
    assert {key: [x for p in pieces for x in p["logprobs"][key]] for key in whole["logprobs"]} == whole["logprobs"]


def test_chat_logprobs_carry_their_bytes(api, backend):
    backend.script = SCORED[1:]
    entries = api.chat(logprobs=True, top_logprobs=1).json["choices"][0]["logprobs"]["content"]
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == "\u00e9!"
    assert entries[0]["top_logprobs"] == [{"token": "x", "logprob": -0.25, "bytes": [120]}]
    chunks = api.chat(logprobs=True, top_logprobs=1, stream=True).chunks
    assert [entry for chunk in chunks for entry in chunk["choices"][0]["logprobs"]["content"]] == entries


def test_a_batchs_choices_are_numbered_through_and_its_usage_is_summed(api, backend):
    backend.script = [pb.Choice(index=i, text=str(i), finish_reason=STOP) for i in range(2)]
    whole = api.complete(prompt=[[1, 2], [3]], n=2).json
    expected = [(0, "0"), (1, "1"), (2, "0"), (3, "1")]
    assert [(choice["index"], choice["text"]) for choice in whole["choices"]] == expected
    assert sorted(list(request.token_ids.ids) for request in backend.requests) == [[1, 2], [3]]
    assert (whole["usage"]["prompt_tokens"], whole["usage"]["prompt_tokens_details"]) == (14, {"cached_tokens": 8})
    *pieces, last = api.complete(prompt=["a", "b"], n=2, stream=True, stream_options={"include_usage": True}).chunks
    assert sorted((c["index"], c["text"]) for piece in pieces for c in piece["choices"]) == expected
    assert last["usage"] == whole["usage"]
