"""/health and /."""

from tokenport_gateway.core.body import Body, JsonObject
from tokenport_gateway.core.models import served_models
from tokenport_gateway.core.routes import Context


async def health(_: Body, context: Context) -> JsonObject:
    """Answer 200 while a model server is ready, and 503 otherwise."""
    context.pool.pick()
    return {"status": "ok"}


async def overview(_: Body, context: Context) -> JsonObject:
    """Give the status, the served models and the default model's device."""
    models = await served_models(context.pool)
    device = models[0].device if models else None
    return {"status": "ok", "models": [model.name for model in models], "device": device or None}
