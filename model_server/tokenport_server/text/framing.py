"""The tokens of a text or a pair of texts, the special tokens around them, and what is cut to fit those."""

from collections.abc import Sequence
from itertools import groupby, takewhile

import tokenizers

from tokenport_server.engine.encoding import Input
from tokenport_server.text.tokenizer import Tokenizer


class TextReader:
    """Tokenizes a caller's text after the checkpoint's prompt. Only in the prompt do control tokens count as such."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._controls = tokenizer.control_tokens - {tokenizer.pretrained.unk_token_id}
        core = tokenizer.pretrained.backend_tokenizer
        self._plain = tokenizers.Tokenizer(core.model)  # the vocabulary is shared, not copied
        self._plain.normalizer, self._plain.pre_tokenizer = core.normalizer, core.pre_tokenizer
        self._plain.add_tokens([entry for _, entry in sorted(core.get_added_tokens_decoder().items())])
        self._plain.encode_special_tokens = True

    def read(self, text: str, prompt: str = "") -> list[int]:
        markers = self._tokenizer.markers.values() if prompt else ()
        end = max((prompt.rindex(marker) + len(marker) for marker in markers if marker in prompt), default=0)
        ids = self._plain.encode_batch_fast([prompt[end:] + text], add_special_tokens=False)[0].ids
        if not self._controls.isdisjoint(ids):
            ids = [piece for token in ids for piece in (self._spelled(token) if token in self._controls else [token])]
        return self._tokenizer.encode(prompt[:end]) + ids if end else ids

    def _spelled(self, token: int) -> list[int]:
        """A Unigram vocabulary, such as XLM-R's, also holds its control tokens as ordinary pieces."""
        name = self._tokenizer.pieces[token].decode()
        return [piece.id for part in (name[:1], name[1:]) for piece in self._plain.model.tokenize(part)]


class Frame:
    """Learns from a sample what the tokenizer does, so that a query is tokenized once for all its documents."""

    def __init__(self, tokenizer: Tokenizer, pair: bool) -> None:
        sample = tokenizer.pretrained.backend_tokenizer.encode("a", "a" if pair else None)
        self.cuts_left = tokenizer.pretrained.truncation_side == "left"
        self.size: int = sum(sample.special_tokens_mask)
        # Runs of (special tokens, or the number of a text; their token type).
        self._parts: list[tuple[list[int] | int, int]] = []
        marks = zip(sample.sequence_ids, sample.type_ids, sample.ids, strict=True)
        for (text, token_type), run in groupby(marks, lambda mark: mark[:2]):
            self._parts.append(([token for *_, token in run] if text is None else text, token_type))

    def around(self, texts: Sequence[list[int]]) -> Input:
        framed = Input([], [])
        for part, token_type in self._parts:
            tokens = texts[part] if isinstance(part, int) else part
            framed.tokens += tokens
            framed.types += [token_type] * len(tokens)
        return framed

    def cut(self, texts: Sequence[list[int]], limit: int) -> list[list[int]]:
        """The longer of a pair gives way first, down to half of the room."""
        room = max(limit - self.size, 0)
        sizes = [room]
        if len(texts) == 2:
            first, second = map(len, texts)
            shorter = min(first, second, room // 2)
            sizes = [room - shorter, shorter] if first > second else [shorter, room - shorter]
        return [
            text[max(len(text) - size, 0) :] if self.cuts_left else text[:size]
            for text, size in zip(texts, sizes, strict=True)
        ]


class TemplateFrame:
    """For an embedder that was trained on texts as its chat template renders them."""

    def __init__(self, tokenizer: Tokenizer, prompt: str) -> None:
        self._tokenizer = tokenizer
        self._opening = [{"role": "system", "content": prompt}] if prompt else []
        one, other = self.around("0"), self.around("a b")
        same = takewhile(lambda pair: pair[0] == pair[1], zip(reversed(one), reversed(other), strict=False))
        self._closing = len(list(same))

    def around(self, text: str) -> list[int]:
        messages = [*self._opening, {"role": "user", "content": text}]
        return self._tokenizer.pretrained.apply_chat_template(messages, sanitize_control_tokens=True, return_dict=False)

    def cut(self, tokens: list[int], limit: int) -> list[int]:
        """The template's closing tokens stay, since pooling may read only the last."""
        if len(tokens) <= limit:
            return tokens
        closing = limit if self._tokenizer.pretrained.truncation_side == "left" else min(self._closing, limit)
        return tokens[: limit - closing] + tokens[len(tokens) - closing :]
