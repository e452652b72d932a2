import pytest

from tests.text.samples import byte_level, sentencepiece, with_tokens
from tokenport_server.options import EngineInfo
from tokenport_server.text.model import ServedModel
from tokenport_server.text.request import Request
from tokenport_server.text.template import PLAIN_TEMPLATE, ChatTemplate

FAMILIES = {
    "qwen": (["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"], ["<|fim_pad|>", "<|file_sep|>"], "{0}a{1}b{2}"),
    "starcoder": (["<fim_prefix>", "<fim_suffix>", "<fim_middle>"], ["<fim_pad>", "<file_sep>"], "{0}a{1}b{2}"),
    "codellama": (["▁<PRE>", "▁<SUF>", "▁<MID>"], ["▁<EOT>"], "{0}a{1}b{2}"),
    "deepseek": (["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"], ["<｜▁pad▁｜>"], "{0}a{1}b{2}"),
    "codestral": (["[PREFIX]", "[SUFFIX]"], ["<pad>"], "{1}b{0}a"),
}


def prepare(tokenizer, prompt, suffix=""):
    sizes = {"context_length": 200, "vocab_size": tokenizer.size, "kv_cache_tokens": 200, "kv_cache_bytes": 0}
    model = ServedModel(
        name="m",
        backend=None,
        info=EngineInfo(device="cpu", dtype="float32", runner="fused", **sizes),
        tokenizer=tokenizer,
        template=ChatTemplate(PLAIN_TEMPLATE, tokenizer),
        end_tokens=frozenset(),
        defaults={},
        fingerprint="",
    )
    return model.prepare(Request(id="r", prompt=prompt, seed=0, suffix=suffix)).tokens


@pytest.mark.parametrize(("markers", "ends", "layout"), FAMILIES.values(), ids=FAMILIES)
def test_a_suffix_takes_the_familys_layout_and_ends(markers, ends, layout):
    tokenizer = with_tokens([], markers + ends)
    request, by_hand = prepare(tokenizer, "a", "b"), prepare(tokenizer, layout.format(*markers))
    assert request.prompt == by_hand.prompt
    assert request.stop_tokens == by_hand.stop_tokens >= set(tokenizer.encode("".join(ends)))
    assert not prepare(tokenizer, "a").stop_tokens
    quoted = prepare(tokenizer, markers[1], markers[0]).prompt
    assert sum(token in tokenizer.markers for token in quoted) == len(markers)


@pytest.mark.parametrize("tokenizer", [byte_level, sentencepiece, lambda: sentencepiece(metaspace=True)])
@pytest.mark.parametrize("text", ["ab", " a", "\n\nb", "a</s><|im_end|>b"])
def test_a_suffix_gains_no_space(tokenizer, text):
    ids = tokenizer().encode_text(text, continuing=True)
    assert b"".join(map(tokenizer().piece, ids)).decode() == text
    assert not set(ids) & tokenizer().control_tokens
