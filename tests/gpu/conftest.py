import os
import sys

import pytest
import torch


def pytest_runtest_logreport(report):
    """A failure is shown at once, since a run that is cut short never gets to pytest's summary."""
    if report.failed and "PYTEST_XDIST_WORKER" not in os.environ:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", file=sys.stderr, flush=True)


@pytest.fixture(autouse=True)
def replace_a_worker_whose_device_has_faulted():
    """Every later test in its process would fail too, and hide what else is wrong. xdist starts another."""
    yield
    if "PYTEST_XDIST_WORKER" in os.environ and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)
