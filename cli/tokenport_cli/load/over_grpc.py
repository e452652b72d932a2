"""Streams from a model server, with no gateway between."""

import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import grpc
from google.protobuf import json_format

from tokenport._pool import CHANNEL_OPTIONS
from tokenport.v1 import inference_pb2 as pb
from tokenport.v1.inference_pb2_grpc import InferenceServiceStub
from tokenport_cli.load.workload import Ask, LoadError, Received, Target


@asynccontextmanager
async def connect(target: Target, fields: Mapping[str, Any]) -> AsyncIterator[Ask]:
    try:
        shared = json_format.ParseDict(dict(fields), pb.GenerateRequest(model=target.model))
    except json_format.ParseError as error:
        raise LoadError(f"The extra body does not fit a GenerateRequest: {str(error).splitlines()[0]}") from None
    metadata = [("authorization", f"Bearer {target.api_key}")] if target.api_key else []
    async with grpc.aio.insecure_channel(target.url.removeprefix("grpc://").rstrip("/"), CHANNEL_OPTIONS) as channel:
        stub = InferenceServiceStub(channel)

        async def ask(prompt: list[int]) -> Received:
            request = pb.GenerateRequest(token_ids=pb.TokenIds(ids=prompt))
            request.MergeFrom(shared)
            try:
                return await _read(stub.GenerateStream(request, metadata=metadata))
            except grpc.RpcError as error:
                raise LoadError(f"{error.code().name}: {error.details()}") from None

        yield ask


async def _read(events: AsyncIterator[pb.GenerateStreamResponse]) -> Received:
    arrivals: list[float] = []
    tokens = None
    async for event in events:
        if event.HasField("usage"):
            tokens = event.usage.completion_tokens
        elif event.delta.token_ids:
            arrivals.append(time.perf_counter())
    if tokens is None or not arrivals:
        raise LoadError("The stream ended before its answer did.")
    return Received(arrivals, tokens)
