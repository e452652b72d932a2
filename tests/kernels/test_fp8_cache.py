"""The device kernels on an FP8 cache."""

import os
import subprocess
import sys

import pytest
import torch

from tests.kernels.batches import pack, scattered_tables
from tests.kernels.test_triton import SHARED_MEMORY, batch_of, compile_for, empty, kernels  # noqa: F401
from tokenport_server.engine.blocks import BLOCK_SIZE
from tokenport_server.kernels import reference
from tokenport_server.kernels.device_batch import DeviceBatch
from tokenport_server.kernels.operands import Heads


@pytest.fixture
def tested(monkeypatch):
    """Triton's kernels under its interpreter, and else torch's."""
    if not os.environ.get("TRITON_INTERPRET"):
        return reference

    def convert(values, source, *_):  # the interpreter's own rounding loses the carry into the exponent
        if source.is_fp8():
            return torch.tensor(values).view(torch.float8_e4m3fn).half().numpy()
        return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    monkeypatch.setattr("triton.runtime.interpreter._convert_float", convert)
    return kernels


def test_it_holds_the_nearest_numbers_and_is_read_as_they_are(tested):
    (tables, blocks), generator = scattered_tables([35, 1]), torch.Generator().manual_seed(0)
    packed = pack([(0, 35), (0, 1)], tables)
    queries, rows = (torch.randn(size, generator=generator).half() for size in ((36, 4, 16), (2, 36, 2, 16)))
    rows[1, 0, 0, 0] = 1000
    batch, caches = DeviceBatch.of(packed, "cpu"), torch.zeros(2, blocks, BLOCK_SIZE, 2, 16).to(torch.float8_e4m3fn)

    tested.store(*rows, *caches, batch)

    wide = caches.half()
    torch.testing.assert_close(wide.flatten(1, 2)[:, packed.slots[0]], rows.clamp(max=448), rtol=1 / 16, atol=2e-3)
    expected = reference.attend(queries, *wide, batch, 0.25)
    torch.testing.assert_close(tested.attend(queries, *caches, batch, 0.25), expected, rtol=5e-3, atol=5e-3)


@pytest.mark.slow
def test_the_same_under_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "nearest"]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("capability", [89, 90, 120])
def test_the_kernels_of_an_fp8_cache_fit_each_architecture_that_has_it(compile_for, capability):  # noqa: F811
    compiled, batch = compile_for(capability), batch_of([(0, 1), (0, 2)])
    cache = empty(1, BLOCK_SIZE, 8, 128, dtype=torch.float8_e4m3fn)
    kernels.store(empty(3, 8, 128), empty(3, 8, 128), cache, cache, batch)
    heads = Heads(32, False, None, None, None)
    queries = kernels.rope_store(empty(3, 48 * 128), heads, None, torch.empty(1, 128), cache, cache, batch)
    kernels.attend(queries, cache, cache, batch, 0.1)
    assert {kernel.name for kernel in compiled.values()} == {"_store", "_rope_store", "_attend", "_merge"}
    assert all(kernel.metadata.shared <= SHARED_MEMORY[capability] for kernel in compiled.values())
