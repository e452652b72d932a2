"""What can be checked of the Triton kernels with no GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.decoder.device_checks import TABLE
from tests.kernels.batches import pack, scattered_tables, with_states
from tokenport_server.engine.blocks import BLOCK_SIZE
from tokenport_server.kernels.device_batch import DeviceBatch
from tokenport_server.kernels.operands import (
    Activation,
    Convolution,
    DeltaRule,
    Heads,
    Matrix,
    Norm,
    Router,
    Stack,
    Stream,
    Terms,
)
from tokenport_server.kernels.packed import Packed

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402

from tokenport_server.kernels.triton import TritonKernels, rowwise, vector  # noqa: E402

# The most that one program may have, by compute capability.
SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024, 120: 99 * 1024}
REGISTERS = 64 * 1024
MOST_SPILLED = 256  # bytes of a thread's stack: a few values outside the inner loop

kernels = TritonKernels()


@pytest.mark.parametrize(
    "part",
    [
        "TestKernels",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("TestDraw", "TestDecoder", "TestOffsets")),
    ],
)
def test_under_the_interpreter(part):
    # Triton reads the variable as it is imported.
    command = [sys.executable, "-m", "pytest", "-q", f"{Path(__file__).with_name('interpreted.py')}::{part}"]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture
def compile_for(monkeypatch):
    """Turn each launch into the compilation that it would need on a GPU. Gives the kernels so compiled, by hash."""

    def start(capability):
        compiled, run = {}, triton.JITFunction.run

        def compile_only(function, *arguments, **options):
            kernel = run(function, *arguments, **options | {"warmup": True})
            compiled[kernel.hash] = kernel

        driver = SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            get_current_device=lambda: f"sm_{capability}",  # Triton keeps its kernels by device
            get_current_stream=lambda _: 0,
        )
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        monkeypatch.setattr(triton.JITFunction, "run", compile_only)
        return compiled

    return start


def usage(kernel, folder):
    """A thread's registers, and the bytes of its stack."""
    (folder / "cubin").write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", folder / "cubin"]
    return map(int, re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True)).groups())


def empty(*size, dtype=torch.bfloat16):
    """It takes no memory until it is written to."""
    return torch.empty(size, dtype=dtype)


def packed(outputs, inputs, form):
    codes = {"q8": torch.int8, "fp8": torch.float8_e4m3fn}.get(form, torch.uint8)
    scales = empty(outputs, inputs // 32, dtype=torch.float16)
    held = empty(outputs, inputs // 2 if codes == torch.uint8 else inputs, dtype=codes)
    return Packed(held, scales, scales if form == "q4" else None, None, TABLE if form == "table" else None)


def batch_of(runs):
    return DeviceBatch.of(pack(runs, scattered_tables([end for _, end in runs])[0]), "cpu")


def attend(runs, head_dim, dtype=torch.bfloat16, kv_heads=8, using=kernels, **options):
    batch, cache = batch_of(runs), empty(1, BLOCK_SIZE, kv_heads, head_dim, dtype=dtype)
    using.attend(empty(len(batch.tokens), 32, head_dim, dtype=dtype), cache, cache, batch, 0.1, **options)


def launch_attention():
    runs = [(0, 1), (0, 2)]
    attend(runs, 64, window=128, sinks=torch.empty(32))
    attend(runs, 80, torch.float16, window=4096, softcap=50.0)
    attend(runs, 128)
    attend(runs, 256, window=1024)
    attend(runs, 256, window=1024, last_seen=torch.empty(3, dtype=torch.int32))
    attend(runs, 512, kv_heads=2)


def launch_rows(rows=1):
    batch, x, norm = batch_of([(0, rows)]), empty(rows, 4096), Norm(empty(4096), 1e-5, 4096)
    kernels.add_norm(Stream(x, x), norm)
    kernels.add_norm(Stream(x, x, 0.5, norm, torch.empty(1)), None)
    kernels.activate(empty(rows, 2 * 14336), Activation(1.6, 0.07))
    kernels.linear(x[:1], empty(64, 4096), None)
    kernels.add_norm_linear(Stream(x[:1], x[:1]), norm, Matrix(empty(64, 4096), empty(64)))
    cache, large = empty(1, BLOCK_SIZE, 8, 128), empty(1, BLOCK_SIZE, 2, 512)
    kernels.store(empty(rows, 8, 128), empty(rows, 8, 128), cache, cache, batch)
    qkv, by_head = empty(rows, 48 * 128), Norm(empty(512), 1e-5, 512)
    spanning = Heads(32, False, norm, Norm(empty(1024), 1e-5, 1024), None, 8.0, 0.1, 16384)
    kernels.rope_store(
        qkv, spanning, kernels.mean_squares(qkv, (4096, 1024), (4096, 1024)), torch.empty(1, 64), cache, cache, batch
    )
    heads = Heads(16, False, by_head, by_head, Norm(None, 1e-5, 512))
    kernels.rope_store(empty(rows, 20 * 512), heads, None, torch.empty(1, 512), large, large, batch)
    terms = Terms({}, empty(8, 3, dtype=torch.int64), 64)
    kernels.add_terms(empty(rows, 6144), x, terms, kernels.group(batch.adapters, 8))
    logits = torch.empty(rows, 128256)
    kernels.pick(logits, *torch.empty(5, rows))
    kernels.least_kept(logits, logits[:, 0], logits[:, 0], np.full(rows, 40.0), np.full(rows, 0.9))


def launch_recurrent(rows=1):
    batch = DeviceBatch.of(with_states(pack([(0, rows)], scattered_tables([rows])[0])), "cpu")
    states, qkvz, by_head = torch.empty(2, 1 << 20), empty(rows, 12288), torch.empty(32)
    qkv = kernels.convolve(qkvz, Convolution(torch.empty(4, 8192)), states, batch)
    mixed = kernels.delta_rule(qkv, torch.empty(rows, 64), DeltaRule(16, 32, 128, 128, by_head, by_head), states, batch)
    kernels.apply_gate(mixed, qkvz[:, 8192:], Norm(empty(128), 1e-6, 128))
    kernels.apply_gate(mixed, mixed)
    kernels.apply_gate(mixed, torch.empty(rows, 1))
    kernels.convolve(qkvz, Convolution(torch.empty(3, 4096), torch.empty(4096), gated=True), states, batch)


def launch_products():
    for form in ("q4", "q8", "fp8"):
        for rows in (1, 16, 256):
            kernels.linear(empty(rows, 4096), packed(256, 4096, form), None)
    for weight in (empty(256, 4096), packed(256, 4096, "q4")):
        TritonKernels(repeatable=True).linear(empty(1, 4096), weight, None)


def mix(rows, experts, top_k, hidden, width, form=None, **routing):
    def stack(outputs, inputs):
        weight = packed(experts * outputs, inputs, form) if form else empty(experts * outputs, inputs)
        return Stack(weight, empty(experts * outputs) if form else None, experts)

    x = empty(rows, hidden)
    routes = kernels.route(kernels.linear(x, empty(experts, hidden), None, torch.float32), Router(top_k, **routing))
    kernels.mix_experts(x, routes, stack(2 * width, hidden), stack(hidden, width), Activation(), x)


def launch_experts():
    for rows in (1, 64, 8192):
        mix(rows, 8, 2, 4096, 14336)
        mix(rows, 32, 4, 2880, 2880, "table")
    mix(64, 256, 8, 2048, 512, sigmoid=True, choice_bias=torch.empty(256), groups=8, top_groups=4)


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize("launch", [launch_attention, launch_rows, launch_recurrent, launch_products, launch_experts])
def test_kernels_fit_each_architecture(compile_for, capability, launch, tmp_path):
    compiled, faults = compile_for(capability), []
    launch()
    assert compiled
    for kernel in compiled.values():
        (registers, stack), shared = usage(kernel, tmp_path), kernel.metadata.shared
        threads = 32 * kernel.metadata.num_warps
        if shared > SHARED_MEMORY[capability] or registers * threads > REGISTERS or stack > MOST_SPILLED:
            faults.append((kernel.name, shared, registers, stack, kernel.src.constants))
        assert not re.search(r"\b(atom|red)\.global", kernel.asm["ptx"]), kernel.name
    assert not faults


def test_the_kernels_of_a_large_quantized_model_keep_their_values_in_registers(compile_for, tmp_path):
    compiled = compile_for(90)
    x, logits, norm = empty(1, 4096), torch.empty(1, 128256), Norm(empty(4096), 1e-5, 4096)
    weight = Packed(empty(64, 2048, dtype=torch.uint8), empty(64, 128, dtype=torch.float16), None, None)
    vector.norm_multiply(Stream(x, x), norm, Matrix(weight), Activation())
    rowwise.add_norm_rounded(Stream(x, x), norm)
    rowwise.round_rows(empty(1, 2 * 14336), Activation())
    kernels.least_kept(logits, logits[:, 0], logits[:, 0], np.array([np.inf]), np.array([0.9]))

    assert len(compiled) == 5
    for kernel in compiled.values():
        _, stack = usage(kernel, tmp_path)
        assert stack == 0, kernel.name
    four_bits = next(iter(compiled.values()))
    assert four_bits.metadata.shared <= 512  # only for the last sums
    assert not re.search(r"(fma|mul|add)\S*\.ftz", four_bits.asm["ptx"])  # or codes would read as zeros


@pytest.mark.slow
def test_a_batch_of_another_size_compiles_nothing_new(compile_for):
    compiled = compile_for(90)

    def launch(rows):
        attend([(7 * rows, 7 * rows + 1)] * rows + [(5, 6 + rows)], 128)
        launch_rows(rows)
        launch_recurrent(rows)
        kernels.linear(empty(rows, 4096), packed(256, 4096, "q4"), None)
        mix(rows, 32, 4, 2880, 2880, "table")

    for rows in (1, 3, 1024):
        launch(rows)
    before = set(compiled)
    for rows in (2, 16, 33, 130, 601):
        launch(rows)
    assert set(compiled) == before


def test_repeatable_kernels_are_the_same_for_every_batch(compile_for):
    compiled, repeatable = compile_for(90), TritonKernels(repeatable=True)
    for runs in ([(900, 901)], [(0, 300)], [(5, 6)] * 70 + [(0, 2)]):
        attend(runs, 64, using=repeatable)
    for rows in (1, 2, 64, 300):
        repeatable.linear(empty(rows, 4096), empty(256, 4096), None)
    assert [kernel.name for kernel in compiled.values()] == ["_attend", "_multiply_tile"]
