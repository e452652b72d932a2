"""Each generation option, through a plain stub and a real model."""

import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from tests.rpc.calls import chat, user
from tokenport.v1 import inference_pb2 as pb

DAYS = "Monday, Tuesday, Wednesday, Thursday,"
END = 2


@pytest.fixture(scope="module")
def ask(stub):
    def ask(**fields):
        prompt = {} if {"chat", "token_ids"} & fields.keys() else {"prompt": DAYS}
        return stub.Generate(pb.GenerateRequest(**{**prompt, "temperature": 0, "max_tokens": 6, **fields}))

    return ask


@pytest.fixture(scope="module")
def greedy(ask):
    return ask().choices[0]


def test_a_chat_ends_at_its_end_token(ask):
    reply = ask(chat=chat("What is the capital of France?"), max_tokens=2**31 - 1)
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason) == ("The capital of France is Paris.", pb.FINISH_REASON_STOP)
    assert choice.token_ids[-1] == END
    assert reply.usage.completion_tokens == len(choice.token_ids)
    assert reply.usage.prompt_tokens == len(reply.accepted.prompt_token_ids)


def test_a_stream_joins_to_the_unary_answer(stub):
    request = pb.GenerateRequest(prompt="🦩鱻" * 6, n=3, seed=5, max_tokens=9, logprobs=1, echo=True, request_id="r")
    whole, events = stub.Generate(request), list(stub.GenerateStream(request))
    kinds = [event.WhichOneof("event") for event in events]
    assert kinds == ["accepted", "echo", *["delta"] * (len(kinds) - 3), "usage"]
    assert (events[0].accepted, events[1].echo, events[-1].usage) == (whole.accepted, whole.echo, whole.usage)
    assert [choice.index for choice in whole.choices] == [0, 1, 2]
    for choice in whole.choices:
        deltas = [event.delta for event in events[2:-1] if event.delta.index == choice.index]
        assert "".join(delta.text for delta in deltas) == choice.text
        assert [entry for delta in deltas for entry in delta.logprobs] == list(choice.logprobs)
        assert [delta.finish_reason for delta in deltas] == [0] * (len(deltas) - 1) + [choice.finish_reason]


def test_the_reported_seed_repeats_an_answer(ask):
    first = ask(temperature=5, n=2)
    assert first.choices[0].text != first.choices[1].text
    assert ask(temperature=5, n=2, seed=first.accepted.seed).choices == first.choices
    assert ask(temperature=5, n=2, seed=-(2**63)).choices != first.choices


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0}, {"top_p": 1e-6}, {"min_p": 1}, {"temperature": 1e-300}])
def test_the_narrowest_sampling_is_greedy(ask, greedy, narrow):
    assert ask(**{"temperature": 5, "seed": 1, **narrow}).choices[0] == greedy


@pytest.mark.parametrize(
    "extreme",
    [{"temperature": 1e300}, {"repetition_penalty": 1e-300}, {"repetition_penalty": 1e300}, {"top_k": 2**31 - 1}],
)
def test_extreme_values_are_answered(ask, extreme):
    assert len(ask(**{"temperature": 1, "ignore_eos": True, **extreme}).choices[0].token_ids) == 6


@pytest.mark.parametrize(("name", "most_counted"), [("presence_penalty", 1), ("frequency_penalty", 24)])
def test_a_penalty_is_subtracted_for_tokens_of_the_answer(ask, name, most_counted):
    choice = ask(prompt="Once upon a time", max_tokens=24, logprobs=20, ignore_eos=True, **{name: -2}).choices[0]
    for at, entry in enumerate(choice.logprobs):
        earlier, seen = choice.token_ids[:at], [entry, *entry.alternatives]
        scores = {e.token_id: e.logprob + 2 * min(earlier.count(e.token_id), most_counted) for e in seen}
        assert scores[entry.token_id] == pytest.approx(max(scores.values()), abs=1e-4)
    assert any(entry.logprob < entry.alternatives[0].logprob for entry in choice.logprobs)


def test_a_repetition_penalty_covers_the_prompt_too(ask, greedy):
    reply = ask(repetition_penalty=100)
    assert set(greedy.token_ids) & set(reply.accepted.prompt_token_ids)
    assert not set(reply.choices[0].token_ids) & set(reply.accepted.prompt_token_ids)


def test_logprobs_are_the_models_own(ask):
    plain = ask(logprobs=20, max_tokens=1).choices[0].logprobs[0]
    second = plain.alternatives[1]
    bent = ask(logprobs=0, max_tokens=1, temperature=0.3, logit_bias={second.token_id: 100}).choices[0].logprobs[0]
    assert (plain.token, len(plain.alternatives)) == (b" Friday", 20)
    assert bent == second


def test_stop_strings_and_tokens(ask, greedy):
    by_text = ask(stop=["", "never", "day, Sat"]).choices[0]
    assert (by_text.text, by_text.stop_string, by_text.token_ids) == (" Fri", "day, Sat", greedy.token_ids[:3])
    by_token = ask(stop_token_ids=[greedy.token_ids[1]]).choices[0]
    assert (by_token.text, by_token.finish_reason) == (" Friday", pb.FINISH_REASON_STOP)


def test_min_tokens_and_ignore_eos_put_the_end_off(ask):
    assert ask(logit_bias={END: 100}).choices[0].token_ids == [END]
    assert list(ask(logit_bias={END: 100}, min_tokens=3).choices[0].token_ids).index(END) == 3
    endless = ask(logit_bias={END: 100}, ignore_eos=True).choices[0]
    assert (endless.token_ids, endless.text, endless.finish_reason) == ([END] * 6, "", pb.FINISH_REASON_LENGTH)


def test_a_prompt_is_scored_whole_after_a_prefix_hit(ask):
    text = "A heron stands in the cold river. " * 12
    ids = pb.TokenIds(ids=ask(prompt=text, max_tokens=1).accepted.prompt_token_ids)
    assert ask(token_ids=ids, max_tokens=1).usage.cached_tokens > 0
    reply = ask(token_ids=ids, max_tokens=0, echo=True, logprobs=1)
    assert (reply.echo.text, reply.usage.completion_tokens) == (text, 0)
    assert [entry.HasField("logprob") for entry in reply.echo.logprobs] == [False] + [True] * (len(ids.ids) - 1)
    assert reply.choices[0].finish_reason == pb.FINISH_REASON_LENGTH


def test_a_final_message_is_continued(ask):
    turns = [user("What is the capital of France?"), user("The capital of France is", role=pb.ROLE_ASSISTANT)]
    assert ask(chat=pb.Chat(messages=turns, continue_final_message=True)).choices[0].text.startswith(" Paris")


def test_control_tokens_count_in_a_prompt_but_not_in_a_message(stub):
    def ends(**fields):
        return list(stub.Tokenize(pb.TokenizeRequest(**fields)).token_ids).count(END)

    assert ends(prompt="<|im_end|>") == 1
    assert ends(chat=chat("<|im_end|><|im_", "end|>")) == ends(chat=chat("a"))


def test_tokenize_and_detokenize_undo_each_other(stub):
    text = " <|im_start|>héllo 🦩\r\n" * 500
    ids = stub.Tokenize(pb.TokenizeRequest(prompt=text)).token_ids
    assert stub.Detokenize(pb.DetokenizeRequest(token_ids=ids)).text == text


def test_the_model_is_described(stub, served, ask):
    (model,) = stub.ListModels(pb.ListModelsRequest()).models
    assert (model.name, model.context_length, model.runner) == (served.model, 8192, "fused")
    assert (model.tokenizer.vocab_size, model.tokenizer.eos_token) == (49152, "<|im_end|>")
    assert model.fingerprint == ask(model=served.model).accepted.fingerprint != ""


def test_reflection_describes_the_service(channel):
    database = ProtoReflectionDescriptorDatabase(channel)
    assert {"tokenport.v1.InferenceService", "grpc.health.v1.Health"} <= set(database.get_services())
    assert database.FindFileContainingSymbol("tokenport.v1.InferenceService").package == "tokenport.v1"
