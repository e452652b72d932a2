"""What a GGUF file says of itself is honoured, or stops the load by name."""

import gguf
import pytest

from tests.catalog.loading import load, prepare
from tests.gguf.files import byte_vocabulary
from tests.rpc.calls import chat
from tokenport_server.errors import StartupError

TEMPLATE = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"


def write_header(folder, changes):
    vocabulary = byte_vocabulary() | {"bos_token_id": 1, "eos_token_id": 2, "add_bos_token": True}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    writer = gguf.GGUFWriter(folder / "m.gguf", "qwen3")
    for key, value in (metadata | {"tokenizer.chat_template": TEMPLATE} | changes).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return folder / "m.gguf"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"tokenizer.ggml.pre": None}, "no tokenizer.ggml.pre"),
        ({"tokenizer.ggml.model": "llama"}, "no tokenizer.ggml.scores"),
        ({"qwen3.pooling_type": 3}, "qwen3.pooling_type"),
        ({"qwen3.attention.causal": False}, "qwen3.attention.causal"),
        ({"general.sampling.mirostat": 2}, "mirostat"),
    ],
)
def test_a_file_that_would_answer_wrongly_is_refused(tmp_path, changes, words):
    with pytest.raises(StartupError, match=words):
        load(write_header(tmp_path, changes))


def test_its_penalty_and_suppressed_tokens_are_defaults(tmp_path):
    sampling = {"general.sampling.penalty_repeat": 1.1, "general.sampling.penalty_last_n": 64}
    model = load(write_header(tmp_path, {**sampling, "tokenizer.ggml.suppress_tokens": [9], "qwen3.pooling_type": 0}))
    sampling = prepare(model, prompt="a").tokens.sampling
    assert (sampling.repetition_penalty, sampling.penalty_window, sampling.logit_bias) == (1.1, 64, {9: float("-inf")})


def test_its_normalizer_applies(tmp_path):
    model = load(write_header(tmp_path, {"tokenizer.ggml.normalizer.nfc": True}))
    assert model.tokenize("e\u0301") == model.tokenize("\u00e9")


@pytest.mark.parametrize(
    ("maker", "opening", "count"),
    [(None, "", 0), ("Unsloth", "", 1), ("Unsloth", "{{ bos_token }}", 1), ("Unsloth", "<s>", 1)],
)
def test_a_chat_has_bos_only_if_its_template_was_written_with_one(tmp_path, maker, opening, count):
    file = write_header(tmp_path, {"general.quantized_by": maker, "tokenizer.chat_template": opening + TEMPLATE})
    assert prepare(load(file), chat=chat("a")).tokens.prompt.count(1) == count
