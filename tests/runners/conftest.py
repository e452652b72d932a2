import pytest
import torch


@pytest.fixture(autouse=True)
def _one_torch_thread():
    """Tiny models need no more. The count is the whole process's, so it is put back."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
