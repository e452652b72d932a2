"""/health, /live and /."""

from tokenport import UnavailableError
from tokenport_gateway.core.body import Body, JsonObject
from tokenport_gateway.core.errors import wrong_backend_key
from tokenport_gateway.core.routes import Context


async def health(_: Body, context: Context) -> JsonObject:
    """Answer 200 while a model server is ready and the gateway is not stopping, and 503 otherwise."""
    if not (pool := context.pool.pool).ready:
        if pool.key_refused:
            raise wrong_backend_key(503)
        raise UnavailableError("No model server is ready.")
    return {"status": "ok"}


async def live(_: Body, context: Context) -> JsonObject:
    """Answer 200 while the gateway runs, whatever the state of the model servers."""
    return {"status": "ok"}


async def overview(_: Body, context: Context) -> JsonObject:
    """Give the status, the served models and the default model's device. A browser gets the playground instead."""
    models = await context.pool.models()
    device = models[0].device if models else None
    return {"status": "ok", "models": [model.name for model in models], "device": device or None}
