"""The settings of one model, and the options that they make."""

from typing import Any

from tokenport_cli.settings import settings_of
from tokenport_server.options import LOADING, EngineOptions, ModelOptions

# Those about loading come first, as in the help.
MODEL_SETTINGS = sorted(
    settings_of(ModelOptions, EngineOptions, heading="Running the model"), key=lambda each: each.flag.section != LOADING
)


def model_options(model: str, name: str | None = None, **given: Any) -> ModelOptions:
    from tokenport_server.files.locating import served_name

    given = {field: value for field, value in given.items() if value is not None}
    engine = {field: given.pop(field) for field in EngineOptions.__struct_fields__ if field in given}
    return ModelOptions(name=name or served_name(model), engine=EngineOptions(path=model, **engine), **given)
