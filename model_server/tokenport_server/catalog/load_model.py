"""From a model's name to a model that answers."""

import asyncio
import dataclasses
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tokenport_server.backends.contract import Backend
from tokenport_server.catalog.fingerprint import ModelFiles, text_digest
from tokenport_server.catalog.load_draft import check_vocabulary, locate_draft
from tokenport_server.catalog.load_encoder import load_encoder
from tokenport_server.catalog.training_base import warn_of_other_quantization
from tokenport_server.engine.messages import Vocabulary
from tokenport_server.errors import StartupError
from tokenport_server.files.gguf import GgufFile, read_gguf
from tokenport_server.files.locating import Need, is_gguf, locate, read_settings
from tokenport_server.files.peft_adapter import adapter_weights_file, has_tokenizer, is_adapter, locate_base
from tokenport_server.files.recipe import read_recipe
from tokenport_server.files.templates import locate_templates, read_templates
from tokenport_server.images.layouts import Layout, read_layout, tower_tensors
from tokenport_server.options import EngineOptions, ModelOptions
from tokenport_server.text.generation_config import end_ids, read_generation_config
from tokenport_server.text.gguf_tokenizer import load_gguf_tokenizer
from tokenport_server.text.markers import Markers
from tokenport_server.text.model import ServedModel
from tokenport_server.text.settings import generation_defaults
from tokenport_server.text.stand_in import stand_in_tokenizer
from tokenport_server.text.template import PLAIN_TEMPLATE, ChatTemplate
from tokenport_server.text.tokenizer import Tokenizer, load_tokenizer


async def load_model(options: ModelOptions, make_backend: Callable[[EngineOptions], Backend]) -> ServedModel:
    """Raises StartupError. The caller closes the model's backend."""
    engine = options.engine
    templates = await asyncio.to_thread(locate_templates, options.chat_template) if options.chat_template else {}
    need: Need = "config" if engine.random_weights else "everything"
    folder = await asyncio.to_thread(locate, engine.path, options.revision, need, engine.trust_remote_code)
    adapter = folder if is_adapter(folder) else None
    if adapter:
        folder = await asyncio.to_thread(locate_base, adapter, options.base, engine.trust_remote_code)
        engine = replace(engine, adapter=str(adapter))
    elif options.base:
        raise StartupError(f"--base goes with a PEFT adapter, and {engine.path} is a whole model.")
    if recipe := read_recipe(folder):
        _refuse_extras(engine, "an embedding or reranking model")
        for option in ("chat_template", "tool_format", "generation_defaults"):
            if getattr(options, option):
                raise StartupError(f"--{option.replace('_', '-')} does not apply to {recipe.kind} models.")
        return await load_encoder(options.name, engine, folder, recipe, make_backend)
    with closing(ModelFiles([folder], engine)) as files:
        return await _load_generator(
            dataclasses.replace(options, engine=engine), folder, files, templates, make_backend
        )


async def _load_generator(
    options: ModelOptions,
    folder: Path,
    files: ModelFiles,
    templates: Mapping[str, str],
    make_backend: Callable[[EngineOptions], Backend],
) -> ServedModel:
    engine = options.engine
    adapter = Path(engine.adapter) if engine.adapter else None
    config = read_settings(folder / "config.json")
    config = {**config.get("text_config", {}), **{key: value for key, value in config.items() if value is not None}}
    generation_config = read_generation_config(folder, config)
    if gguf := await asyncio.to_thread(read_gguf, folder) if is_gguf(folder) else None:
        gguf.check_generates()
        generation_config = {"eos_token_id": gguf.end_tokens, **gguf.sampling}
    if adapter:
        generation_config = read_settings(adapter / "generation_config.json") or generation_config
    defaults = generation_defaults(generation_config, options.generation_defaults or {})

    new_backend = _choose_backend(engine, make_backend)
    draft = await asyncio.to_thread(locate_draft, engine.draft_model, engine) if engine.draft_model else None
    backend = new_backend(replace(engine, path=str(folder), draft_model=draft and str(draft)))
    try:
        await backend.start()
        tokenizer, template = await asyncio.to_thread(_load_text, options, gguf or folder, config, adapter, templates)
        if draft and not engine.random_weights:
            await asyncio.to_thread(check_vocabulary, draft, engine, tokenizer)
        declared = [] if engine.random_weights else [*end_ids(config), *end_ids(generation_config)]
        end_tokens = template.with_ends([*declared, *tokenizer.end_tokens])
        text = await asyncio.to_thread(text_digest, tokenizer, template, end_tokens, defaults)
        known_ends = tuple(sorted(token for token in end_tokens if token < tokenizer.size))
        pieces = Markers.of(tokenizer).pieces(tokenizer)
        info = await backend.ready(Vocabulary(tokenizer.size, tokenizer.missing, known_ends, pieces))
        takes_images = info.runner == "fused" and not (gguf or engine.random_weights)
        layout = await asyncio.to_thread(lambda: layout_under(adapter, read_layout(folder))) if takes_images else None
        digest = await files.fingerprint(info, text, layout)
        if adapter:
            await asyncio.to_thread(warn_of_other_quantization, adapter, info.quantization)
    except BaseException:
        await backend.close()
        raise
    return ServedModel(
        name=options.name,
        backend=backend,
        info=info,
        tokenizer=tokenizer,
        template=template,
        end_tokens=frozenset(token for token in known_ends if token < info.vocab_size),
        defaults=defaults,
        fingerprint=digest,
        layout=layout,
    )


def layout_under(adapter: Path | None, layout: Layout | None) -> Layout | None:
    """The tower runs without adapters, so one that was trained on it too takes no images."""
    return None if layout and adapter and tower_tensors([adapter_weights_file(adapter)]) else layout


def _choose_backend(
    options: EngineOptions, own: Callable[[EngineOptions], Backend]
) -> Callable[[EngineOptions], Backend]:
    if options.engine == "llama.cpp" or (options.llama_url and not options.engine):
        from tokenport_server.backends.llama.backend import LlamaBackend  # it brings an HTTP client

        _refuse_extras(options, "llama.cpp")
        return LlamaBackend
    if options.llama_args or options.llama_url:
        raise StartupError("--llama-arg and --llama-url go with --engine llama.cpp.")
    return own


def _refuse_extras(options: EngineOptions, other: str) -> None:
    if options.draft_model:
        raise StartupError(f"--draft-model does not go with {other}.")
    if options.adapter or options.tensor_parallel > 1:
        raise StartupError(f"{'A PEFT adapter' if options.adapter else '--tensor-parallel'} does not go with {other}.")


def _load_text(
    options: ModelOptions,
    files: Path | GgufFile,
    config: Mapping[str, Any],
    adapter: Path | None,
    chosen: Mapping[str, str],
) -> tuple[Tokenizer, ChatTemplate]:
    """The `chosen` templates come first, then what an adapter was saved with, then what its base has."""
    sources = chosen or (read_templates(adapter) if adapter else {})
    if adapter and has_tokenizer(adapter):
        tokenizer = load_tokenizer(adapter, config, options.engine.trust_remote_code)
        sources = sources or (files.templates if isinstance(files, GgufFile) else read_templates(files))
    elif isinstance(files, GgufFile):
        tokenizer = load_gguf_tokenizer(files)
    elif options.engine.random_weights:
        tokenizer = stand_in_tokenizer(config)
    else:
        tokenizer = load_tokenizer(files, config, options.engine.trust_remote_code)
    return tokenizer, ChatTemplate(sources or tokenizer.templates or PLAIN_TEMPLATE, tokenizer, options.tool_format)
