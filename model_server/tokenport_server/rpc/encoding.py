"""Embed and Rerank, from their requests to their responses."""

from collections.abc import Sized

import numpy as np

from tokenport.v1 import inference_pb2 as pb
from tokenport_server.engine.encoding import EncodeRequest
from tokenport_server.errors import RequestError
from tokenport_server.rpc.offload import compute
from tokenport_server.text.encoder import ServedEncoder, wrong_kind
from tokenport_server.text.model import ServedModel
from tokenport_server.text.settings import Range

_TOP_N = Range(1, whole=True)


async def embed(served: ServedModel, request: pb.EmbedRequest, tenant: bytes) -> pb.EmbedResponse:
    model = _require(served, "embedding")
    _check_count(request.inputs, "inputs")
    dimensions = request.dimensions if request.HasField("dimensions") else model.info.output_size
    Range(1, model.info.output_size, whole=True).check("dimensions", dimensions)
    job = await compute(request, lambda: model.read_texts(request.inputs, request.truncate, request.parse_special))
    vectors = await model.encode(EncodeRequest(job.inputs, tenant))

    def respond() -> pb.EmbedResponse:
        response = pb.EmbedResponse(model=model.name, usage=_usage(job))
        for vector in model.shorten(vectors, dimensions):
            response.embeddings.add(values=vector.tolist())
        return response

    return await compute(request, respond)


async def rerank(served: ServedModel, request: pb.RerankRequest, tenant: bytes) -> pb.RerankResponse:
    model = _require(served, "reranking")
    _check_count(request.documents, "documents")
    top_n = request.top_n if request.HasField("top_n") else len(request.documents)
    _TOP_N.check("top_n", top_n)
    if not request.query:
        raise RequestError("query is empty.", "query")
    job = await compute(request, lambda: model.read_pairs(request.query, request.documents, request.truncate))
    scores = (await model.encode(EncodeRequest(job.inputs, tenant)))[:, 0]
    best = np.argsort(-scores, kind="stable")[:top_n].tolist()
    results = [pb.RankedDocument(index=index, score=float(scores[index])) for index in best]
    return pb.RerankResponse(model=model.name, results=results, usage=_usage(job))


def _require(model: ServedModel, kind: str) -> ServedEncoder:
    if isinstance(model, ServedEncoder) and model.recipe.kind == kind:
        return model
    raise wrong_kind(model, kind)


def _check_count(texts: Sized, field: str) -> None:
    if not texts:
        raise RequestError(f"{field} has no texts; give at least one.", field)


def _usage(job: EncodeRequest) -> pb.Usage:
    return pb.Usage(prompt_tokens=sum(len(each.tokens) for each in job.inputs))
