"""What the kernels are compiled for, and where the result is kept."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numba
import platformdirs
from numba.core import config

# Inside a kernel these are numba's own types, which mypy cannot follow.
Pointer = Any
Record = Any
Kernel = Any

_features = config.CPU_FEATURES if config.CPU_FEATURES is not None else llvm.get_host_cpu_features().flatten()
FEATURES = frozenset(name[1:] for name in _features.split(",") if name.startswith("+"))
X86 = llvm.get_process_triple().startswith("x86_64")
SUPPORTED = {"avx2", "fma", "f16c"} <= FEATURES or llvm.get_process_triple().startswith(("aarch64", "arm64"))

# Floats in a vector. Arm's 32 registers of 4 make 16 pairs, the same budget as AVX2's 16 registers of 8.
LANES, REGISTERS = (16, 32) if "avx512bw" in FEATURES else (8, 16)
# Multiplies 16-bit lanes and adds each pair, where one instruction does.
PAIR_PRODUCT = "llvm.x86.avx512.pmaddw.d.512" if LANES == 16 else "llvm.x86.avx2.pmadd.wd" if X86 else None
# How bytes are multiplied and added four at a time. Without any, LLVM widens them first.
BYTE_PRODUCT = "maddubs" if X86 else "sdot" if "dotprod" in FEATURES else None
if FEATURES & ({"avx512vnni"} if LANES == 16 else {"avxvnni"}):
    BYTE_PRODUCT = "vnni"

# Kernels work on memory that Python owns, so they need no reference counts.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Callable[..., Any]) -> Kernel:
    """A function that only other kernels call."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)


def entry(function: Callable[..., Any]) -> Kernel:
    """A kernel that Python calls. It releases the interpreter lock."""
    with _cache_folder():
        return numba.njit(nogil=True, cache=True, **_OPTIONS)(function)


def compile_apart(function: Callable[..., Any], signature: Any, variant: str = "") -> Any:
    """Compile a kernel now, into a function with C's calling convention.

    Closures of one function each need a `variant`, or their cached symbols could clash.
    """
    function.__qualname__ += hashlib.sha256(variant.encode()).hexdigest()[:16] if variant else ""
    with _cache_folder():
        return numba.cfunc(signature, cache=True, _nrt=False, error_model="numpy")(function)


@cache
def _sources_digest() -> str:
    """Of the kernels, and of the modules whose constants are compiled into them."""
    here = Path(__file__).parent
    constants = ("kernels/noise.py", "kernels/quantized.py", "engine/blocks.py")
    paths = [*sorted(here.glob("*.py")), *(here.parents[1] / name for name in constants)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16]


@contextmanager
def _cache_folder() -> Iterator[None]:
    """numba's cache does not see an edit to a callee in another file, so the folder's name has to."""
    chosen = config.CACHE_DIR
    parent = Path(chosen or platformdirs.user_cache_dir("tokenport"))
    config.CACHE_DIR = str(parent / f"kernels-{_sources_digest()}")
    try:
        yield
    finally:
        config.CACHE_DIR = chosen
