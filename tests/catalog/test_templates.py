"""Where a chat template is found."""

import json

import pytest

from tests.catalog.loading import checkpoint, load, prepare, write
from tests.rpc.calls import chat
from tokenport_server.errors import StartupError

MINE = "{% for m in messages %}mine:{{ m.content }}</s>{% endfor %}"
FOR_TOOLS = (
    "{% for t in tools %}{{ t | tojson }}{% endfor %}{% for m in messages %}tools:{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}</s>{% endfor %}"
)


def rendered(model, **fields):
    return model.tokenizer.decode(prepare(model, chat=chat("a", **fields)).tokens.prompt)


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_a_processors_template_serves_where_the_tokenizer_has_none(tmp_path, name):
    assert rendered(load(checkpoint(tmp_path, {name: {"chat_template": MINE}}))) == "mine:a</s>"
    write(tmp_path, {"chat_template.jinja": MINE.replace("mine", "own")})
    assert rendered(load(tmp_path)) == "own:a</s>"


def test_named_templates_need_a_default(tmp_path):
    with pytest.raises(StartupError, match="named rag, and none is the default"):
        load(checkpoint(tmp_path, {"additional_chat_templates/rag.jinja": MINE}))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("chat_template.json", {"chat_template": MINE}),
        ("tokenizer_config.json", {"chat_template": [{"name": "default", "template": MINE}], "eos_token": "</s>"}),
        ("saved.txt", "\ufeff" + json.dumps({"chat_template": MINE})),
        ("mine.jinja", MINE),
    ],
)
def test_the_flag_takes_jinja_or_the_json_that_holds_it(tmp_path, name, content):
    file = write(tmp_path, {name: content}) / name
    assert rendered(load(checkpoint(tmp_path / "model"), chat_template=str(file))) == "mine:a</s>"


def test_the_flag_takes_another_models_template_for_tools_too(tmp_path):
    other = write(
        tmp_path / "other", {"chat_template.jinja": MINE, "additional_chat_templates/tool_use.jinja": FOR_TOOLS}
    )
    model = load(checkpoint(tmp_path / "model"), chat_template=str(other))
    assert rendered(model) == "mine:a</s>"
    assert "tools:" in rendered(model, tools=[{"name": "tide"}])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"messages": "{{ messages }}"}, "has no chat template"),
        ({"chat_template": 7}, "neither"),
        (MINE, "Cannot read"),
    ],
)
def test_a_json_file_is_never_taken_for_jinja(tmp_path, content, words):
    write(tmp_path, {"mine.json": content})
    with pytest.raises(StartupError, match=words):
        load(checkpoint(tmp_path / "model"), chat_template=str(tmp_path / "mine.json"))


@pytest.mark.parametrize("name", ["mine.jinja", "chatml", "tempaltes/mine.jinja", "templates/mien", "./absent"])
def test_a_mistyped_path_is_not_looked_up_on_the_hub(tmp_path, monkeypatch, name):
    monkeypatch.chdir(write(tmp_path, {"templates/mine": MINE}))
    monkeypatch.setattr("huggingface_hub.model_info", lambda *_, **__: pytest.fail("the hub was asked"))
    with pytest.raises(StartupError, match=f"no file '{name}'"):
        load(checkpoint(tmp_path / "model"), chat_template=name)
