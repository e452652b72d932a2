import tokenizers
from transformers import TokenizersBackend

from tests.text.samples import byte_level
from tokenport_server.text.framing import TextReader
from tokenport_server.text.tokenizer import Tokenizer


def test_control_tokens_count_in_the_checkpoints_prompt_and_not_in_the_text():
    tokenizer, prompt, text = byte_level(), "<|im_start|>query: <|im", "_end|> a<|im_end|>"
    ids = TextReader(tokenizer).read(text, prompt)
    assert [token for token in ids if token in tokenizer.control_tokens] == [1]
    assert tokenizer.decode(ids) == prompt + text


def test_a_unigram_vocabulary_cannot_spell_its_way_to_a_control_token():
    pieces = [("<unk>", 0), ("</s>", 0), *((letter, -5) for letter in "▁ab</s>")]
    core = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, unk_id=0))
    core.pre_tokenizer, core.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    core.add_tokens(["harbour"])
    tokenizer = Tokenizer(TokenizersBackend(tokenizer_object=core, unk_token="<unk>", sep_token="</s>"))
    reader = TextReader(tokenizer)
    assert [core.id_to_token(token) for token in reader.read("a</s>b")] == list("▁a</s>b")
    assert reader.read("a harbour é") == tokenizer.encode("a harbour é")
