"""The admin's routes for new weights, LoRAs and sleep, as vLLM and SGLang spell them. Each reaches every replica."""

from collections.abc import Callable
from typing import Any

from tokenport._keys import key_metadata
from tokenport.v1 import inference_pb2 as pb
from tokenport_gateway.core.body import Body, JsonObject
from tokenport_gateway.core.errors import invalid
from tokenport_gateway.core.models import find_model
from tokenport_gateway.core.routes import Context, Route
from tokenport_gateway.openai.models import describe


class WeightsBody(Body, kw_only=True):
    model_path: str

    example = {"model_path": "/checkpoints/step-100"}

    def params(self) -> dict[str, str]:
        return {"path|adapter_path": "model_path"}


class NamedLoraBody(Body, kw_only=True):
    lora_name: str

    example = {"lora_name": "policy"}

    def params(self) -> dict[str, str]:
        return {"model": "lora_name", "adapter_path": "lora_path"}


class LoraBody(NamedLoraBody, kw_only=True):
    lora_path: str
    load_inplace: bool | None = None

    example = {"lora_name": "policy", "lora_path": "/checkpoints/step-100", "load_inplace": True}


def training_routes(admin_key_of: Callable[[Context], str]) -> tuple[Route, ...]:
    """`admin_key_of` raises ApiError unless the caller is the admin. The model servers check the key again."""

    async def tell(context: Context, method: str, request: Any) -> JsonObject:
        metadata = key_metadata(admin_key_of(context))
        return describe((await context.pool.pool.tell_all(method, request, metadata=metadata)).model)

    async def update_weights(body: WeightsBody, context: Context) -> JsonObject:
        """Give a model or a LoRA new weights under the same name. Needs the admin key."""
        request = pb.UpdateWeightsRequest(model=body.model, path=body.model_path)
        return await tell(context, "UpdateWeights", request) | {"success": True}

    async def load_lora(body: LoraBody, context: Context) -> JsonObject:
        """Add a LoRA to `model`, or with `load_inplace` replace it. Needs the admin key."""
        request = pb.LoadModelRequest(
            model=body.lora_name, adapter_path=body.lora_path, parent=body.model, replace=bool(body.load_inplace)
        )
        if not body.lora_path:
            raise invalid("lora_path", "give the adapter's folder or hub id.")
        return await tell(context, "LoadModel", request)

    async def unload_lora(body: NamedLoraBody, context: Context) -> JsonObject:
        """Remove a LoRA. Needs the admin key."""
        admin_key_of(context)
        if not (await find_model(context.pool, body.lora_name)).parent:
            raise invalid("lora_name", "this model is not a LoRA.")
        return await tell(context, "UnloadModel", pb.UnloadModelRequest(model=body.lora_name))

    async def sleep(body: Body, context: Context) -> JsonObject:
        """Free the memory of the model in `?model=`, and refuse its requests. Needs the admin key."""
        return await tell(context, "SleepModel", pb.SleepModelRequest(model=body.model))

    async def wake(body: Body, context: Context) -> JsonObject:
        """Load the model in `?model=` again. Needs the admin key."""
        return await tell(context, "WakeModel", pb.WakeModelRequest(model=body.model))

    async def is_sleeping(body: Body, context: Context) -> JsonObject:
        """Whether the model in `?model=` is asleep."""
        return {"is_sleeping": (await find_model(context.pool, body.model)).state == pb.MODEL_STATE_ASLEEP}

    return (
        Route("/update_weights_from_disk", update_weights, WeightsBody, acts=True),
        Route("/v1/load_lora_adapter", load_lora, LoraBody, acts=True),
        Route("/v1/unload_lora_adapter", unload_lora, NamedLoraBody, acts=True),
        Route("/sleep", sleep, acts=True),
        Route("/wake_up", wake, acts=True),
        Route("/is_sleeping", is_sleeping),
    )
