"""A model's tokenizer, and the bytes that each of its tokens stands for."""

import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import tokenizers

from tokenport_server.errors import StartupError
from tokenport_server.files.locating import read_settings
from tokenport_server.files.templates import read_templates
from tokenport_server.text.tekken import load_tekken

# transformers takes a second to import. That is left until a tokenizer loads, when the engine is already starting.
if TYPE_CHECKING:
    from transformers import TokenizersBackend

_FILES = (
    *(
        "config.json",
        "*token*.json",
        "tokenizer.*",
        "tekken.json",
        "vocab.*",
        "merges.txt",
        "*.model",
        "*.tiktoken",
        "*.py",
    ),
    *("chat_template.*", "additional_chat_templates/*"),
)
_VOCABULARIES = ("*token*.json", "tekken.json", "*.tiktoken", "vocab.*", "*.model")


class Tokenizer:
    """Never changes once built, so any thread may use it."""

    def __init__(self, pretrained: "TokenizersBackend") -> None:
        self.pretrained = pretrained
        self._core: tokenizers.Tokenizer = pretrained.backend_tokenizer
        # A prompt is never cut or padded, whatever the tokenizer was saved with.
        self._core.no_truncation()
        self._core.no_padding()
        pretrained.model_max_length = 2**62

        added = self._core.get_added_tokens_decoder()
        self.markers = {token: entry.content for token, entry in added.items() if entry.content.strip("▁ \t\r\n")}
        longest_first = sorted(self.markers.values(), key=len, reverse=True)
        self._any_marker = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self.control_tokens = frozenset(token for token, entry in added.items() if entry.special)
        self.end_tokens = () if pretrained.eos_token_id is None else (pretrained.eos_token_id,)

        names = {token: name for name, token in self._core.get_vocab().items()}
        self.size = max(names) + 1
        self.missing = tuple(token for token in range(self.size) if token not in names)
        spell = _speller(self._core.decoder)
        self.pieces = [spell(names[token]) if token in names else b"" for token in range(self.size)]
        for token, entry in added.items():
            self.pieces[token] = entry.content.encode() if token in self.markers else self.pieces[token]
        self.longest_piece = max(map(len, self.pieces))

        sample = self._core.encode("a")
        # Only what comes before a text counts: an end token after a prompt would close it instead of continuing it.
        self._opening: list[int] = sample.ids[: [*sample.special_tokens_mask, 0].index(0)]
        # SentencePiece puts a space before a text, which is no part of it.
        plain = self.encode("a")
        self.adds_space = self._join(plain).startswith(b" ") and not self._core.decode(plain).startswith(" ")

    @property
    def templates(self) -> dict[str, str]:
        """Its chat templates, by name."""
        saved = self.pretrained.chat_template or {}
        return {"default": saved} if isinstance(saved, str) else saved

    def encode(self, text: str) -> list[int]:
        """The text's own tokens. Control tokens in it count as such."""
        # Only the batch call lets other threads run meanwhile.
        return self._core.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def encode_text(self, text: str, continuing: bool = False) -> list[int]:
        """Control tokens in it stay text. If `continuing`, SentencePiece puts no space before it."""
        lead = "\n" if continuing and self.adds_space else ""
        ids = self.pretrained(self.as_text(lead + text), add_special_tokens=False, sanitize_control_tokens=True)
        return ids["input_ids"][len(self.encode(lead)) :]

    def as_text(self, text: str) -> str:
        """Marks the added tokens in a text, as transformers does to keep them from counting as such."""
        from transformers.utils.chat_template_utils import mark_control_tokens

        return mark_control_tokens(text, self._any_marker)

    def with_bos(self, ids: list[int]) -> list[int]:
        """Begin with BOS, if this tokenizer begins texts so and the ids do not have it yet."""
        return ids if ids[: len(self._opening)] == self._opening else self._opening + ids

    def decode(self, ids: Iterable[int]) -> str:
        """A whole text, with control tokens spelled out."""
        text = self._join(ids).decode(errors="replace")
        return text.removeprefix(" ") if self.adds_space else text

    def piece(self, token: int) -> bytes:
        """Empty for a row of the model that the tokenizer lacks."""
        return self.pieces[token] if token < self.size else b""

    def to_json(self) -> str:
        return self._core.to_str()

    def _join(self, ids: Iterable[int]) -> bytes:
        return b"".join([self.pieces[token] for token in ids])


def load_tokenizer(folder: Path, config: Mapping[str, Any], trust_remote_code: bool = False) -> Tokenizer:
    """Load a checkpoint's tokenizer. `config` is its config.json."""
    import transformers

    if not any(file for pattern in _VOCABULARIES for file in folder.glob(pattern)):
        raise StartupError(f"{folder} has no tokenizer. Save one there with tokenizer.save_pretrained().")
    try:
        with TemporaryDirectory() as scratch:
            pretrained = _load_pretrained(_copy_files(folder, Path(scratch, folder.name)), trust_remote_code)
    except Exception as error:  # the Rust library raises a bare Exception
        raise StartupError(f"Cannot load the tokenizer in {folder}: {' '.join(str(error).split())}") from error
    if not isinstance(pretrained, transformers.TokenizersBackend):
        raise StartupError(f"The tokenizer in {folder} cannot be served without a tokenizer.json. Convert it to one.")
    # Older checkpoints leave these names to their tokenizer's class, which is not used here.
    for role in ("bos_token", "eos_token"):
        token = config.get(f"{role}_id")
        if getattr(pretrained, role) is None and isinstance(token, int) and token in pretrained.added_tokens_decoder:
            setattr(pretrained, role, pretrained.convert_ids_to_tokens(token))
    pretrained.chat_template = read_templates(folder) or pretrained.chat_template
    return Tokenizer(pretrained)


def _load_pretrained(copy: Path, trust_remote_code: bool) -> Any:
    import transformers

    # tokenizer.json is what the model was trained on. AutoTokenizer rebuilds it and may drop steps, and imports torch.
    if (copy / "tokenizer.json").exists():
        return transformers.TokenizersBackend.from_pretrained(copy, trust_remote_code=trust_remote_code)
    if (copy / "tekken.json").exists():
        return load_tekken(copy / "tekken.json")
    # LlamaTokenizer ranks merges by id, and so cuts runs of spaces otherwise than SentencePiece does.
    saved = read_settings(copy / "tokenizer_config.json")
    is_llama = saved.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast") and "auto_map" not in saved
    if is_llama and saved.get("add_prefix_space") is not False:
        return transformers.TokenizersBackend.from_pretrained(copy, legacy=bool(saved.get("legacy")))
    return transformers.AutoTokenizer.from_pretrained(copy, trust_remote_code=trust_remote_code)


def _copy_files(folder: Path, copy: Path) -> Path:
    """transformers refuses JSON that an editor gave a byte order mark, and puts a template's into every prompt."""
    for file in filter(Path.is_file, {file for pattern in _FILES for file in folder.glob(pattern)}):
        target = copy / file.relative_to(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(file.read_bytes().removeprefix(BOM_UTF8))
    return copy


def _speller(decoder: Any) -> Callable[[str], bytes]:
    """How to get from a token's name to its bytes in the middle of a text.

    A decoder returns only whole characters, so tokens that can hold part of one are read here.
    """
    if decoder is None:
        return lambda name: f" {name}".encode()
    if decoder.decode(["Ã", "©"]) == "é":
        return _byte_level_speller()
    has_byte_tokens = decoder.decode(["<0xC3>", "<0xA9>"]) == "é"
    # Decoders treat a text's two ends specially, so each token is decoded between two others.
    before = len(decoder.decode(["a"]))
    after = len(decoder.decode(["a", "a"])) - before
    byte_token = re.compile("<0x([0-9A-Fa-f]{2})>")

    def spell(name: str) -> bytes:
        if has_byte_tokens and (match := byte_token.fullmatch(name)):
            return bytes.fromhex(match[1])
        return decoder.decode(["a", name, "a"])[before:-after].encode()

    return spell


def _byte_level_speller() -> Callable[[str], bytes]:
    # Printable Latin-1 characters stand for themselves, and those from U+0100 on for the other bytes, in order.
    alphabet = sorted(map(ord, tokenizers.pre_tokenizers.ByteLevel.alphabet()))
    table = dict(zip((code for code in alphabet if code > 255), sorted(set(range(256)) - set(alphabet)), strict=True))
    characters = frozenset(map(chr, alphabet))
    return lambda name: name.translate(table).encode("latin-1") if characters.issuperset(name) else name.encode()
