"""`make gpu`, rehearsed on a CPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tiny_models import tiny_model

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.slow


def test_a_failed_part_leaves_its_cause_and_the_later_parts_their_figures(tmp_path):
    tiny_model("llama").config.save_pretrained(tmp_path / "dense")
    models = [f"--model={tmp_path / 'dense'}", f"--mixture={tmp_path / 'absent'}"]
    flags = ["--device=cpu", "--shrink=32", f"--results={tmp_path / 'gpu.md'}"]
    flags += ["--only", "tests", "mixture", "served"]
    command, no_workers = [sys.executable, ROOT / "benchmarks/gpu.py"], {"PYTEST_XDIST_AUTO_NUM_WORKERS": "0"}
    done = subprocess.run([*command, *models, *flags], env=os.environ | no_workers, capture_output=True, text=True)

    assert done.stderr.endswith("These parts failed: mixture.\n")
    tests, failure, success, table = (tmp_path / "gpu.md").read_text().split("\n\n")
    assert tests.startswith("tests ended after")
    assert failure.startswith("mixture failed after")
    assert "absent" in failure
    assert success.startswith("served ended after")
    assert success.count("tokens/s") == 4
    assert table == done.stdout


FAULTING = """
import torch

def test_faults():
    def synchronize():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, synchronize
    synchronize()

def test_comes_later():
    assert not torch.cuda.is_initialized()
"""


def test_a_device_fault_is_shown_and_fails_no_later_test(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # or the new run would take itself for a worker
    (tmp_path / "conftest.py").write_text((ROOT / "tests/gpu/conftest.py").read_text())
    (tmp_path / "test_faulting.py").write_text(FAULTING)
    done = subprocess.run([sys.executable, "-m", "pytest", "-v", "-n=1"], cwd=tmp_path, capture_output=True, text=True)

    assert "illegal memory access" in done.stderr
    assert "PASSED test_faulting.py::test_comes_later" in done.stdout
