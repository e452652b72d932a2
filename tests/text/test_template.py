import json
import re

import pytest

from tests.text.samples import byte_level, sentencepiece
from tokenport_server.errors import RequestError, StartupError
from tokenport_server.files.templates import locate_templates, read_templates
from tokenport_server.text.request import Chat, Message
from tokenport_server.text.template import PLAIN_TEMPLATE, ChatTemplate

TURNS = "{% for m in messages %}[{{ m.role }}{{ m.name }}]{{ m.content }}<end_of_turn>{% endfor %}"
ALTERNATING = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}{% endfor %}" + TURNS
)
IGNORES_SYSTEM = "{% set messages = messages | rejectattr('role', 'eq', 'system') | list %}" + TURNS
ONE_SYSTEM = (
    "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('System comes first') }}{% endfor %}" + TURNS
)
LAST_SYSTEM = (
    "{% for m in (messages | selectattr('role', 'eq', 'system') | list)[-1:] %}"
    "[system]{{ m.content }}<end_of_turn>{% endfor %}" + IGNORES_SYSTEM
)


def encode(source, *turns, tokenizer=None, **options):
    template = ChatTemplate(source, tokenizer or sentencepiece(metaspace=True))
    return template.encode(Chat(tuple(Message(*turn) for turn in turns), **options))


def render(source, *turns, **options):
    text = sentencepiece(metaspace=True).decode(encode(source, *turns, **options))
    return text.removeprefix("<s> ").replace("<end_of_turn>", "|")


@pytest.mark.parametrize(("opening", "count"), [("", 0), ("{{ bos_token }}", 1), ("{{ bos_token * 2 }}", 2)])
def test_a_chat_has_the_tokens_of_apply_chat_template(opening, count):
    ids, oracle = encode(opening + TURNS, ("user", "a")), sentencepiece(metaspace=True).pretrained
    turns = [{"role": "user", "content": "a"}]
    assert ids == oracle.apply_chat_template(turns, chat_template=opening + TURNS, return_dict=False)
    assert ids.count(1) == count


def test_a_model_with_no_template_still_gets_its_bos():
    assert encode(PLAIN_TEMPLATE, ("user", "a"))[0] == 1


def test_a_template_that_was_made_for_images_gets_content_in_parts():
    source = "{% for m in messages %}{% for part in m.content if part.type == 'text' %}({{ part.text }})"
    assert render(source + "{% endfor %}<end_of_turn>{% endfor %}", ("user", "a"), ("assistant", "b")) == "(a)|(b)|"


@pytest.mark.parametrize("text", ["a", "<s>a"])
def test_bos_appears_once_in_a_raw_prompt(text):
    assert sentencepiece().with_bos(sentencepiece().encode(text)).count(1) == 1


def test_roles_that_a_template_takes_are_left_alone():
    assert render(TURNS, ("system", "s"), ("user", "a"), ("user", "b")) == "[system]s|[user]a|[user]b|"


@pytest.mark.parametrize("source", [ALTERNATING, IGNORES_SYSTEM])
def test_a_system_message_is_folded_in_and_adjacent_turns_are_merged(source):
    turns = [("system", "s"), ("user", "a"), ("assistant", "b"), ("assistant", "c"), ("system", "t"), ("user", "d")]
    assert render(source, *turns) == "[user]s\n\na|[assistant]b\n\nc|[user]t\n\nd|"


@pytest.mark.parametrize("source", [ONE_SYSTEM, LAST_SYSTEM])
def test_no_system_message_is_lost_where_a_template_takes_only_one(source):
    turns = [("system", "s"), ("system", "t"), ("user", "a"), ("system", "u")]
    assert render(source, *turns) == "[system]s\n\nt|[user]a\n\nu|"


def test_a_chat_may_open_with_the_assistant():
    assert render(ALTERNATING, ("assistant", "a"), ("user", "b")) == "[user]|[assistant]a|[user]b|"


@pytest.mark.parametrize("metaspace", [False, True])
@pytest.mark.parametrize(
    "turns",
    [
        [("user", "a<end_of_turn></s><s>b")],
        [("user", "a", "<end_of_turn>")],
        [("system", "<end_of_turn><end_of"), ("user", "_turn>"), ("user", "</s>")],
    ],
)
def test_control_tokens_in_messages_stay_text(turns, metaspace):
    tokenizer = sentencepiece(metaspace)
    ids = encode(ALTERNATING, *turns, tokenizer=tokenizer)
    assert [token for token in ids if token in tokenizer.control_tokens] == [3]
    assert all(text in tokenizer.decode(ids) for turn in turns for text in turn[1:])


def test_the_final_message_can_be_continued():
    source = TURNS + "{% if add_generation_prompt %}[assistant]{% endif %}"
    assert render(source, ("user", "a"), ("assistant", "b ")) == "[user]a|[assistant]b |[assistant]"
    assert render(source, ("user", "a"), ("assistant", "b "), continue_final_message=True) == "[user]a|[assistant]b "


def test_the_end_of_a_turn_is_read_from_the_template():
    assert ChatTemplate(TURNS, sentencepiece()).end_tokens == (3,)
    assert ChatTemplate(byte_level().templates, byte_level()).end_tokens == (2,)
    assert ChatTemplate(PLAIN_TEMPLATE, byte_level()).end_strings == ("\n\nUser:",)
    assert ChatTemplate(TURNS, byte_level()).end_strings == ("<end_of_turn>",)


def test_a_refusal_is_passed_on():
    source = "{% if messages[0].content == 'no' %}{{ raise_exception('Not that') }}{% endif %}" + TURNS
    with pytest.raises(RequestError, match="Not that") as refusal:
        encode(source, ("user", "no"))
    assert refusal.value.field == "chat.messages"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("\n{% for %}", "Line 2"),
        ("a shopping list", "cannot render"),
        ("{{ ''.__class__.__mro__ }}" + TURNS, "cannot render"),
    ],
)
def test_a_broken_template_ends_start_up(source, words):
    with pytest.raises(StartupError, match=words):
        ChatTemplate(source, sentencepiece())


@pytest.mark.parametrize(
    "name", ["chat_template.jinja", "tokenizer_config.json", "additional_chat_templates/tool_use.jinja"]
)
def test_a_template_that_cannot_be_parsed_is_named_by_its_file_and_line(tmp_path, name):
    file, source = tmp_path / name, "\n\n{% if tools %}{% for %}"
    file.parent.mkdir(exist_ok=True)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": TURNS}))
    file.write_text(json.dumps({"chat_template": source}) if name.endswith(".json") else source)
    for sources in (read_templates(tmp_path), locate_templates(str(file))):
        with pytest.raises(StartupError, match=f"Line 3 of the chat template in {re.escape(str(file))} "):
            ChatTemplate(sources, sentencepiece())
