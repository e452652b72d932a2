"""/v1/embeddings."""

import base64
import struct
from collections.abc import AsyncIterator, Sequence
from typing import Literal

from tokenport.v1 import inference_pb2 as pb
from tokenport_gateway.core.body import Body, Int32, JsonObject
from tokenport_gateway.core.errors import unsupported
from tokenport_gateway.core.refusals import ENCODING_FIELDS
from tokenport_gateway.core.routes import Context


class EmbeddingBody(Body, kw_only=True):
    input: str | list[str | int | list[int]]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Int32 | None = None
    truncate: bool | None = None
    parse_special: bool | None = None

    example = {"input": ["The harbour opens at dawn."]}
    refused = ENCODING_FIELDS

    def params(self) -> dict[str, str]:
        return {r"inputs(.*)": r"input\1"}


async def embed(body: EmbeddingBody, context: Context) -> JsonObject:
    """Return a vector for each text."""
    given = [body.input] if isinstance(body.input, str) else body.input
    texts = [text for text in given if isinstance(text, str)]
    if len(texts) < len(given):
        advice = "Send text; in LangChain, set check_embedding_ctx_length=False."
        raise unsupported("input", f"token ids are refused, since clients make them with another tokenizer. {advice}")
    request = await context.prepare(
        lambda: pb.EmbedRequest(
            model=body.model,
            inputs=texts,
            dimensions=body.dimensions,
            truncate=bool(body.truncate),
            parse_special=bool(body.parse_special),
        )
    )
    response = await context.pool.call("Embed", request)
    write = _base64 if body.encoding_format == "base64" else list

    async def data() -> AsyncIterator[JsonObject]:
        for index, embedding in enumerate(response.embeddings):
            yield {"object": "embedding", "index": index, "embedding": write(embedding.values)}

    tokens = response.usage.prompt_tokens
    return {
        "object": "list",
        "model": response.model,
        "data": data(),
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def _base64(values: Sequence[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(values)}f", *values)).decode()
