"""Looks a served model up by its name."""

from tokenport.v1 import inference_pb2 as pb
from tokenport_gateway.core.errors import ApiError
from tokenport_gateway.core.keyed_pool import KeyedPool


async def find_model(pool: KeyedPool, name: str | None) -> pb.Model:
    """Without a name, the default model."""
    models = await pool.models()
    for model in models:
        if not name or model.name == name:
            return model
    names = ", ".join(model.name for model in models)
    raise ApiError(404, "model_not_found", f"There is no model {name!r}. The served models are: {names}.", "model")
