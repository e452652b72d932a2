"""From a model that answers to the same model with new weights."""

import asyncio
import uuid
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from tokenport_server.backends.own import OwnBackend
from tokenport_server.backends.wire import SwapWeights
from tokenport_server.catalog.fingerprint import ModelFiles, text_digest
from tokenport_server.errors import StartupError
from tokenport_server.files.locating import locate
from tokenport_server.files.peft_adapter import is_adapter
from tokenport_server.text.encoder import ServedEncoder
from tokenport_server.text.model import ServedModel


async def find_weights(path: str) -> SwapWeights:
    """Of a folder or a hub id. Raises StartupError."""
    if not path:
        raise StartupError("Give the path of the new weights.")
    folder = await asyncio.to_thread(locate, path)
    if is_adapter(folder):
        raise StartupError(f"{folder} holds an adapter, and not a whole model. Load it as a LoRA.")
    return SwapWeights(str(folder))


async def load_weights(model: ServedModel, weights: SwapWeights) -> ServedModel:
    """Raises StartupError, and then `model` is unharmed. Otherwise it must get no more requests."""
    backend = model.backend
    if isinstance(model, ServedEncoder) or not isinstance(backend, OwnBackend):
        raise StartupError(
            f"{model.name} takes no new weights: they need a generating model on tokenport's own engine."
        )
    if backend.options.tensor_parallel > 1 or backend.options.adapter:
        obstacle = "a model that is itself an adapter" if backend.options.adapter else "--tensor-parallel"
        raise StartupError(f"New weights do not go with {obstacle}. Put it to sleep, overwrite its files, and wake it.")
    fingerprint = uuid.uuid4().hex[:16]  # where no file says what the weights are, they equal no others
    if not weights.path:
        return replace(model, info=await backend.swap_weights(weights), fingerprint=fingerprint)
    with closing(ModelFiles([Path(weights.path)], backend.options)) as files:
        text = await asyncio.to_thread(text_digest, model.tokenizer, model.template, model.end_tokens, model.defaults)
        info = await backend.swap_weights(weights)
        with suppress(StartupError):  # the files have changed since the engine read them
            fingerprint = await files.fingerprint(info, text, model.layout)
    return replace(model, info=info, fingerprint=fingerprint)
