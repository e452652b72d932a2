from queue import Queue

import pytest

from tests.guard.stack import Certificates, Stack


@pytest.fixture(scope="module")
def module_stack():
    stack = Stack()
    yield stack
    stack.loop.call_soon_threadsafe(stack.loop.stop)


@pytest.fixture
def stack(module_stack):
    module_stack.backend.holds, module_stack.backend.streams = False, Queue()
    return module_stack


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    return Certificates.make(tmp_path_factory.mktemp("pem"))
