"""/v1/rerank, in the shape that Cohere and Jina share, and Cohere's /v2/rerank."""

import msgspec

from tokenport.v1 import inference_pb2 as pb
from tokenport_gateway.core.body import Body, Int32, JsonObject
from tokenport_gateway.core.refusals import ENCODING_FIELDS
from tokenport_gateway.core.routes import Context


class Document(msgspec.Struct):
    text: str


class RerankBody(Body, kw_only=True):
    query: str
    documents: list[str | Document]
    top_n: Int32 | None = None
    return_documents: bool | None = None
    truncate: bool | None = None

    example = {"query": "Where is Oslo?", "documents": ["Lima is in Peru.", "Oslo is in Norway."]}
    refused = ENCODING_FIELDS


class CohereBody(RerankBody, kw_only=True):
    """The second version cuts a long document, and returns none."""

    return_documents: bool | None = False
    truncate: bool | None = True


async def rerank(body: RerankBody, context: Context) -> JsonObject:
    """Order documents by their relevance to a query."""
    texts = [document if isinstance(document, str) else document.text for document in body.documents]
    fields: JsonObject = {"model": body.model, "query": body.query, "top_n": body.top_n, "truncate": body.truncate}
    request = await context.prepare(lambda: pb.RerankRequest(documents=texts, **fields))
    response = await context.pool.call("Rerank", request)
    results = [{"index": result.index, "relevance_score": result.score} for result in response.results]
    if body.return_documents is not False:
        for result in results:
            result["document"] = {"text": texts[result["index"]]}
    tokens = response.usage.prompt_tokens
    return {
        "id": f"rerank-{context.request_id}",
        "model": response.model,
        "results": results,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
