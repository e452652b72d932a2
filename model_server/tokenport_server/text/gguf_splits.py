"""How a byte-level vocabulary cuts text into words, by the name that a GGUF file gives its pre-tokenizer."""

from dataclasses import dataclass

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_SUFFIX}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class Split:
    patterns: tuple[str, ...]  # each cuts the pieces that those before it have left
    whole_words: bool = False  # a word that is a token needs no merges
    bos: bool = False  # where the file does not say


_GROUPS = {
    "default": Split((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais trillion exaone4 granite-docling gigachat mellum": Split((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Split((_DIGIT, _GPT2)),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 lfm2 midm-2.0": Split((_words(_THREE_DIGITS),), True, True),
    "glm4 glm5": Split((_words(_THREE_DIGITS),), True),
    "dbrx smaug-bpe chatglm-bpe": Split((_words(_THREE_DIGITS),)),
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan solar-open megrez kormo grok-2": Split((_words(_DIGIT),)),
    "qwen35": Split((_words(_DIGIT, r"\p{L}\p{M}"),)),
    "tekken pixtral": Split((_cased_words(_DIGIT),), True, True),
    "gpt-4o llama4 minimax-m2 kanana2": Split((_cased_words(_THREE_DIGITS, _SUFFIX + "?"),)),
    "falcon": Split((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "bloom poro-chat gpt3-finnish": Split((r" ?[^(\s|.,!?…。，、।۔،)]+",)),
    "deepseek-coder": Split(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", _DIGIT)
    ),
    "deepseek-v3 hunyuan-dense": Split(
        (
            _THREE_DIGITS,
            "[\u4e00-\u9fa5\u3040-\u30ff]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
        )
    ),
}
SPLITS = {name: split for names, split in _GROUPS.items() for name in names.split()}
