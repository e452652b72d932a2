"""`add_special_tokens` and `skip_special_tokens`, from the protobuf request on."""

import pytest

from tests.catalog.loading import checkpoint, load, prepare
from tests.rpc.calls import chat
from tokenport_server.engine.messages import Score, TokenMade
from tokenport_server.rpc.responses import stream_event


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    return load(checkpoint(tmp_path_factory.mktemp("model"), {"chat_template.jinja": template}))


@pytest.mark.parametrize(("given", "in_text", "in_chat"), [(None, 1, 0), (True, 1, 1), (False, 0, 0)])
def test_bos_is_added_as_asked(model, given, in_text, in_chat):
    inputs = {"prompt": "a"}, {"chat": chat("a")}, {"token_ids": {"ids": [5]}}
    prompts = [prepare(model, add_special_tokens=given, **each).tokens.prompt for each in inputs]
    assert [prompt.count(1) for prompt in prompts] == [in_text, in_chat, 0]


@pytest.mark.parametrize(("skip", "text"), [(None, "ab"), (True, "ab"), (False, "a<end_of_turn>b")])
def test_control_tokens_are_shown_as_asked_but_never_the_end(model, skip, text):
    job = prepare(model, prompt="a", skip_special_tokens=skip, logprobs=0)
    tokens = model.tokenizer.pretrained.convert_tokens_to_ids(["a", "<end_of_turn>", "b", "</s>"])
    made = [TokenMade(0, token, Score(0, []), "stop" if token == 2 else None) for token in tokens]
    delta = stream_event(job.answer.fold(made)[0], model.tokenizer, job.hidden_tokens).delta
    assert delta.text == text == "".join(entry.token.decode() for entry in delta.logprobs if not entry.control)
