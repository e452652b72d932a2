"""The models in the hub's cache, which other programs share."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tokenport_server.errors import StartupError
from tokenport_server.files.locating import ADAPTER_WEIGHTS, gguf_parts, pick_gguf, weight_files
from tokenport_server.files.packed import remove_packed

if TYPE_CHECKING:
    from huggingface_hub import CachedFileInfo, CachedRepoInfo


@dataclass(frozen=True)
class Download:
    name: str  # as `tokenport serve` takes it
    bytes: int  # over all revisions
    fetched: float  # seconds since 1970


def downloaded_models() -> list[Download]:
    """Each GGUF file is a model of its own. A repository with no weights is left out."""
    found = []
    for repository in _repositories():
        for choice, files in _models(repository).items():
            blobs = {file.blob_path: file for file in files}.values()
            size, fetched = sum(file.size_on_disk for file in blobs), max(file.blob_last_modified for file in blobs)
            found.append(Download(f"{repository.repo_id}:{choice}" if choice else repository.repo_id, size, fetched))
    return sorted(found, key=lambda download: download.name.lower())


def remove_model(model: str) -> int:
    """Returns the bytes that were freed. A repository's name stands for its checkpoint, or with none, for all of it."""
    from huggingface_hub import scan_cache_dir

    name, colon, choice = model.partition(":")
    repository = next((each for each in _repositories() if each.repo_id == name), None)
    if not repository:
        raise StartupError(f"{name!r} is not on this machine. `tokenport models` lists what is.")
    models = _models(repository)
    doomed = [_only_match(name, list(models), choice)] if colon else [""] if "" in models else list(models)
    for revision in repository.revisions:
        for each in doomed:
            remove_packed(revision.snapshot_path / each)
    # The library finds a revision by its hash alone, which a renamed or copied repository has too.
    cache = replace(scan_cache_dir(), repos=frozenset([repository]))
    if models.keys() - doomed:
        deletion = cache.delete_files(*(file for each in doomed for file in models[each]))
        # A link that was made by hand may lead to a file that is not the cache's.
        own = frozenset(blob for blob in deletion.blobs if blob.is_relative_to(repository.repo_path))
        deletion = replace(deletion, blobs=own)
    else:
        deletion = cache.delete_revisions(*(revision.commit_hash for revision in repository.revisions))
    deletion.execute()
    return deletion.expected_freed_size


def _only_match(repository: str, names: list[str], choice: str) -> str:
    """A deletion does not guess among several files of a type, as a download does."""
    if not (choice and (chosen := pick_gguf(names, choice))):
        raise StartupError(f"No file of {repository} on this machine is {choice!r}. `tokenport models` lists them.")
    if chosen != choice and (other := pick_gguf(set(names) - {chosen}, choice)):
        raise StartupError(f"Both {chosen} and {other} are {choice}. Give the file's whole name after the colon.")
    return chosen


def _repositories() -> "list[CachedRepoInfo]":
    from huggingface_hub import errors, scan_cache_dir

    try:
        return [repository for repository in scan_cache_dir().repos if repository.repo_type == "model"]
    except errors.CacheNotFound:
        return []


def _models(repository: "CachedRepoInfo") -> "dict[str, list[CachedFileInfo]]":
    """Every revision's files, by the name of a GGUF file's first part. The checkpoint, if there is one, has no name."""
    models: dict[str, list[CachedFileInfo]] = {}
    names = set()
    for revision in repository.revisions:
        for file in revision.files:
            name = file.file_path.relative_to(revision.snapshot_path).as_posix()
            is_gguf = name.lower().endswith(".gguf")
            models.setdefault(gguf_parts(name)[0] if is_gguf else "", []).append(file)
            names.add(name)
    if not (weight_files(names) or names.intersection(ADAPTER_WEIGHTS)):
        models.pop("", None)
    return models
