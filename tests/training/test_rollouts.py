"""What a trainer reads from an answer, against transformers."""

import json

import openai
import pytest
import torch

from tests.tiny_models import VOCAB, tiny_model
from tokenport import Client, Server
from tokenport_server.text.stand_in import stand_in_tokenizer

PROMPT = list(range(40, 80))
CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama").eval()


@pytest.fixture(scope="module")
def server(model):
    with Server(
        model, stand_in_tokenizer({"vocab_size": VOCAB}).pretrained, name="tiny", fused=True, port=0, grpc_port=0
    ) as running:
        yield running


@pytest.fixture(scope="module")
def sdk(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")


@torch.no_grad()
def logits_of(model, tokens):
    return model(torch.tensor([tokens])).logits[0]


def test_token_ids_of_completions_are_the_same_whole_and_streamed(sdk):
    prompts = [PROMPT, PROMPT[:5]]
    asked = {"model": "tiny", "prompt": prompts, "n": 2, "seed": 1, "max_tokens": 6}
    asked["extra_body"] = {"return_token_ids": True, "ignore_eos": True}
    whole = sdk.completions.create(**asked).choices
    pieces = [chunk.choices[0] for chunk in sdk.completions.create(**asked, stream=True)]
    for choice in whole:
        first, *rest = own = [piece for piece in pieces if piece.index == choice.index]
        assert choice.prompt_token_ids == first.prompt_token_ids == prompts[choice.index // 2]
        assert not any(hasattr(piece, "prompt_token_ids") for piece in rest)
        assert [token for piece in own for token in piece.token_ids] == choice.token_ids
        assert len(choice.token_ids) == 6


def test_token_ids_of_a_chat_are_those_of_grpc(sdk, server):
    asked = {"model": "tiny", "messages": CHAT, "seed": 1, "max_tokens": 9, "extra_body": {"return_token_ids": True}}
    whole, chunks = sdk.chat.completions.create(**asked), list(sdk.chat.completions.create(**asked, stream=True))
    with Client(server.grpc_address) as client:
        answer = client.chat(CHAT, seed=1, max_tokens=9)
    assert whole.prompt_token_ids == chunks[0].prompt_token_ids == answer.prompt_token_ids
    streamed = [token for chunk in chunks for token in chunk.choices[0].token_ids]
    assert whole.choices[0].token_ids == streamed == answer.choices[0].token_ids
    assert whole.system_fingerprint == answer.fingerprint != ""


def test_prompt_logprobs_have_vllms_shape(sdk, model):
    asked = {"model": "tiny", "prompt": PROMPT, "max_tokens": 2, "temperature": 0}
    choice = sdk.completions.create(**asked, extra_body={"prompt_logprobs": 2}).choices[0]
    assert (choice.text, choice.logprobs) == (sdk.completions.create(**asked).choices[0].text, None)
    chat = sdk.chat.completions.create(
        model="tiny",
        messages=CHAT,
        max_tokens=2,
        logprobs=True,
        top_logprobs=3,
        extra_body={"prompt_logprobs": 2, "return_token_ids": True},
    )
    assert {len(entry.top_logprobs) for entry in chat.choices[0].logprobs.content} == {3}
    for tokens, (first, *entries) in ((PROMPT, choice.prompt_logprobs), (chat.prompt_token_ids, chat.prompt_logprobs)):
        assert first is None
        for token, entry, row in zip(tokens[1:], entries, logits_of(model, tokens[:-1]).log_softmax(-1), strict=True):
            assert set(map(int, entry)) == {token, *row.topk(2).indices.tolist()}
            for key, each in entry.items():
                own = row[int(key)]
                assert each["logprob"] == pytest.approx(own.item(), abs=1e-3)
                assert (row > own + 1e-4).sum() < each["rank"] <= (row > own - 1e-4).sum()
                assert isinstance(each["decoded_token"], str)
    with pytest.raises(openai.BadRequestError, match="prompt_logprobs"):
        sdk.completions.create(**asked, stream=True, extra_body={"prompt_logprobs": 1})


def test_processed_logprobs_are_of_the_distribution_that_was_drawn_from(server, sdk, model):
    from transformers import LogitsProcessorList, MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper
    from transformers import TopPLogitsWarper as TopP

    asked = {"temperature": 0.6, "top_p": 0.8, "seed": 3, "max_tokens": 12, "logprobs": 20, "logit_bias": {50: 1.0}}
    extra = {"top_k": 12, "min_p": 0.3, "ignore_eos": True, "processed_logprobs": True}
    warp = LogitsProcessorList([TemperatureLogitsWarper(0.6), TopKLogitsWarper(12), TopP(0.8), MinPLogitsWarper(0.3)])
    with Client(server.grpc_address) as client:
        answer = client.generate(PROMPT, **asked, **extra, prompt_logprobs=0)
        greedy = client.generate(PROMPT, max_tokens=2, temperature=0, logprobs=3, processed_logprobs=True)
    choice = answer.choices[0]
    logits = logits_of(model, PROMPT + choice.token_ids[:-1])
    raw = logits[: len(PROMPT) - 1].log_softmax(-1)[range(len(PROMPT) - 1), PROMPT[1:]]
    assert [entry.logprob for entry in answer.echo.logprobs[1:]] == pytest.approx(raw.tolist(), abs=1e-3)
    logits[:, 50] += 1
    for entry, row in zip(choice.logprobs, warp(None, logits[len(PROMPT) - 1 :]).log_softmax(-1), strict=True):
        expected = {token: value for token, value in enumerate(row.tolist()) if value > -torch.inf}
        assert {each.token_id: each.logprob for each in entry.alternatives} == pytest.approx(expected, abs=1e-3)
        assert entry.logprob == pytest.approx(expected[entry.token_id], abs=1e-3)
    assert [(entry.logprob, len(entry.alternatives)) for entry in greedy.choices[0].logprobs] == [(0, 1)] * 2
    over_http = sdk.completions.create(model="tiny", prompt=PROMPT, **asked, extra_body=extra).choices[0]
    assert over_http.logprobs.token_logprobs == pytest.approx([entry.logprob for entry in choice.logprobs], abs=1e-5)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("bad", [[], [VOCAB + 5], [1] * 600], ids=["empty", "unknown", "long"])
def test_a_refused_prompt_is_named_by_its_index(sdk, stream, bad):
    with pytest.raises(openai.BadRequestError) as refusal:
        sdk.completions.create(model="tiny", prompt=[PROMPT, PROMPT, bad], max_tokens=1, stream=stream)
    error = json.loads(refusal.value.response.text)["error"]
    assert error["message"].startswith("prompt[2]: ")
    assert error["param"] == "prompt"
