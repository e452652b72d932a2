"""The calls of InferenceService."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import closing
from typing import TypeVar

from google.protobuf.message import Message

from tokenport.v1 import inference_pb2 as pb
from tokenport_server.rpc import requests, responses
from tokenport_server.rpc.catalog import Catalog
from tokenport_server.rpc.status import Context, reports_errors

Result = TypeVar("Result")

# A request of this size takes about a millisecond to tokenize, which is little more than handing it to a thread.
_MOST_BYTES_ON_THE_LOOP = 2048


class InferenceService:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    @reports_errors
    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        whole = responses.WholeAnswer()
        await self._generate(request, whole.write)
        return whole.response()

    @reports_errors
    async def GenerateStream(self, request: pb.GenerateRequest, context: Context) -> None:
        await self._generate(request, context.write)

    @reports_errors
    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        model = self._catalog.find(request.model)
        special = request.add_special_tokens or not request.HasField("add_special_tokens")
        ids = await _compute(request, lambda: model.tokenize(requests.read_text(request), special))
        return pb.TokenizeResponse(token_ids=ids)

    @reports_errors
    async def Detokenize(self, request: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeResponse:
        model = self._catalog.find(request.model)
        return pb.DetokenizeResponse(text=await _compute(request, lambda: model.detokenize(list(request.token_ids))))

    @reports_errors
    async def Embed(self, request: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        requests.refuse_call("Embed")

    @reports_errors
    async def Rerank(self, request: pb.RerankRequest, context: Context) -> pb.RerankResponse:
        requests.refuse_call("Rerank")

    @reports_errors
    async def ListModels(self, request: pb.ListModelsRequest, context: Context) -> pb.ListModelsResponse:
        return pb.ListModelsResponse(models=map(responses.describe, self._catalog.models()))

    async def _generate(
        self, request: pb.GenerateRequest, write: Callable[[pb.GenerateStreamResponse], Awaitable[None]]
    ) -> None:
        model = self._catalog.find(request.model)
        job = await _compute(request, lambda: model.prepare(requests.read_generate(request)))
        await model.try_grammar(job)
        # gRPC cancels this task when the caller leaves or its deadline passes, and closing frees the sequences.
        with closing(model.generate(job)) as generation:
            await write(responses.accepted(job, model))
            async for events in generation:
                for event in events:
                    await write(responses.stream_event(event, model.tokenizer))


async def _compute(request: Message, work: Callable[[], Result]) -> Result:
    """Do work that grows with the request's size, without holding up the open streams."""
    return work() if request.ByteSize() <= _MOST_BYTES_ON_THE_LOOP else await asyncio.to_thread(work)
