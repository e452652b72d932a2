import pytest

from tests.processes import SMALL_MODEL, serve


@pytest.fixture(scope="session")
def served():
    """One real `tokenport serve` for the whole run, with `.url`, `.grpc_address` and `.model`."""
    with serve(SMALL_MODEL) as server:
        yield server
