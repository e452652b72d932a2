"""From a LoRA's name to a model that answers, on its parent's engine."""

import asyncio
import logging
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from tokenport_server.backends.contract import AdapterBackend
from tokenport_server.catalog.fingerprint import text_digest
from tokenport_server.catalog.load_model import layout_under
from tokenport_server.catalog.training_base import warn_of_other_quantization
from tokenport_server.errors import StartupError
from tokenport_server.files.fingerprint import short_digest
from tokenport_server.files.locating import locate, read_settings
from tokenport_server.files.peft_adapter import adapter_settings, has_tokenizer
from tokenport_server.files.templates import read_templates
from tokenport_server.options import ModelOptions
from tokenport_server.text.encoder import ServedEncoder
from tokenport_server.text.generation_config import end_ids
from tokenport_server.text.model import ServedModel
from tokenport_server.text.settings import generation_defaults
from tokenport_server.text.template import ChatTemplate
from tokenport_server.text.tokenizer import load_tokenizer

log = logging.getLogger(__name__)

# Gives a loaded LoRA's model over its parent as that now is, since the parent may get new weights.
OnWeights = Callable[[ServedModel], ServedModel]


async def load_adapter(parent: ServedModel, options: ModelOptions, name: str, path: str) -> OnWeights:
    """`options` are the parent's. Raises StartupError. The caller ends it with `unload_adapter`."""
    if isinstance(parent, ServedEncoder) or not isinstance(parent.backend, AdapterBackend):
        raise StartupError(f"{parent.name} takes no adapters: they need a generating model on tokenport's own engine.")
    folder = await asyncio.to_thread(locate, path)
    trained_on = adapter_settings(folder).get("base_model_name_or_path")
    model = await asyncio.to_thread(_with_own_text, parent, options, folder)
    text = await asyncio.to_thread(text_digest, model.tokenizer, model.template, model.end_tokens, model.defaults)
    await asyncio.to_thread(warn_of_other_quantization, folder, parent.info.quantization)
    digest = await parent.backend.load_adapter(str(folder))
    if trained_on and not _may_be(str(trained_on), options.engine.path):
        log.warning("%s fits %s, but was trained on %s. Check that they are the same.", name, parent.name, trained_on)
    model = replace(model, name=name, adapter=digest, layout=layout_under(folder, parent.layout))
    return lambda base: replace(model, info=base.info, fingerprint=short_digest(base.fingerprint, digest, text))


def unload_adapter(model: ServedModel) -> None:
    assert isinstance(model.backend, AdapterBackend)
    model.backend.unload_adapter(model.adapter)


def _with_own_text(parent: ServedModel, options: ModelOptions, folder: Path) -> ServedModel:
    """An adapter may bring its own template, end tokens and defaults, but the engine has one vocabulary."""
    saved = load_tokenizer(folder, {}) if has_tokenizer(folder) else parent.tokenizer
    if saved.pieces[: parent.tokenizer.size] != parent.tokenizer.pieces[: saved.size]:
        raise StartupError(
            f"The adapter in {folder} cannot share a batch, since its tokenizer is not that of {parent.name}. "
            "Serve its folder as the model."
        )
    tokenizer = saved if saved.size >= parent.tokenizer.size else parent.tokenizer  # a GGUF file pads its own
    own = None if options.chat_template else read_templates(folder)
    template = ChatTemplate(own or parent.template.sources, tokenizer, options.tool_format)
    generation_config = read_settings(folder / "generation_config.json")
    ends = template.with_ends([*parent.end_tokens, *end_ids(generation_config), *saved.end_tokens])
    defaults = generation_defaults(generation_config, options.generation_defaults or {}) if generation_config else None
    return replace(
        parent,
        tokenizer=tokenizer,
        template=template,
        end_tokens=frozenset(token for token in ends if token < parent.vocab_size),
        defaults=defaults or parent.defaults,
    )


def _may_be(trained_on: str, served: str) -> bool:
    """Shapes cannot tell a base from its own instruction-tuned sibling, and paths differ between machines."""
    return re.split(r"[/\\]", trained_on.rstrip("/\\"))[-1].lower() == Path(served).name.lower()
