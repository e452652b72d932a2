"""The models in the hub's cache, which other programs share."""

from dataclasses import dataclass
from pathlib import Path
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
        files = _files(repository)
        groups = {f"{repository.repo_id}:{name}": gguf_parts(name) for name in _first_parts(files)}
        if weight_files(files) or files.keys() & ADAPTER_WEIGHTS:
            groups[repository.repo_id] = [name for name in files if not name.lower().endswith(".gguf")]
        for model, names in groups.items():
            blobs = {file.blob_path: file for name in names for file in files.get(name, ())}.values()
            size, fetched = sum(file.size_on_disk for file in blobs), max(file.blob_last_modified for file in blobs)
            found.append(Download(model, size, fetched))
    return sorted(found, key=lambda download: download.name.lower())


def remove_model(model: str) -> int:
    """Returns the bytes that were freed. A repository's name alone removes all of it."""
    from huggingface_hub import scan_cache_dir

    name, _, choice = model.partition(":")
    repository = next((each for each in _repositories() if each.repo_id == name), None)
    if not repository:
        raise StartupError(f"{name!r} is not on this machine. `tokenport models` lists what is.")
    files = _files(repository)
    if choice and not (chosen := pick_gguf(files, choice)):
        raise StartupError(f"No file of {name} on this machine is {choice}. `tokenport models` lists those that are.")
    for revision in repository.revisions:
        names = [chosen] if choice and chosen else ["", *_first_parts(files)]
        for path in (revision.snapshot_path / each for each in names):
            remove_packed(path)
    doomed = [file for part in gguf_parts(chosen or "") for file in files.pop(part, ())] if choice else []
    if not (choice and files):
        deletion = scan_cache_dir().delete_revisions(*(revision.commit_hash for revision in repository.revisions))
        deletion.execute()
        return deletion.expected_freed_size
    kept = {file.blob_path for versions in files.values() for file in versions}
    blobs = {file.blob_path: file.size_on_disk for file in doomed if file.blob_path not in kept}
    for path in (*(file.file_path for file in doomed), *blobs):
        Path(path).unlink(missing_ok=True)
    return sum(blobs.values())


def _repositories() -> "list[CachedRepoInfo]":
    from huggingface_hub import errors, scan_cache_dir

    try:
        return [repository for repository in scan_cache_dir().repos if repository.repo_type == "model"]
    except errors.CacheNotFound:
        return []


def _files(repository: "CachedRepoInfo") -> "dict[str, list[CachedFileInfo]]":
    """Every revision's, by name."""
    files: dict[str, list[CachedFileInfo]] = {}
    for revision in repository.revisions:
        for file in revision.files:
            files.setdefault(file.file_path.relative_to(revision.snapshot_path).as_posix(), []).append(file)
    return files


def _first_parts(names: "dict[str, list[CachedFileInfo]]") -> set[str]:
    return {gguf_parts(name)[0] for name in names if name.lower().endswith(".gguf")}
