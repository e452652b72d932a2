"""What this machine offers: a device, its memory, cores, and the dtypes that run well."""

import math
import os
import sys
from pathlib import Path

import psutil
import torch

from tokenport_server.errors import StartupError, one_line
from tokenport_server.files.packed import mapped_bytes

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_SMALL_MODEL = 1_000_000_000  # parameters
_CGROUP = Path("/sys/fs/cgroup")  # a container's limits, in version 2's files or in version 1's


def choose_device(name: str | None) -> torch.device:
    if name is None or name.startswith("cuda"):
        _check_driver()
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    kind, colon, index = name.partition(":")
    if kind not in ("cpu", "cuda", "mps") or (colon and not index.isdecimal()):
        raise StartupError(f"{name!r} is not a device. Give --device cpu, mps, cuda or cuda:N.")
    present = getattr(torch, kind).device_count()
    if int(index or 0) >= present:
        raise StartupError(f"There is no device {name}: torch sees {present} of that kind. Choose another --device.")
    return torch.device(kind, int(index or 0)) if kind == "cuda" else torch.device(kind)


def _check_driver() -> None:
    """torch counts GPUs through the driver's management library, which answers even where CUDA cannot start."""
    if not torch.cuda.device_count() or torch.cuda.is_available():
        return
    try:
        torch.cuda.init()
    except RuntimeError as error:
        raise StartupError(
            f"This machine has an NVIDIA GPU, but torch {torch.__version__} cannot use it. Install a driver for CUDA "
            f"{torch.version.cuda} or a torch that is built for this driver, or give --device cpu. "
            f"The cause: {one_line(error)}"
        ) from error


def choose_dtype(
    name: str | None, device: torch.device, saved: torch.dtype, parameters: int, *, fused: bool
) -> torch.dtype:
    """`saved` is the checkpoint's dtype."""
    if name is not None:
        if name not in _DTYPES:
            raise StartupError(f"{name!r} is not a dtype. Give --dtype {', '.join(_DTYPES)}.")
        return _DTYPES[name]
    float32_fits = parameters * 4 < free_memory(device) * 0.7
    if device.type == "cpu":
        # The fused decoder reads any dtype at full speed; torch's 16-bit products need the CPU's help.
        keep = fused or (saved == torch.bfloat16 and has_fast_bfloat16())
        if keep and saved != torch.float32:
            return saved
        return torch.float32 if float32_fits else torch.bfloat16
    # Small float32 models, GPT-2 above all, lose much to rounding and gain little from it.
    if saved == torch.float32 and parameters < _SMALL_MODEL and float32_fits:
        return saved
    lacks_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    return torch.float16 if saved == torch.float16 or lacks_bfloat16 else torch.bfloat16


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def has_fast_bfloat16() -> bool:
    """Whether torch multiplies those with the CPU's own instructions, which it does through oneDNN."""
    features = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def count_threads(cgroup: Path = _CGROUP) -> int:
    """The physical cores that this process may keep busy."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(psutil.Process, "cpu_affinity"):  # macOS has none
        limits.append(len(psutil.Process().cpu_affinity()))
    match _read(cgroup / "cpu.max") or _read(cgroup / "cpu/cpu.cfs_quota_us") + _read(cgroup / "cpu/cpu.cfs_period_us"):
        case [quota, period] if quota.isdecimal():
            limits.append(math.floor(int(quota) / int(period)))
    return max(1, min(limits))


def free_memory(device: torch.device, cgroup: Path = _CGROUP) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    if device.type == "mps":
        torch.mps.empty_cache()
        return min(free, torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory())
    mapped = mapped_bytes() if sys.platform == "linux" else 0
    free = max(free - mapped, 0)
    match _read(cgroup / "memory.max") or _read(cgroup / "memory/memory.limit_in_bytes"):
        case [limit] if limit.isdecimal():
            # Cached files count towards the limit, but give way: only anonymous memory and mapped weights are taken.
            words = _read(cgroup / "memory.stat") or _read(cgroup / "memory/memory.stat")
            usage = dict(zip(words[::2], words[1::2], strict=True))
            mapped = min(mapped, int(usage.get("file_mapped") or usage.get("total_mapped_file") or 0))
            return min(free, int(limit) - int(usage.get("anon") or usage.get("total_rss") or 0) - mapped)
    return free


def total_memory(device: torch.device) -> int:
    """The most that could ever be free."""
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total


def _read(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def format_bytes(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.2f} MiB"
