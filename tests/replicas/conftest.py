import asyncio

import pytest

from tests.replicas.synthetic import LoopBackend, write_checkpoint
from tokenport_server.catalog.load_model import load_model
from tokenport_server.options import EngineOptions, ModelOptions


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("synthetic"))


@pytest.fixture(scope="session")
def model(checkpoint):
    return asyncio.run(load_model(ModelOptions(name="m", engine=EngineOptions(path=str(checkpoint))), LoopBackend))
