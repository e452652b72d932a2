import psutil
import pytest
import torch
from torch import bfloat16, float16, float32

from tokenport_server import hardware
from tokenport_server.errors import StartupError

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
SMALL, LARGE = 10**8, 8 * 10**9  # parameters


@pytest.fixture(autouse=True)
def _no_affinity(monkeypatch):
    monkeypatch.delattr(psutil.Process, "cpu_affinity", raising=False)


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000\n"}, 16),
        ({"cpu.max": "350000 100000\n"}, 3),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
    ],
)
def test_threads_are_the_physical_cores_within_a_containers_quota(tmp_path, monkeypatch, files, threads):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32 if logical else 16)
    assert hardware.count_threads(write_files(tmp_path, files)) == threads


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "5000\n", "memory.stat": "anon 1000\nfile 3000\n"},
        {"memory/memory.limit_in_bytes": "5000\n", "memory/memory.stat": "total_cache 3000\ntotal_rss 1000\n"},
    ],
)
def test_free_memory_is_within_a_containers_limit(tmp_path, files):
    assert hardware.free_memory(CPU, write_files(tmp_path, files)) == 4000


@pytest.mark.parametrize(
    ("saved", "parameters", "fused", "fast_bfloat16", "chosen"),
    [
        (bfloat16, SMALL, True, False, bfloat16),
        (float16, SMALL, True, False, float16),
        (float32, SMALL, True, True, float32),
        (bfloat16, SMALL, False, False, float32),
        (bfloat16, SMALL, False, True, bfloat16),
        (float32, SMALL, False, True, float32),
        (bfloat16, LARGE, False, False, bfloat16),
    ],
)
def test_a_cpus_dtype(monkeypatch, saved, parameters, fused, fast_bfloat16, chosen):
    monkeypatch.setattr(hardware, "free_memory", lambda device: 24 * 2**30)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": fast_bfloat16})
    assert hardware.choose_dtype(None, CPU, saved, parameters, fused=fused) == chosen


@pytest.mark.parametrize(
    ("saved", "parameters", "capability", "chosen"),
    [
        (bfloat16, LARGE, (9, 0), bfloat16),
        (bfloat16, LARGE, (7, 5), float16),
        (float16, LARGE, (9, 0), float16),
        (float32, LARGE, (9, 0), bfloat16),
        (float32, SMALL, (9, 0), float32),
    ],
)
def test_a_gpus_dtype(monkeypatch, saved, parameters, capability, chosen):
    monkeypatch.setattr(hardware, "free_memory", lambda device: 80 * 2**30)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert hardware.choose_dtype(None, CUDA, saved, parameters, fused=True) == chosen


@pytest.mark.parametrize("name", [None, "cuda", "cuda:0"])
def test_a_driver_that_is_too_old_stops_the_start_unless_the_cpu_is_asked_for(monkeypatch, name):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")

    for function, answer in {"device_count": lambda: 1, "is_available": lambda: False, "init": init}.items():
        monkeypatch.setattr(torch.cuda, function, answer)
    with pytest.raises(StartupError, match=r"Install a driver .* --device cpu.* too old"):
        hardware.choose_device(name)
    assert hardware.choose_device("cpu") == CPU
