"""From a model's name to a model that answers."""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tokenport_server.backends.contract import Backend
from tokenport_server.catalog.load_encoder import load_encoder
from tokenport_server.engine.messages import Vocabulary
from tokenport_server.errors import StartupError
from tokenport_server.files.fingerprint import fingerprint
from tokenport_server.files.gguf import GgufFile, read_gguf
from tokenport_server.files.locating import Need, is_gguf, locate, read_settings
from tokenport_server.files.peft_adapter import adapter_digest, has_tokenizer, is_adapter, locate_base, own_template
from tokenport_server.files.recipe import read_recipe
from tokenport_server.options import EngineOptions
from tokenport_server.text.gguf_tokenizer import load_gguf_tokenizer
from tokenport_server.text.markers import Markers
from tokenport_server.text.model import ServedModel
from tokenport_server.text.settings import generation_defaults
from tokenport_server.text.stand_in import stand_in_tokenizer
from tokenport_server.text.template import PLAIN_TEMPLATE, ChatTemplate
from tokenport_server.text.tokenizer import Tokenizer, load_tokenizer


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """What an operator chooses about one model."""

    name: str
    engine: EngineOptions  # here, its `path` may still be a hub id
    revision: str | None = None
    base: str | None = None  # for an adapter's folder, instead of the one that it names
    adapters: Sequence[tuple[str, str]] = ()  # the names and paths of LoRAs that share its batches
    chat_template: str | None = None  # a file, or another model
    tool_format: str | None = None  # instead of the one that the template shows
    generation_defaults: Mapping[str, Any] = field(default_factory=dict)


async def load_model(options: ModelOptions, make_backend: Callable[[EngineOptions], Backend]) -> ServedModel:
    """Raises StartupError. The caller closes the model's backend."""
    engine = options.engine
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
    config = read_settings(folder / "config.json")
    config = {**config.get("text_config", {}), **{key: value for key, value in config.items() if value is not None}}
    generation_config = read_settings(folder / "generation_config.json")
    if gguf := await asyncio.to_thread(read_gguf, folder) if is_gguf(folder) else None:
        generation_config = {"eos_token_id": gguf.end_tokens, **gguf.sampling}
    if adapter:
        generation_config = read_settings(adapter / "generation_config.json") or generation_config
    defaults = generation_defaults(generation_config, options.generation_defaults)

    backend = _choose_backend(engine, make_backend)(replace(engine, path=str(folder)))
    try:
        await backend.start()
        tokenizer, template = await asyncio.to_thread(_load_text, options, gguf or folder, config, adapter)
        declared = [] if engine.random_weights else [*end_ids(config), *end_ids(generation_config)]
        end_tokens = frozenset([*declared, *tokenizer.end_tokens, *template.end_tokens])
        tokenizer_json = tokenizer.to_json()
        known_ends = tuple(sorted(token for token in end_tokens if token < tokenizer.size))
        pieces = Markers.of(tokenizer).pieces(tokenizer)
        info = await backend.ready(Vocabulary(tokenizer.size, tokenizer.missing, known_ends, pieces))
        digest = await asyncio.to_thread(
            fingerprint,
            folder,
            tokenizer_json,
            template.source + template.tools.name,
            engine.random_weights,
            info.quantization + (await asyncio.to_thread(adapter_digest, adapter) if adapter else ""),
        )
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
    )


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
    if options.adapter or options.tensor_parallel > 1:
        raise StartupError(f"{'A PEFT adapter' if options.adapter else '--tensor-parallel'} does not go with {other}.")


def end_ids(config: Mapping[str, Any]) -> list[int]:
    ids = config.get("eos_token_id")
    return [token for token in (ids if isinstance(ids, list) else [ids]) if isinstance(token, int) and token >= 0]


def _load_text(
    options: ModelOptions, files: Path | GgufFile, config: Mapping[str, Any], adapter: Path | None
) -> tuple[Tokenizer, ChatTemplate]:
    """What an adapter was saved with comes before what its base has."""
    own_source = own_template(adapter) if adapter else None
    if adapter and has_tokenizer(adapter):
        tokenizer = load_tokenizer(adapter, config, options.engine.trust_remote_code)
        if not (own_source or tokenizer.chat_template) and isinstance(files, Path):
            own_source = own_template(files)
    elif isinstance(files, GgufFile):
        tokenizer = load_gguf_tokenizer(files)
    elif options.engine.random_weights:
        tokenizer = stand_in_tokenizer(config)
    else:
        tokenizer = load_tokenizer(files, config, options.engine.trust_remote_code)
    source = _read_template(options.chat_template) if options.chat_template else own_source or tokenizer.chat_template
    return tokenizer, ChatTemplate(PLAIN_TEMPLATE if source is None else source, tokenizer, options.tool_format)


def _read_template(name: str) -> str:
    try:
        if name.lower().endswith(".gguf"):
            source = read_gguf(locate(name)).metadata.get("tokenizer.chat_template")
        elif os.path.isfile(name):
            return Path(name).read_text(encoding="utf-8-sig")
        else:
            source = load_tokenizer(locate(name, need="tokenizer"), {}).chat_template
    except (OSError, UnicodeError, StartupError) as error:
        raise StartupError(f"--chat-template takes a UTF-8 file or a model. {error}") from error
    if source is None:
        raise StartupError(f"--chat-template names {name!r}, which has no chat template.")
    return source
