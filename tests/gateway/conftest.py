import openai
import pytest

from tests.gateway.scripted import running_backend, running_gateway


@pytest.fixture(scope="module")
def module_backend():
    with running_backend() as backend:
        yield backend


@pytest.fixture
def backend(module_backend):
    module_backend.reset()
    return module_backend


@pytest.fixture(scope="module")
def module_gateway(module_backend):
    # One for each module: gRPC wants one event loop at a time in a process, and other tests bring their own.
    with running_gateway(module_backend.address) as gateway:
        yield gateway


@pytest.fixture
def api(backend, module_gateway):
    return module_gateway


@pytest.fixture
def sdk(api):
    with openai.OpenAI(base_url=f"{api.url}/v1", api_key="none", max_retries=0) as client:
        yield client
