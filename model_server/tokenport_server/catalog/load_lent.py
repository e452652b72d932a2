"""From a model in a caller's memory to a model that answers."""

import asyncio
import dataclasses
import uuid
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from msgspec.structs import replace

from tokenport_server.backends.thread import ThreadBackend
from tokenport_server.backends.wire import SwapWeights
from tokenport_server.catalog.load_model import load_model
from tokenport_server.fallback.lent import LentCheckpoint, unwrap
from tokenport_server.files.locating import served_name
from tokenport_server.hardware import dtype_name
from tokenport_server.options import ModelOptions
from tokenport_server.text.model import ServedModel


class LentModel:
    """Raises TypeError or ValueError for what cannot be served."""

    def __init__(self, holder: Any, tokenizer: Any, *, fused: bool) -> None:
        self._holder, self._fused = holder, fused
        model = unwrap(holder)
        tokenizer = getattr(holder, "tokenizer", None) if tokenizer is None else tokenizer
        self._tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds one too
        if not hasattr(self._tokenizer, "save_pretrained"):
            raise TypeError("Give the model's tokenizer too, as in Server(model, tokenizer).")
        if fused and getattr(model.config, "quantization_config", None):
            raise ValueError("fused=True cannot copy a quantized model. Leave it out.")
        self.has_adapter = hasattr(model, "peft_config")
        self.name = served_name(model.config.name_or_path) or "model"

    async def load(self, options: ModelOptions) -> ServedModel:
        """Raises StartupError. Closing the backend gives the model back."""
        model = unwrap(self._holder)
        devices = {parameter.device for parameter in model.parameters()}
        runner = "per-sequence" if len(devices) > 1 else options.engine.runner or ("fused" if self._fused else "paged")
        device = next((str(device) for device in (model.device, *devices) if device.type != "meta"), "cpu")
        # A merge into 16-bit weights would round much of an adapter's training away.
        dtype = "float32" if self._fused and self.has_adapter else dtype_name(model.dtype)
        engine = replace(options.engine, device=device, dtype=dtype, runner=runner)
        make_backend = partial(ThreadBackend, LentCheckpoint(model, copied=self._fused))
        # The text layer reads all but the weights from files, so it has a tokenizer of its own to change.
        with TemporaryDirectory() as folder:
            await asyncio.to_thread(self._save_settings, model, Path(folder))
            served = await load_model(dataclasses.replace(options, engine=replace(engine, path=folder)), make_backend)
        # No file says what these weights are, so they equal no others.
        return dataclasses.replace(served, fingerprint=uuid.uuid4().hex[:16])

    def weights(self, other: Any = None) -> SwapWeights:
        """Those that this model or an `other` has when the engine reads them. Raises TypeError."""
        return SwapWeights(checkpoint=LentCheckpoint(unwrap(self._holder if other is None else other), copied=True))

    def _save_settings(self, model: Any, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)
        model.config.to_json_file(folder / "config.json", use_diff=False)
        model.generation_config.to_json_file(folder / "generation_config.json")
