"""Finding a model's files: in a folder, in the hub's cache, or by downloading them.

The hub's library is imported only where it is used, since an engine's process needs none of it.
"""

import json
import logging
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from fnmatch import filter as matching
from glob import escape
from pathlib import Path
from typing import Any, Literal

from tokenport_server.errors import StartupError
from tokenport_server.files import modelscope

log = logging.getLogger(__name__)

Need = Literal["config", "tokenizer", "everything"]
Reader = Callable[[str], dict[str, Any]]  # from the name of a checkpoint's JSON file to the object in it

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_TOKENIZER_FILES = (
    *("generation_config.json", "*token*", "tekken.json", "vocab.*", "merges.txt", "*.model"),
    *("chat_template.*", "processor_config.json", "preprocessor_config.json"),
)
# Where transformers looks for weights, in its order. An index lists shards, which may have any names.
_ENTRY_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# What weights look like. Many repositories hold several formats, and the first that is there counts.
_WEIGHT_FORMATS = (
    "model.safetensors",
    "model-*.safetensors",
    "*.safetensors",
    "pytorch_model.bin",
    "pytorch_model*.bin",
)
_HUB_SECONDS = 5
_CACHED_HUB_SECONDS = 2  # where it is only asked for a newer revision
_GGUF_ENDING = re.compile(r"(?:-\d{5}-of-(\d{5}))?\.gguf$", re.IGNORECASE)  # with the count of parts, if it is split
_REPOSITORY_FILE = re.compile(r"(\w[\w.-]*/[\w.-]+):(.+)")  # the slash tells it from a drive letter


def served_name(model: str) -> str:
    """A folder is served under its basename, a GGUF file under its stem, and a hub model under its id."""
    if is_gguf(model):
        return _GGUF_ENDING.sub("", os.path.basename(model).rpartition(":")[2])
    return os.path.basename(os.path.abspath(model)) if os.path.isdir(model) else model.removeprefix(modelscope.SCHEME)


def is_gguf(model: str | Path) -> bool:
    """Any file is taken for one, since Ollama keeps its own under their hashes."""
    return os.path.isfile(model) or (bool(_GGUF_ENDING.search(str(model))) and not os.path.isdir(model))


def gguf_parts(name: str) -> list[str]:
    """The names of all parts of a GGUF file, from that of any one."""
    ending = _GGUF_ENDING.search(name)
    if not (ending and int(ending[1] or 0)):
        return [name]
    return [f"{name[: ending.start()]}-{part + 1:05}-of-{ending[1]}{name[-5:]}" for part in range(int(ending[1]))]


def pick_gguf(names: Iterable[str], choice: str) -> str | None:
    """The model file that has this name, or this type at its end, as in Q4_K_M. Of several, the plainest."""
    ending = re.compile(rf"(.*[-._/])?{re.escape(choice)}", re.IGNORECASE)
    models = {gguf_parts(name)[0] for name in names if _GGUF_ENDING.search(name)}
    typed = (name for name in models if ending.fullmatch(_GGUF_ENDING.sub("", name)) and "mmproj" not in name.lower())
    return choice if choice in models else min(typed, key=lambda name: (len(name), name), default=None)


def weight_files(names: Iterable[str]) -> list[str]:
    """By their names alone, which tells whether there are any. `stored_weights` gives those to read."""
    names = sorted(name for name in names if name not in ADAPTER_WEIGHTS)
    return next(filter(None, (matching(names, pattern) for pattern in _WEIGHT_FORMATS)), [])


def stored_weights(folder: Path) -> list[str]:
    """The files in a folder that transformers would read weights from."""
    files = _checkpoint_files(os.listdir(folder), lambda name: read_settings(folder / name))
    return [name for name in files if not name.endswith(".json")]


def _checkpoint_files(top: list[str], read: Reader) -> list[str]:
    """The weights, with their index if they have one."""
    named = read("config.json").get("transformers_weights") if "config.json" in top else None
    entry = next((name for name in (named, *_ENTRY_FILES) if name in top), None)
    if entry is None or not entry.endswith(".json"):
        return [entry] if entry else weight_files(top)
    shards = read(entry).get("weight_map")
    if not (shards and isinstance(shards, dict) and all(map(_is_inside, shards.values()))):
        raise StartupError(f"{entry} must have a weight_map that names files in the model's folder.")
    return [entry, *sorted(set(shards.values()))]


def _is_inside(name: object) -> bool:
    return isinstance(name, str) and not Path(name).anchor and ".." not in Path(name).parts


def needed_files(names: Iterable[str], need: Need, with_code: bool, read: Reader = lambda name: {}) -> list[str]:
    """Those of a repository's files that are worth downloading."""
    names = list(names)
    top = [name for name in names if "/" not in name]
    patterns = ["config.json", *(["*.py"] if with_code else []), *(_TOKENIZER_FILES if need != "config" else [])]
    weights = _checkpoint_files(top, read) if need == "everything" else []
    if absent := set(weights).difference(names):
        raise StartupError(f"{weights[0]} lists {min(absent)}, which the repository lacks.")
    templates = matching(names, "additional_chat_templates/*.jinja") if need != "config" else []
    if ADAPTER_CONFIG in top and not weight_files(top):
        patterns += [ADAPTER_CONFIG, *[name for name in ADAPTER_WEIGHTS if name in top and need == "everything"][:1]]
    if weights:
        patterns += ["quantize_config.json"]
    if weights and "modules.json" in top:
        weights += _module_files(names)
    return sorted({*weights, *templates, *(name for pattern in patterns for name in matching(top, pattern))})


def _module_files(names: list[str]) -> list[str]:
    """What sentence-transformers adds to a checkpoint: settings, and a numbered folder for each module."""
    files = ["modules.json", *matching(names, "*sentence_*.json")]
    for config in matching(names, "[0-9]*_*/config.json"):
        folder = config.removesuffix("config.json")
        weights = weight_files(name.removeprefix(folder) for name in names if name.startswith(folder))
        files += [config, *(folder + name for name in weights)]
    return files


def locate(model: str, revision: str | None = None, need: Need = "everything", with_code: bool = False) -> Path:
    """The folder of a model that is named by a path or by a hub id; or its GGUF file, the first if it is split."""
    if model.startswith(modelscope.SCHEME):
        folder = modelscope.download(model, revision, with_weights=need == "everything")
    elif is_gguf(model) or (_REPOSITORY_FILE.fullmatch(model) and not os.path.isdir(model)):
        return _locate_gguf(model, revision)
    else:
        folder = Path(model).absolute() if os.path.isdir(model) else _fetch(model, revision, need, with_code)
    if need != "tokenizer" and not any((folder / name).is_file() for name in ("config.json", ADAPTER_CONFIG)):
        raise StartupError(f"{model!r} has no config.json. Name a transformers checkpoint, or a GGUF file.")
    return folder


def check_findable(model: str, revision: str | None = None) -> None:
    """Raises StartupError if `locate` would not find it. It fetches no weights, and asks the hub only if it must."""
    from huggingface_hub import try_to_load_from_cache

    if model.startswith(modelscope.SCHEME):
        return
    if not os.path.exists(model) and (match := _REPOSITORY_FILE.fullmatch(model)):
        _file_of_type(match[1], gguf_parts(match[2])[0], revision)
        return
    with suppress(ValueError):  # it is no hub id
        configs = (try_to_load_from_cache(model, name, revision=revision) for name in ("config.json", ADAPTER_CONFIG))
        if not os.path.exists(model) and any(isinstance(config, str) for config in configs):
            return
    locate(model, revision, need="config")


def read_settings(file: Path) -> dict[str, Any]:
    """The object in one of a checkpoint's JSON files; empty if there is no such file."""
    try:
        settings = json.loads(file.read_bytes()) if file.exists() else {}
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read {file}: {error}.") from error
    if not isinstance(settings, dict):
        raise StartupError(f"{file} must hold a JSON object.")
    return settings


def _fetch(model: str, revision: str | None, need: Need, with_code: bool) -> Path:
    from huggingface_hub import errors, hf_hub_download, model_info, snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(model)
    except errors.HFValidationError:
        raise StartupError(f"{model!r} is neither a folder nor a hub id such as org/name.") from None
    configs = (try_to_load_from_cache(model, name, revision=revision) for name in ("config.json", ADAPTER_CONFIG))
    cached = next((Path(config).parent for config in configs if isinstance(config, str)), None)
    has_weights = cached and weight_files(file.name for file in cached.iterdir())
    try:
        info = model_info(model, revision=revision, timeout=_CACHED_HUB_SECONDS if has_weights else _HUB_SECONDS)
    except Exception as error:  # the hub's errors and those of its HTTP library have no common base
        if cached is None:
            raise _explain(error, model, revision) from error
        log.warning("The hub did not answer for %s, so its cached files are used.", model)
        return cached

    def read(name: str) -> dict[str, Any]:
        try:  # with a commit's hash, a cached file takes no request
            return read_settings(Path(hf_hub_download(model, name, revision=info.sha)))
        except StartupError:
            raise
        except Exception as error:
            raise _explain(error, model, revision) from error

    files = needed_files((file.rfilename for file in info.siblings or []), need, with_code, read)
    if need == "everything" and ADAPTER_CONFIG not in files and not ("config.json" in files and _has_weights(files)):
        ggufs = matching((file.rfilename for file in info.siblings or []), "*.gguf")
        advice = f"one of its GGUF files, such as {model}:{ggufs[0]}" if ggufs else "a transformers checkpoint"
        raise StartupError(f"{model!r} has no config.json with weights beside it. Name {advice}.")
    if cached and cached.name == info.sha and all((cached / name).exists() for name in files):
        return cached
    log.info("Downloading %s", model)
    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=[escape(name) for name in files]))
    except Exception as error:
        raise _explain(error, model, revision) from error


def _has_weights(files: list[str]) -> bool:
    return bool(weight_files(files) or matching(files, "*.index.json"))


def _locate_gguf(model: str, revision: str | None) -> Path:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    if os.path.isfile(model):
        return Path(gguf_parts(model)[0]).absolute()
    if not (match := _REPOSITORY_FILE.fullmatch(model)):
        raise StartupError(f"There is no file {model}. Name a GGUF file by its path, or as org/name:file.gguf.")
    repository = match[1]
    names = gguf_parts(match[2] if _GGUF_ENDING.search(match[2]) else _file_of_type(repository, match[2], revision))
    try:
        if not isinstance(try_to_load_from_cache(repository, names[-1], revision=revision), str):
            log.info("Downloading %s", model)
        paths = [hf_hub_download(repository, name, revision=revision, etag_timeout=_HUB_SECONDS) for name in names]
    except errors.RemoteEntryNotFoundError as error:
        raise StartupError(f"{repository!r} has no file {match[2]}. Check its name, which keeps its case.") from error
    except Exception as error:
        raise _explain(error, model, revision) from error
    return Path(paths[0])


def _file_of_type(repository: str, kind: str, revision: str | None) -> str:
    """One that is cached whole needs no word from the hub."""
    from huggingface_hub import constants, model_info, try_to_load_from_cache

    snapshots = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}", "snapshots")
    cached = pick_gguf(
        (file.relative_to(folder).as_posix() for folder in snapshots.glob("*") for file in folder.rglob("*")), kind
    )
    if cached and isinstance(try_to_load_from_cache(repository, gguf_parts(cached)[-1], revision=revision), str):
        return cached
    try:
        names = [
            file.rfilename for file in model_info(repository, revision=revision, timeout=_HUB_SECONDS).siblings or []
        ]
    except Exception as error:
        raise _explain(error, repository, revision) from error
    if not (name := pick_gguf(names, kind)):
        offered = ", ".join(sorted({gguf_parts(name)[0] for name in matching(names, "*.gguf")})) or "none"
        raise StartupError(f"{repository!r} has no GGUF file that is {kind}. Its GGUF files: {offered}.")
    return name


def _explain(error: Exception, model: str, revision: str | None) -> StartupError:
    from huggingface_hub import errors

    match error:
        case errors.GatedRepoError():
            return StartupError(f"{model!r} is gated. Accept its terms on the hub, and set HF_TOKEN.")
        case errors.RevisionNotFoundError():
            return StartupError(f"{model!r} has no revision {revision!r}.")
        case errors.HfHubHTTPError() if error.response.status_code in (401, 403, 404):
            return StartupError(
                f"{model!r} is not a folder, and the hub has no such model. Check the name, or set HF_TOKEN if it is"
                " private."
            )
    cause = " ".join(str(error).split()) or type(error).__name__
    return StartupError(f"{model!r} is not a folder, is not cached, and cannot be downloaded: {cause}")
