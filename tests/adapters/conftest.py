from types import SimpleNamespace

import pytest

from tests.runners.conftest import _one_torch_thread  # noqa: F401
from tests.tiny_models import save_tiny_model


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A tiny Llama whose head is tied to its embedding."""
    folder = tmp_path_factory.mktemp("base")
    return SimpleNamespace(folder=folder, model=save_tiny_model(folder, "llama"))
