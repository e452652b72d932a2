"""An embedding or reranking model as callers see it: texts in, vectors or scores out."""

import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tokenport_server.backends.contract import EncodingBackend
from tokenport_server.engine.encoding import EncodeRequest, Input
from tokenport_server.errors import Reason, RequestError
from tokenport_server.files.recipe import Recipe
from tokenport_server.text.framing import Frame, TemplateFrame, TextReader
from tokenport_server.text.model import MOST_CHARACTERS, Job, ServedModel
from tokenport_server.text.request import Chat, Request

_PURPOSES = {
    "generation": "generates text (Generate, /v1/chat/completions)",
    "embedding": "makes embeddings (Embed, /v1/embeddings)",
    "reranking": "reranks documents (Rerank, /v1/rerank)",
}


@dataclass(frozen=True, kw_only=True)
class ServedEncoder(ServedModel):
    """`encode` belongs to the event loop. The other methods are pure, and may run in any thread."""

    backend: EncodingBackend
    recipe: Recipe

    @cached_property
    def _reader(self) -> TextReader:
        return TextReader(self.tokenizer)

    @cached_property
    def _frame(self) -> Frame:
        return Frame(self.tokenizer, pair=False)

    @cached_property
    def _pair_frame(self) -> Frame:
        return Frame(self.tokenizer, pair=True)

    @cached_property
    def _template_frame(self) -> TemplateFrame:
        return TemplateFrame(self.tokenizer, self.recipe.prompt)

    @cached_property
    def _pooled_from(self) -> int:
        if self.recipe.pools_prompt or self.recipe.templated or not self.recipe.prompt:
            return 0
        tokens = self.tokenize("")
        return len(tokens) - (tokens[-1] in self.tokenizer.control_tokens)  # a closing token follows the text

    def prepare(self, request: Request) -> Job:
        raise wrong_kind(self, "generation")

    def tokenize(self, prompt: str | Chat, add_special_tokens: bool | None = None) -> list[int]:
        """With special tokens, these are the tokens that Embed reads."""
        if isinstance(prompt, Chat):
            raise wrong_kind(self, "generation")
        text = self._bounded(prompt, "prompt", truncate=False)
        return self._reader.read(text) if add_special_tokens is False else self._single(text, truncate=False).tokens

    def read_texts(self, texts: Sequence[str], truncate: bool, parse_special: bool = False) -> EncodeRequest:
        if parse_special and self.recipe.templated:
            message = "parse_special does not go with a model that reads texts through its chat template."
            raise RequestError(message, "parse_special", Reason.UNSUPPORTED)
        inputs = []
        for index, text in enumerate(texts):
            field = f"inputs[{index}]"
            framed = self._single(self._bounded(text, field, truncate), truncate, parse_special)
            framed.pooled_from = self._pooled_from
            inputs.append(self._checked(framed, field, field))
        return EncodeRequest(inputs)

    def read_pairs(self, query: str, documents: Sequence[str], truncate: bool) -> EncodeRequest:
        frame, inputs = self._pair_frame, []
        first = self._reader.read(self._bounded(query, "query", truncate), self.recipe.prompt)
        if not truncate:
            self._checked(frame.around([first, []]), "query", "query")
        for index, document in enumerate(documents):
            field = f"documents[{index}]"
            pair = [first, self._reader.read(self._bounded(document, field, truncate))]
            framed = frame.around(frame.cut(pair, self.info.context_length) if truncate else pair)
            framed.pooled_from = self._pooled_from
            inputs.append(self._checked(framed, field, f"{field} with the query"))
        return EncodeRequest(inputs)

    async def encode(self, request: EncodeRequest) -> NDArray[np.float32]:
        """[inputs, values]. If the caller is cancelled, the engine drops what it has not begun."""
        rows: dict[int, bytes] = {}
        with closing(self.backend.encode(request)) as stream:
            while len(rows) < len(request.inputs):
                for event in await stream.read():
                    if event.error:
                        raise RequestError(event.error, reason=Reason.INTERNAL)
                    rows[event.index] = event.values
        return np.frombuffer(b"".join(rows[index] for index in range(len(rows))), np.float32).reshape(len(rows), -1)

    def shorten(self, vectors: NDArray[np.float32], dimensions: int) -> NDArray[np.float32]:
        kept = vectors[:, :dimensions]
        if dimensions < vectors.shape[1] and self.recipe.normalizes:
            return kept / np.linalg.norm(kept, axis=1, keepdims=True).clip(min=1e-12)
        return kept

    def _single(self, text: str, truncate: bool, parse_special: bool = False) -> Input:
        limit = self.info.context_length if truncate else sys.maxsize
        if self.recipe.templated:
            tokens = self._template_frame.cut(self._template_frame.around(text), limit)
            return Input(tokens, [0] * len(tokens))
        prompt = self.recipe.prompt
        tokens = self.tokenizer.encode(prompt + text) if parse_special else self._reader.read(text, prompt)
        return self._frame.around(self._frame.cut([tokens], limit))

    def _bounded(self, text: str, field: str, truncate: bool) -> str:
        if len(text) > MOST_CHARACTERS and not truncate:
            message = f"{field} has {len(text):,} characters; this model takes {self.info.context_length:,} tokens."
            raise RequestError(message, field, Reason.CONTEXT_LENGTH_EXCEEDED)
        return text[-MOST_CHARACTERS:] if self._frame.cuts_left else text[:MOST_CHARACTERS]

    def _checked(self, framed: Input, field: str, subject: str) -> Input:
        size, limit = len(framed.tokens), self.info.context_length
        if size > limit:
            message = f"{subject} has {size:,} tokens; this model takes {limit:,}. Shorten it, or set truncate."
            raise RequestError(message, field, Reason.CONTEXT_LENGTH_EXCEEDED)
        if size <= framed.pooled_from:
            raise RequestError(f"{field} is empty.", field)
        if (token := max(framed.tokens)) >= self.info.vocab_size:
            raise RequestError(f"{field} has {self.tokenizer.decode([token])!r}, a token that the model lacks.", field)
        return framed


def kind_of(model: ServedModel) -> str:
    return model.recipe.kind if isinstance(model, ServedEncoder) else "generation"


def wrong_kind(model: ServedModel, wanted: str) -> RequestError:
    message = f"{model.name} {_PURPOSES[kind_of(model)]}. This request needs a model that {_PURPOSES[wanted]}."
    return RequestError(message, "model", Reason.UNSUPPORTED)
