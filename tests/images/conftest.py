from functools import cache

import pytest

from tests.images.checkpoints import save_checkpoint


@pytest.fixture(scope="package")
def checkpoint(tmp_path_factory):
    return cache(lambda name: save_checkpoint(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="package")
def text_layer(checkpoint):
    return cache(lambda name: checkpoint(name).served())
