"""/v1/models."""

from tokenport.v1 import inference_pb2 as pb
from tokenport_gateway.core.body import Body, JsonObject
from tokenport_gateway.core.models import find_model
from tokenport_gateway.core.routes import Context


async def list_all(_: Body, context: Context) -> JsonObject:
    """List the served models, the default one first."""
    return {"object": "list", "data": [describe(model) for model in await context.pool.models()]}


async def look_up(body: Body, context: Context) -> JsonObject:
    """Describe one model. Its id may hold slashes."""
    if not (name := context.path_params["model"]):
        return await list_all(body, context)
    return describe(await find_model(context.pool, name))


def describe(model: pb.Model) -> JsonObject:
    return {
        "id": model.name,
        "object": "model",
        "created": model.created,
        "owned_by": "tokenport",
        "parent": model.parent or None,
        "max_model_len": model.context_length or None,
        "kind": pb.ModelKind.Name(model.kind).removeprefix("MODEL_KIND_").lower() if model.kind else None,
        "takes_images": model.takes_images if model.kind else None,
        "fingerprint": model.fingerprint or None,
        "state": pb.ModelState.Name(model.state).removeprefix("MODEL_STATE_").lower(),
    }
