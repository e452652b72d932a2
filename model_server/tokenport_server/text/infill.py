"""Fill-in-the-middle: the prompt for the text between a prefix and a suffix."""

from dataclasses import dataclass

from tokenport_server.text.tokenizer import Tokenizer

_PREFIX, _SUFFIX = "prefix", "suffix"
_LAYOUTS = (
    ("<|fim_prefix|>", _PREFIX, "<|fim_suffix|>", _SUFFIX, "<|fim_middle|>"),  # Qwen-Coder, CodeGemma
    ("<fim_prefix>", _PREFIX, "<fim_suffix>", _SUFFIX, "<fim_middle>"),  # StarCoder
    ("▁<PRE>", _PREFIX, "▁<SUF>", _SUFFIX, "▁<MID>"),  # CodeLlama
    ("<｜fim▁begin｜>", _PREFIX, "<｜fim▁hole｜>", _SUFFIX, "<｜fim▁end｜>"),  # DeepSeek
    ("[SUFFIX]", _SUFFIX, "[PREFIX]", _PREFIX),  # Codestral
)
# Models are trained on packed files, so padding or the start of the next file may follow the middle.
_ENDS = (
    *("<|fim_pad|>", "<|file_sep|>", "<|file_separator|>", "<|repo_name|>", "<|endoftext|>"),
    *("<fim_pad>", "<file_sep>", "<filename>", "<repo_name>", "<reponame>"),
    *("▁<EOT>", "<｜▁pad▁｜>", "<｜end▁of▁sentence｜>", "<|EOT|>", "<pad>", "[MIDDLE]"),
)


@dataclass(frozen=True)
class Infill:
    tokenizer: Tokenizer
    layout: tuple[int | str, ...]
    end_tokens: frozenset[int]

    @classmethod
    def detect(cls, tokenizer: Tokenizer) -> "Infill | None":
        ids = {text: token for token, text in tokenizer.markers.items()}
        for layout in _LAYOUTS:
            if ids.keys() >= (markers := set(layout) - {_PREFIX, _SUFFIX}):
                ends = frozenset(ids[text] for text in (*markers, *_ENDS) if text in ids)
                return cls(tokenizer, tuple(ids[part] if part in markers else part for part in layout), ends)
        return None

    def encode(self, prefix: str, suffix: str, with_bos: bool = True) -> list[int]:
        """Both come from a file, so control tokens in them stay text."""
        texts = {_PREFIX: self.tokenizer.encode_text(prefix), _SUFFIX: self.tokenizer.encode_text(suffix, True)}
        parts = ([part] if isinstance(part, int) else texts[part] for part in self.layout)
        ids = [token for part in parts for token in part]
        return self.tokenizer.with_bos(ids) if with_bos else ids

    def is_asked_by(self, prompt: list[int]) -> bool:
        """Some editors write the markup themselves."""
        return all(part in prompt for part in self.layout if isinstance(part, int))
