"""The kernels compile for an FP8 cache. `checks.py` has what they compute."""

import pytest
import torch

from tests.kernels.test_triton import SHARED_MEMORY, batch_of, compile_for, empty, kernels  # noqa: F401
from tokenport_server.engine.blocks import BLOCK_SIZE
from tokenport_server.kernels.operands import Heads


@pytest.mark.slow
@pytest.mark.parametrize("capability", [89, 90])
def test_the_kernels_of_an_fp8_cache_fit_each_architecture_that_has_it(compile_for, capability):  # noqa: F811
    compiled, batch = compile_for(capability), batch_of([(0, 1), (0, 2)])
    cache = empty(1, BLOCK_SIZE, 8, 128, dtype=torch.float8_e4m3fn)
    kernels.store(empty(3, 8, 128), empty(3, 8, 128), cache, cache, batch)
    heads = Heads(32, False, None, None, None)
    queries = kernels.rope_store(empty(3, 48 * 128), heads, None, torch.empty(1, 128), cache, cache, batch)
    kernels.attend(queries, cache, cache, batch, 0.1)
    assert {kernel.name for kernel in compiled.values()} == {"_store", "_rope_store", "_attend", "_merge"}
    assert all(kernel.metadata.shared <= SHARED_MEMORY[capability] for kernel in compiled.values())
