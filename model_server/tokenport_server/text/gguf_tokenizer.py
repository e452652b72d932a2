"""The tokenizer that a GGUF file describes, built to give llama.cpp's tokens.

transformers has a conversion too, but it imports torch and knows few of the pre-tokenizers.
"""

import re
from collections.abc import Mapping, Sequence

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from tokenport_server.errors import StartupError
from tokenport_server.files.gguf import GgufFile
from tokenport_server.files.templates import gguf_templates
from tokenport_server.text.gguf_splits import SPLITS
from tokenport_server.text.tokenizer import Tokenizer

_KEY = "tokenizer.ggml."
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


def load_gguf_tokenizer(file: GgufFile) -> Tokenizer:
    from transformers import TokenizersBackend

    metadata, names = file.metadata, file.require(_KEY + "tokens")
    try:
        core, adds_bos = _build(file, {name: token for token, name in enumerate(names)})
    except StartupError:
        raise
    except Exception as error:  # the Rust library raises a bare Exception
        raise StartupError(f"The tokenizer in {file.path} is damaged: {' '.join(str(error).split())}") from error
    if metadata.get(_KEY + "normalizer.nfc") and core.normalizer is None:
        core.normalizer = normalizers.NFC()
    core.add_tokens(_added_tokens(file, names))

    ids = {role: metadata.get(f"{_KEY}{key}_token_id", -1) for role, key in _ROLES.items()}
    roles = {role: names[token] for role, token in ids.items() if 0 <= token < len(names)}
    pretrained = TokenizersBackend(tokenizer_object=core, **roles)
    if "bos_token" in roles and metadata.get(_KEY + "add_bos_token", adds_bos):
        bos = {"id": "BOS", "ids": [ids["bos_token"]], "tokens": [roles["bos_token"]]}
        pretrained.backend_tokenizer.post_processor = processors.TemplateProcessing("BOS $A", special_tokens=[bos])
    pretrained.chat_template = gguf_templates(file) or None
    return Tokenizer(pretrained)


def _build(file: GgufFile, vocabulary: dict[str, int]) -> tuple[tokenizers.Tokenizer, bool]:
    """Also whether such a tokenizer begins with BOS, for a file that does not say."""
    kind, metadata = file.require(_KEY + "model"), file.metadata
    if kind == "llama":
        merges = _merges_by_score(vocabulary, file.require(_KEY + "scores"))
        return _sentencepiece(vocabulary, merges, metadata.get(_KEY + "add_space_prefix", True)), True
    if kind == "gemma4":
        core = _sentencepiece(vocabulary, _listed_merges(file), adds_space=False)
        core.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
        return core, True
    name = metadata.get(_KEY + "pre")
    if kind == "gpt2" and not name:
        raise StartupError(
            f"{file.path} has no {_KEY}pre, which says how its text is cut into words, so its tokens would be wrong. "
            "Convert the model again with a current llama.cpp, or serve its transformers checkpoint."
        )
    if kind != "gpt2" or name not in SPLITS:
        raise StartupError(
            f"{file.path} has the tokenizer {name if kind == 'gpt2' else kind!r}, which is not supported. "
            "Serve the model's transformers checkpoint instead."
        )
    split = SPLITS[name]
    core = tokenizers.Tokenizer(models.BPE(vocabulary, _listed_merges(file), ignore_merges=split.whole_words))
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in split.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence([*cuts, to_bytes]), decoders.ByteLevel()
    return core, split.bos


def _sentencepiece(vocabulary: dict[str, int], merges: list[tuple[str, str]], adds_space: bool) -> tokenizers.Tokenizer:
    core = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    # A normalizer sees each stretch between control tokens alone, and llama.cpp puts a space before each.
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁")] * adds_space + [normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * adds_space)
    return core


def _listed_merges(file: GgufFile) -> list[tuple[str, str]]:
    cuts = ((merge, merge.index(" ", 1)) for merge in file.require(_KEY + "merges"))
    return [(merge[:at], merge[at + 1 :]) for merge, at in cuts]


def _merges_by_score(vocabulary: Mapping[str, int], scores: Sequence[float]) -> list[tuple[str, str]]:
    """SentencePiece joins first the two neighbours that make the token with the best score.

    Runs of spaces all have one score, and then the leftmost pair wins: so a longer left side comes first.
    """
    merges = [
        (-scores[token], -at, name[:at], name[at:])
        for name, token in vocabulary.items()
        for at in range(1, len(name))
        if name[:at] in vocabulary and name[at:] in vocabulary
    ]
    return [(left, right) for _, _, left, right in sorted(merges)]


def _added_tokens(file: GgufFile, names: Sequence[str]) -> list[AddedToken]:
    """Those that are found in a text before it is cut into words."""
    types = dict(enumerate(file.metadata.get(_KEY + "token_type", ())))
    types |= dict.fromkeys((token for token in file.end_tokens if token < len(names)), TokenType.CONTROL)
    # Phi-3's swallow the spaces after them. A file cannot say so, and llama.cpp goes by the model's name.
    is_phi3 = bool(re.search("phi-?3", file.metadata.get("general.name", "").lower()))
    return [
        AddedToken(
            names[token],
            special=kind != TokenType.USER_DEFINED,
            normalized=False,
            rstrip=is_phi3 and names[token] not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, kind in types.items()
        if kind in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
    ]
