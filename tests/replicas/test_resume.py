"""An answer that is cut anywhere, and resumed, equals the undisturbed one. No I/O happens here."""

import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.replicas.synthetic import hash_engine
from tokenport._pool.generation import Progress
from tokenport._whole import WholeAnswer
from tokenport.v1 import inference_pb2 as pb
from tokenport_server.errors import Reason, RequestError
from tokenport_server.rpc import requests, responses
from tokenport_server.text.answer import Delta

SCHEMA = json.dumps(
    {"properties": {"a": {"type": "string", "maxLength": 5}, "b": {"enum": [1, 22]}}, "required": ["a", "b"]}
    | {"type": "object", "additionalProperties": False}
)
CHAT = {"messages": [{"role": pb.ROLE_USER, "content": [{"text": "Hi"}]}]}
THINKING = CHAT | {"chat_template_kwargs": '{"think": true}'}
CALLING = {"tools": [{"name": "f", "parameters": SCHEMA}], "tool_choice": pb.TOOL_CHOICE_REQUIRED}
KINDS = {
    "stops": {"prompt": "Hi", "stop": ["abba", "bbb", "é"], "min_tokens": 2},
    "echo": {"prompt": "Hi there", "echo": True, "logprobs": 1},
    "scoring": {"prompt": "Hi there", "echo": True, "logprobs": 0, "max_tokens": 0},
    "schema": {"chat": CHAT, "output_format": {"json_schema": SCHEMA}, "logprobs": 1},
    "thought": {"chat": THINKING, "thinking_budget": 6, "stop": ["aba"]},
    "calls": {"chat": THINKING | CALLING, "thinking_budget": 3, "max_tokens": 90},
}


def request_of(model, kind, **fields):
    likely = {token: 5 for text in ("a", "b", "ab", "ba") for token in model.tokenize(text)}
    likely |= dict.fromkeys([*model.tokenize("é"), *model.end_tokens], 3)
    return pb.GenerateRequest(**{"max_tokens": 30, "logit_bias": likely, **KINDS[kind], **fields})


def events_of(model, request):
    job = model.prepare(requests.read_generate(request, b""))
    yield responses.accepted(job, model)
    engine = hash_engine(model.backend.vocabulary)
    engine.add(0, job.tokens)
    while not job.answer.done:
        assert engine.busy or not job.answer.needs_tokens
        for event in job.answer.fold([event for _, event in engine.step()]):
            if isinstance(event, Delta) and event.finish:
                engine.cancel(0, event.index)
            yield responses.stream_event(event, model.tokenizer, job.hidden_tokens)


def folded(events):
    async def fold():
        whole = WholeAnswer()
        for event in events:
            await whole.write(event)
        return whole.response()

    response = asyncio.run(fold())
    response.usage.cached_tokens = 0  # the one figure that is about the replica, not the answer
    return response


def resumed_after(model, request, received):
    progress = Progress(request, received[0].accepted)
    for event in received[1:]:
        progress.note(event)
    return progress.request()


@pytest.mark.parametrize("kind", KINDS)
@settings(derandomize=True, deadline=None, max_examples=12)
@given(seed=st.integers(0, 10**6), n=st.integers(1, 3), data=st.data())
def test_a_cut_at_any_event_changes_nothing(model, kind, seed, n, data):
    request = request_of(model, kind, seed=seed, n=n)
    events = list(events_of(model, request))
    undisturbed, cut = folded(events), 1
    for _ in range(2):
        cut = data.draw(st.just(len(events) - 1) | st.integers(cut, len(events) - 1))
        _, *rest = events_of(model, resumed_after(model, request, events[:cut]))
        events = events[:cut] + rest
        assert folded(events) == undisturbed


def test_the_requests_above_end_in_every_way(model):
    answers = [folded(events_of(model, request_of(model, kind, seed=1, n=8))) for kind in KINDS]
    choices = [choice for answer in answers for choice in answer.choices]
    assert {choice.finish_reason for choice in choices} == set(pb.FinishReason.values()[1:])
    assert all(any(getattr(choice, part) for choice in choices) for part in ("stop_string", "reasoning", "tool_calls"))


def test_a_picked_seed_and_id_are_kept_and_the_prompt_is_not_rendered_again(model):
    request = request_of(model, "calls")
    events = list(events_of(model, request))
    resumed = resumed_after(model, request, events[:3])
    resumed.chat.messages[0].content[0].text = "as if the date had changed"
    assert folded(events[:3] + list(events_of(model, resumed))[1:]) == folded(events)


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"fingerprint": "other"}, "resume.fingerprint"),
        ({"prompt_token_ids": []}, "resume.prompt_token_ids"),
        ({"prompt_token_ids": [1] * 5000}, "resume.prompt_token_ids"),
        ({"prompt_token_ids": [-1]}, "resume.prompt_token_ids"),
        ({"choices": []}, "resume.choices"),
        ({"choices": [{"token_ids": [10**6]}]}, "resume.choices[0]"),
        ({"choices": [{"token_ids": [1] * 31}]}, "resume.choices[0]"),
        ({"choices": [{"token_ids": [7]}]}, "resume.choices[0]"),
        ({"choices": [{"token_ids": [7, 1], "finished": True}]}, "resume.choices[0]"),
        ({"echoed": False}, "resume.choices[0]"),
    ],
)
def test_a_resume_that_cannot_be_true_is_refused(model, change, field):
    def prepare(**change):
        resume = {"fingerprint": model.fingerprint, "prompt_token_ids": [1], "choices": [{"token_ids": [1]}]}
        request = request_of(model, "echo", stop_token_ids=[7], resume=resume | {"echoed": True} | change)
        return model.prepare(requests.read_generate(request, b""))

    assert prepare().tokens.choices == {0: [1]}
    with pytest.raises(RequestError) as raised:
        prepare(**change)
    reason = Reason.FINGERPRINT_MISMATCH if "fingerprint" in change else Reason.INVALID_VALUE
    assert (raised.value.field, raised.value.reason) == (field, reason)


def test_tokens_that_break_the_format_fail_the_request(model):
    resume = {"fingerprint": model.fingerprint, "prompt_token_ids": [1], "choices": [{"token_ids": [1, 1]}]}
    with pytest.raises(RequestError, match="could not be enforced"):
        list(events_of(model, request_of(model, "schema", resume=resume)))
