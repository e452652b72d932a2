"""The TOML file that lists several models. The server's settings go at its top, and a model's in its table."""

import tomllib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenport_cli.model_settings import MODEL_SETTINGS
from tokenport_cli.settings import find, pick, read_values, unknown
from tokenport_cli.site import PROCESS_SETTINGS, SITE_SETTINGS

_TOP = [*SITE_SETTINGS, *PROCESS_SETTINGS]
_IN_A_TABLE = [
    replace(pick(MODEL_SETTINGS, "base"), field="model", key="model"),  # which is read as a base is
    *(setting for setting in MODEL_SETTINGS if setting.field != "name"),
]
_OWN_KEYS = ("default", "models")
_SHAPE = 'Give each model a table, such as [models.small], with model = "org/name" in it.'


@dataclass(frozen=True)
class Config:
    """What the file sets, by the settings' fields."""

    server: dict[str, Any]
    models: list[dict[str, Any]]  # each with its `name` and its `model`; the default first


def read_config(file: Path) -> Config:
    """Raises ValueError."""
    document, folder = _read_document(file), file.absolute().parent
    top = {key: value for key, value in document.items() if key not in _OWN_KEYS}
    for key in top:
        if find(_IN_A_TABLE, key):
            raise ValueError(f"{key!r} is at the top, and belongs in a model's table, under [models.NAME].")
        if not find(_TOP, key):
            raise ValueError(f"At the top, {unknown(key, [*_OWN_KEYS, *(setting.key for setting in _TOP)])}")
    tables = document.get("models")
    if not (tables and isinstance(tables, dict) and all(isinstance(table, dict) for table in tables.values())):
        raise ValueError(_SHAPE)
    default = document.get("default", next(iter(tables)))
    if not isinstance(default, str) or default not in tables:
        raise ValueError(f"The default, {default!r}, is not one of the models: {', '.join(tables)}.")
    names = sorted(tables, key=lambda name: name != default)
    return Config(read_values(_TOP, top, folder), [_read_table(name, tables[name], folder) for name in names])


def _read_document(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ValueError(f"It cannot be read: {error.strerror}.") from None
    except ValueError as error:
        raise ValueError(f"It is not TOML in UTF-8: {error}.") from None


def _read_table(name: str, table: dict[str, Any], folder: Path) -> dict[str, Any]:
    if not name:
        raise ValueError(f"A model's name is empty. {_SHAPE}")
    for key, value in table.items():
        if isinstance(value, dict) and "model" in value:
            raise ValueError(f'A name with a dot in it needs quotes, as in [models."{name}.{key}"].')
        if key == "default" or find(_TOP, key):
            raise ValueError(f"{key!r} is in [models.{name}], and belongs at the top of the file, above every table.")
    if "name" in table:
        raise ValueError(f"In [models.{name}]: the heading names the model, so leave out 'name'.")
    try:
        values = read_values(_IN_A_TABLE, table, folder)
    except ValueError as error:
        raise ValueError(f"In [models.{name}], {error}") from None
    if not values.get("model"):
        raise ValueError(f"[models.{name}] has no model. {_SHAPE}")
    return {**values, "name": name}
