import asyncio
from unittest.mock import Mock

import pytest

from tokenport_server.backends.process import ProcessBackend
from tokenport_server.catalog.load_model import load_model
from tokenport_server.errors import StartupError
from tokenport_server.options import EngineOptions, ModelOptions

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.parametrize(
    ("option", "value"),
    [("chat_template", __file__), ("tool_format", "hermes"), ("generation_defaults", {"temperature": 0})],
)
def test_an_embedder_refuses_what_only_steers_generation(option, value):
    options = ModelOptions(name="embedder", engine=EngineOptions(path=EMBEDDER), **{option: value})
    with pytest.raises(StartupError, match=f"--{option.replace('_', '-')} does not apply to embedding models"):
        asyncio.run(load_model(options, ProcessBackend))


def test_an_embedder_takes_a_step_timeout():
    make_backend = Mock(side_effect=StartupError("its engine is not needed"))
    options = ModelOptions(name="embedder", engine=EngineOptions(path=EMBEDDER, step_timeout=600))
    with pytest.raises(StartupError, match="not needed"):
        asyncio.run(load_model(options, make_backend))
    assert make_backend.call_args.args[0].step_timeout == 600
