"""An embedding or reranking model as callers see it: texts in, vectors or scores out."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tokenport_server.backends.contract import EncodingBackend
from tokenport_server.engine.encoding import EncodeRequest, Input
from tokenport_server.errors import Reason, RequestError
from tokenport_server.recipe import Recipe
from tokenport_server.text.framing import Frame
from tokenport_server.text.model import Job, ServedModel
from tokenport_server.text.request import Chat, Request

_MOST_CHARACTERS = 2_000_000  # in one text, since tokenizing it takes far more memory than it does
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
    def _frames(self) -> dict[int, Frame]:
        """By the number of texts."""
        return {1: Frame(self.tokenizer, pair=False), 2: Frame(self.tokenizer, pair=True)}

    @cached_property
    def _pooled_from(self) -> int:
        if self.recipe.pools_prompt or not self.recipe.prompt:
            return 0
        tokens = self.tokenize("")
        return len(tokens) - (tokens[-1] in self.tokenizer.control_tokens)  # a closing token follows the text

    def prepare(self, request: Request) -> Job:
        raise wrong_kind(self, "generation")

    def tokenize(self, prompt: str | Chat, add_special_tokens: bool = True) -> list[int]:
        """With special tokens, these are the tokens that Embed reads."""
        if isinstance(prompt, Chat):
            raise wrong_kind(self, "generation")
        if not add_special_tokens:
            return self._tokens(prompt, "prompt", truncate=False)
        return self._frames[1].around([self._tokens(self.recipe.prompt + prompt, "prompt", truncate=False)]).tokens

    def read_texts(self, texts: Sequence[str], truncate: bool) -> EncodeRequest:
        prompt = self.recipe.prompt
        return EncodeRequest([self._input([], prompt + text, f"inputs[{i}]", truncate) for i, text in enumerate(texts)])

    def read_pairs(self, query: str, documents: Sequence[str], truncate: bool) -> EncodeRequest:
        first = [self._tokens(self.recipe.prompt + query, "query", truncate)]
        if not truncate:
            self._check_length(len(first[0]) + self._frames[2].size, "The query", "query")
        return EncodeRequest(
            [self._input(first, text, f"documents[{i}]", truncate) for i, text in enumerate(documents)]
        )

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

    def _input(self, before: list[list[int]], text: str, field: str, truncate: bool) -> Input:
        texts = [*before, self._tokens(text, field, truncate)]
        frame = self._frames[len(texts)]
        framed = frame.around(frame.cut(texts, self.info.context_length) if truncate else texts, self._pooled_from)
        self._check_length(len(framed.tokens), f"{field} with the query" if before else field, field)
        if len(framed.tokens) <= framed.pooled_from:
            raise RequestError(f"{field} is empty.", field)
        if (token := max(framed.tokens)) >= self.info.vocab_size:
            raise RequestError(
                f"{field} has the token {self.tokenizer.decode([token])!r}, which the model lacks.", field
            )
        return framed

    def _tokens(self, text: str, field: str, truncate: bool) -> list[int]:
        if len(text) > _MOST_CHARACTERS:
            if not truncate:
                message = f"{field} has {len(text):,} characters; this model takes {self.info.context_length:,} tokens."
                raise RequestError(message, field, Reason.CONTEXT_LENGTH_EXCEEDED)
            text = text[-_MOST_CHARACTERS:] if self._frames[1].cuts_left else text[:_MOST_CHARACTERS]
        return self.tokenizer.encode(text)

    def _check_length(self, tokens: int, subject: str, field: str) -> None:
        if tokens > (limit := self.info.context_length):
            message = f"{subject} has {tokens:,} tokens; this model takes {limit:,}. Shorten it, or set truncate."
            raise RequestError(message, field, Reason.CONTEXT_LENGTH_EXCEEDED)


def kind_of(model: ServedModel) -> str:
    return model.recipe.kind if isinstance(model, ServedEncoder) else "generation"


def wrong_kind(model: ServedModel, wanted: str) -> RequestError:
    message = f"{model.name} {_PURPOSES[kind_of(model)]}. This request needs a model that {_PURPOSES[wanted]}."
    return RequestError(message, "model", Reason.UNSUPPORTED)
