"""Chat templates by name, from each of the files that transformers keeps them in. Most models have only "default"."""

import json
import os
import re
from pathlib import Path
from typing import Any

import msgspec

from tokenport_server.errors import StartupError
from tokenport_server.files import modelscope
from tokenport_server.files.gguf import GgufFile, read_gguf
from tokenport_server.files.locating import is_gguf, locate, read_settings

# The tokenizer's own template comes before those that only a processor reads.
_JSON_FILES = ("tokenizer_config.json", "chat_template.json", "processor_config.json")
_FILE_ENDING = re.compile(r"\.(jinja\d?|j2|json|txt|te?mpl(ate)?|tpl)$", re.IGNORECASE)


class Source(str):
    """A template that knows its file, for an error to name."""

    file: Path


def _from(file: Path, templates: dict[str, str]) -> dict[str, str]:
    sources = {name: Source(text) for name, text in templates.items()}
    for source in sources.values():
        source.file = file
    return dict(sources)


class _Named(msgspec.Struct):
    name: str
    template: str


def read_templates(folder: Path) -> dict[str, str]:
    """Empty if the folder has none."""
    if (file := folder / "chat_template.jinja").is_file():
        templates = _from(file, {"default": _read_text(file)})
    else:
        files = (folder / name for name in _JSON_FILES)
        found = (_from(file, _in_json(read_settings(file), file)) for file in files)
        templates = next(filter(None, found), {})
    for file in sorted(folder.glob("additional_chat_templates/*.jinja")):
        templates |= _from(file, {file.stem: _read_text(file)})
    return {name: source for name, source in templates.items() if source}


def gguf_templates(file: GgufFile) -> dict[str, str]:
    return _from(file.path, file.templates)


def locate_templates(name: str) -> dict[str, str]:
    """What --chat-template names: a Jinja file, a JSON file that holds a template, or a model."""
    try:
        if os.path.isfile(name):
            templates = _from(Path(name), _read_file(Path(name)))
        elif is_gguf(name):
            templates = gguf_templates(read_gguf(locate(name)))
        elif os.path.isdir(name) or _may_be_hub_id(name):
            templates = read_templates(locate(name, need="tokenizer"))
        else:
            raise StartupError(f"There is no file {name[:200]!r}.")
    except (OSError, StartupError) as error:
        raise StartupError(f"--chat-template takes a UTF-8 file or a model. {error}") from error
    if not templates:
        raise StartupError(f"--chat-template names {name!r}, which has no chat template.")
    return templates


def _may_be_hub_id(name: str) -> bool:
    owner, slash, _ = name.partition("/")
    return name.startswith(modelscope.SCHEME) or bool(slash and not (os.path.isdir(owner) or _FILE_ENDING.search(name)))


def _read_file(file: Path) -> dict[str, str]:
    with open(file, "rb") as opened:
        if opened.read(4) == b"GGUF":
            return read_gguf(file).templates
    if file.suffix.lower() == ".json":
        return _in_json(read_settings(file), file)
    source = _read_text(file)
    try:
        parsed = json.loads(source)
    except ValueError:
        return {"default": source}
    return _in_json(parsed, file) if isinstance(parsed, dict) else {}


def _in_json(settings: dict[str, Any], file: Path) -> dict[str, str]:
    try:
        saved = msgspec.convert(settings.get("chat_template") or {}, str | list[_Named] | dict[str, str])
    except msgspec.ValidationError as error:
        raise StartupError(f"The chat_template in {file} is neither a text nor named texts: {error}.") from None
    if isinstance(saved, list):
        return {each.name: each.template for each in saved}
    return {"default": saved} if isinstance(saved, str) else saved


def _read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"Cannot read {file}: {error}.") from error
