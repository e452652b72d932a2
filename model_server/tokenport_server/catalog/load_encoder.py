"""From the folder of an embedding or reranking model to a model that answers."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from msgspec import structs
from tokenizers import normalizers

from tokenport_server.backends.contract import Backend, EncodingBackend
from tokenport_server.catalog.fingerprint import ModelFiles, text_digest
from tokenport_server.engine.messages import Vocabulary
from tokenport_server.errors import StartupError
from tokenport_server.files.fingerprint import changed_error, short_digest
from tokenport_server.files.locating import read_settings
from tokenport_server.files.recipe import Recipe, read_recipe
from tokenport_server.options import EngineOptions
from tokenport_server.text.encoder import ServedEncoder
from tokenport_server.text.template import PLAIN_TEMPLATE, ChatTemplate
from tokenport_server.text.tokenizer import Tokenizer, load_tokenizer

# Any other option is refused, and not ignored. The KV cache's settings may be meant for the server's other models.
_OPTIONS = (
    "path",
    "device",
    "dtype",
    "context_length",
    *("kv_cache_bytes", "kv_cache_dtype", "kv_cache_host_bytes", "kv_cache_dir", "kv_cache_dir_bytes"),
    "max_sequences",
    "step_tokens",
    "speculation",
    "threads",
    "step_timeout",
    "trust_remote_code",
)


async def load_encoder(
    name: str, engine: EngineOptions, folder: Path, recipe: Recipe, make_backend: Callable[[EngineOptions], Backend]
) -> ServedEncoder:
    """Raises StartupError. The caller closes the model's backend."""
    for option, default in structs.asdict(EngineOptions(path="")).items():
        if option not in _OPTIONS and getattr(engine, option) != default:
            raise StartupError(f"--{option.replace('_', '-')} does not apply to {recipe.kind} models.")
    backend = make_backend(structs.replace(engine, path=str(folder)))
    if not isinstance(backend, EncodingBackend):
        raise StartupError(f"This engine cannot run {recipe.kind} models. Serve {name} with the default engine.")
    layers = [folder / layer.path for layer in recipe.layers if layer.name != "Normalize"]
    files = ModelFiles([folder, *layers], engine)
    try:
        await backend.start()
        tokenizer, template, text = await asyncio.to_thread(_load_text, folder, recipe, engine.trust_remote_code)
        info = await backend.ready(Vocabulary(tokenizer.size))
        digest = await files.fingerprint(info, text)
        if await asyncio.to_thread(read_recipe, folder) != recipe:  # the engine has read it for itself
            raise changed_error(folder)
    except BaseException:
        await backend.close()
        raise
    finally:
        files.close()
    return ServedEncoder(
        name=name,
        backend=backend,
        info=info,
        recipe=recipe,
        tokenizer=tokenizer,
        template=template,
        end_tokens=frozenset(),
        defaults={},
        fingerprint=digest,
    )


def _load_text(folder: Path, recipe: Recipe, trust_remote_code: bool) -> tuple[Tokenizer, ChatTemplate, str]:
    tokenizer = load_tokenizer(folder, read_settings(folder / "config.json"), trust_remote_code)
    if recipe.lower_case:
        core = tokenizer.pretrained.backend_tokenizer
        others = [] if core.normalizer is None else [core.normalizer]
        core.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])
    template = ChatTemplate(PLAIN_TEMPLATE, tokenizer)
    return (
        tokenizer,
        template,
        short_digest(text_digest(tokenizer, template, (), {}), tokenizer.templates, repr(recipe)),
    )
