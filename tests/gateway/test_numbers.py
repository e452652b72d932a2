"""Whole numbers in a request, and offsets in a reply."""

from tests.gateway.scripted import STOP
from tokenport.v1 import inference_pb2 as pb


def test_a_whole_number_may_have_a_decimal_point(api, backend):
    assert api.chat(max_tokens=64.0, top_k=4e1, seed=-7.0, temperature=1.0).status == 200
    (request,) = backend.requests
    assert (request.max_tokens, request.top_k, request.seed, request.temperature) == (64, 40, -7, 1)
    assert api.chat(max_tokens=64.5).json["error"]["param"] == "max_tokens"
    assert api.chat(seed=2.0**60).json["error"]["param"] == "seed"  # its last digits may be lost


def test_offsets_leave_out_what_the_tokenizer_puts_before_a_prompt(api, backend):
    def scored(*tokens):
        return [pb.TokenLogprob(token=token.encode(), logprob=-1) for token in tokens]

    backend.script = [
        pb.Echo(text="Olá b", logprobs=scored("<s>", " Olá", " b")),
        pb.Choice(text=" c", logprobs=scored(" c"), finish_reason=STOP),
    ]
    whole = api.complete(echo=True, logprobs=0).json["choices"][0]
    assert (whole["text"], whole["logprobs"]["text_offset"]) == ("Olá b c", [0, 0, 3, 5])
    chunks = api.complete(echo=True, logprobs=0, stream=True).chunks
    assert [at for chunk in chunks for at in chunk["choices"][0]["logprobs"]["text_offset"]] == [0, 0, 3, 5]
