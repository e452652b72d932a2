import base64
import json

import pytest
import sentencepiece

from tests.catalog.loading import load, write
from tests.processes import SMALL_MODEL
from tests.text.samples import byte_level
from tokenport_server.files.locating import locate
from tokenport_server.text.request import Chat, Message
from tokenport_server.text.tokenizer import load_tokenizer

TEMPLATE = "{% for message in messages %}{{ message.content }}\n{% endfor %}"


def test_a_folder_saved_on_windows_reads_as_a_clean_one(tmp_path):
    source, folder = locate(SMALL_MODEL, need="tokenizer"), tmp_path / "my model [2]"
    (folder / "additional_chat_templates").mkdir(parents=True)
    texts = {"chat_template.jinja": TEMPLATE, "additional_chat_templates/tool_use.jinja": "tools"}
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        texts[name] = json.dumps(json.loads((source / name).read_bytes()), indent=1)
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    tokenizer = load_tokenizer(folder, {})
    assert tokenizer.pretrained.chat_template == {"default": TEMPLATE, "tool_use": "tools"}
    assert (tokenizer.pieces, tokenizer.end_tokens) == (byte_level().pieces, byte_level().end_tokens)


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_a_sentencepiece_model_is_enough(tmp_path, model_type):
    lines = ["The harbour opens at dawn.", "The ferry leaves the harbour at noon, and comes back at dusk."]
    with open(tmp_path / "tokenizer.model", "wb") as file:
        settings = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=file,
            model_type="bpe",
            vocab_size=310,
            byte_fallback=True,
            **settings,
        )
    saved = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    model = load(write(tmp_path, {"config.json": {"model_type": model_type}, "tokenizer_config.json": saved}))
    oracle, text = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model")), "The ferry opens  at 東京\n"
    assert model.tokenize(text) == oracle.encode(text, add_bos=True)
    assert (model.detokenize(oracle.encode(text)), model.end_tokens) == (text, {oracle.eos_id()})


@pytest.mark.parametrize(
    ("version", "chat"),
    [
        ("v3", "<s>[INST]a[/INST]b</s>[INST]s\n\nc[/INST]"),
        ("v7", "<s>[SYSTEM_PROMPT]s[/SYSTEM_PROMPT][INST]a[/INST]b</s>[INST]c[/INST]"),
    ],
)
def test_a_tekken_file_is_enough(tmp_path, version, chat):
    pieces = [*(bytes([byte]) for byte in range(256)), b"ab"]
    tekken = {
        "config": {
            "pattern": r"\w+|\W",
            "default_vocab_size": 287,
            "default_num_special_tokens": 30,
            "version": version,
        },
        "vocab": [{"rank": at, "token_bytes": base64.b64encode(piece).decode()} for at, piece in enumerate(pieces)],
    }
    model = load(write(tmp_path, {"config.json": {"model_type": "mistral"}, "tekken.json": tekken}))
    assert (model.tokenize("abc[INST]"), model.end_tokens) == ([1, 30 + 256, 30 + ord("c"), 3], {2})
    turns = [("system", "s"), ("user", "a"), ("assistant", "b"), ("user", "c")]
    assert model.detokenize(model.tokenize(Chat(tuple(Message(*turn) for turn in turns)))) == chat
