"""The calls of InferenceService."""

from collections.abc import AsyncIterator, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    closing,
    contextmanager,
    nullcontext,
)
from functools import partial
from typing import Any

from tokenport._keys import ADMIN_NAME
from tokenport._whole import WholeAnswer
from tokenport.v1 import inference_pb2 as pb
from tokenport_server.catalog.catalog import Catalog
from tokenport_server.limits import RequestLimits
from tokenport_server.rpc import encoding, requests, responses
from tokenport_server.rpc.access import Callers, check_admin
from tokenport_server.rpc.admission import Admission, Place
from tokenport_server.rpc.feeds import Feeds
from tokenport_server.rpc.images import ImageReader, Images, Parts, image_parts
from tokenport_server.rpc.offload import compute, compute_echo
from tokenport_server.rpc.request_log import Write
from tokenport_server.rpc.sizes import check_sizes
from tokenport_server.rpc.stall import impatient_writer
from tokenport_server.rpc.status import Context, reports_errors
from tokenport_server.rpc.watch import Call, Watch
from tokenport_server.text.answer import Echo
from tokenport_server.text.loosening import prepared, tried
from tokenport_server.text.model import ServedModel


class InferenceService:
    def __init__(
        self,
        catalog: Catalog,
        admin_key: str | None,
        watch: Watch,
        limits: RequestLimits,
        admission: Admission,
        callers: Callers,
    ) -> None:
        self._catalog = catalog
        self._admin_key = admin_key
        self._watch = watch
        self._limits = limits
        self._admission = admission
        self._callers = callers
        self._images = ImageReader(limits)
        self._feeds = Feeds()

    @reports_errors
    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        whole = WholeAnswer()
        await self._generate("Generate", request, context, nullcontext(whole.write))
        return whole.response()

    @reports_errors
    async def GenerateStream(self, request: pb.GenerateRequest, context: Context) -> None:
        with self._feeds.writer(context) as out:
            await self._generate("GenerateStream", request, context, impatient_writer(out, self._limits.stall_seconds))

    @reports_errors
    async def Feed(self, requests: object, context: Context) -> None:
        await self._feeds.serve(context)

    @reports_errors
    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        special = requests.read_add_special_tokens(request)
        async with self._using("Tokenize", request, context) as (model, _, _, images):
            ids = await compute(request, lambda: model.tokenize(requests.read_text(request, images), special))
        return pb.TokenizeResponse(token_ids=ids)

    @reports_errors
    async def Detokenize(self, request: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeResponse:
        async with self._using("Detokenize", request, context) as (model, *_):
            text = await compute(request, lambda: model.detokenize(list(request.token_ids)))
        return pb.DetokenizeResponse(text=text)

    @reports_errors
    async def Embed(self, request: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        async with self._using("Embed", request, context) as (model, call, place, _):
            response = await encoding.embed(model, request, place.tenant)
            call.usage.prompt_tokens = response.usage.prompt_tokens
            if call.record:  # without the vectors, which would swamp a log
                call.record.response = pb.EmbedResponse(model=response.model, usage=response.usage)
        return response

    @reports_errors
    async def Rerank(self, request: pb.RerankRequest, context: Context) -> pb.RerankResponse:
        async with self._using("Rerank", request, context) as (model, call, place, _):
            response = await encoding.rerank(model, request, place.tenant)
            call.usage.prompt_tokens = response.usage.prompt_tokens
            if call.record:
                call.record.response = response
        return response

    @reports_errors
    async def ListModels(self, request: pb.ListModelsRequest, context: Context) -> pb.ListModelsResponse:
        listings = self._callers.key_of(context).among(self._catalog.listings())
        return pb.ListModelsResponse(models=map(responses.listed, listings))

    @reports_errors
    async def LoadModel(self, request: pb.LoadModelRequest, context: Context) -> pb.LoadModelResponse:
        with self._as_admin("LoadModel", request, context):
            if request.adapter_path or request.parent:
                listing = await self._catalog.add_lora(
                    request.model, request.parent, request.adapter_path, request.replace
                )
            else:
                listing = await self._catalog.load(request.model)
            return pb.LoadModelResponse(model=responses.listed(listing))

    @reports_errors
    async def UnloadModel(self, request: pb.UnloadModelRequest, context: Context) -> pb.UnloadModelResponse:
        with self._as_admin("UnloadModel", request, context):
            return pb.UnloadModelResponse(model=responses.listed(await self._catalog.unload(request.model)))

    @reports_errors
    async def UpdateWeights(self, request: pb.UpdateWeightsRequest, context: Context) -> pb.UpdateWeightsResponse:
        with self._as_admin("UpdateWeights", request, context):
            listing = await self._catalog.update_weights(request.model, request.path)
            return pb.UpdateWeightsResponse(model=responses.listed(listing))

    @reports_errors
    async def SleepModel(self, request: pb.SleepModelRequest, context: Context) -> pb.SleepModelResponse:
        with self._as_admin("SleepModel", request, context):
            return pb.SleepModelResponse(model=responses.listed(await self._catalog.sleep(request.model)))

    @reports_errors
    async def WakeModel(self, request: pb.WakeModelRequest, context: Context) -> pb.WakeModelResponse:
        with self._as_admin("WakeModel", request, context):
            return pb.WakeModelResponse(model=responses.listed(await self._catalog.load(request.model)))

    @contextmanager
    def _as_admin(self, name: str, request: Any, context: Context) -> Iterator[None]:
        with self._watch.call(name, request, context) as call:
            check_admin(context, self._admin_key)
            call.logged_name = ADMIN_NAME
            yield

    async def _generate(
        self, name: str, request: pb.GenerateRequest, context: Context, writer: AbstractAsyncContextManager[Write]
    ) -> None:
        async with self._using(name, request, context) as (model, call, place, images), writer as write:
            job = await compute(request, lambda: prepared(model, requests.read_generate(request, place.tenant, images)))
            job = await tried(model, job)
            call.request_id, call.prompt_tokens = job.request.id, len(job.tokens.prompt)
            if call.record:
                write = call.record.follow(write, model.tokenizer.decode, job.tokens.grammar)
            # gRPC cancels this task when the caller leaves or its deadline passes, and closing frees the sequences.
            with closing(model.generate(job)) as generation:
                self._catalog.handed_over()
                await write(responses.accepted(job, model))
                async for events in generation:
                    place.leave()
                    call.note(events)
                    for event in events:
                        spell = partial(responses.stream_event, event, model.tokenizer, job.hidden_tokens)
                        await write(await compute_echo(event, spell) if isinstance(event, Echo) else spell())

    @asynccontextmanager
    async def _using(
        self, name: str, request: Any, context: Context
    ) -> AsyncIterator[tuple[ServedModel, Call, Place, Images]]:
        """Hold a place in the queue and the model that a request names, read its images, and watch the call."""
        resumed = isinstance(request, pb.GenerateRequest) and request.HasField("resume")
        async with AsyncExitStack() as held:
            call = held.enter_context(self._watch.call(name, request, context))
            tenant = await held.enter_async_context(self._callers.admit(request, context, call))
            place = held.enter_context(self._admission.place(tenant, resumed))
            parts = await compute(request, lambda: self._look_over(request))
            model = await held.enter_async_context(self._catalog.use(request.model))
            call.model = model.name
            salt = tenant + getattr(request, "cache_salt", "").encode()
            yield model, call, place, await self._images.read(parts, model, salt) if parts else {}

    def _look_over(self, request: Any) -> Parts:
        check_sizes(request, self._limits)
        return image_parts(request)
