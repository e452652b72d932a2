import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")


@pytest.mark.skipif(not torch.version.cuda, reason="needs a torch that is built for CUDA")
@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_the_device_path_on_a_fake_gpu(marks):
    command = [sys.executable, "-m", "pytest", "-q", "-m", marks, str(Path(__file__).with_name("on_fake_cuda.py"))]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
