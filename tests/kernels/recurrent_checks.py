"""What a device's recurrent kernels must do with their slots. `tests/decoder` checks their formulas."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.kernels.batches import pack, scattered_tables
from tokenport_server.kernels.device_batch import DeviceBatch
from tokenport_server.kernels.operands import Convolution, DeltaRule

SLOTS = 7


def batch_of(counts, reads, writes, device):
    batch = pack([(0, count) for count in counts], scattered_tables(counts)[0])
    return DeviceBatch.of(replace(batch, state_reads=np.int32(reads), state_writes=np.int32(writes)), device)


class RecurrentChecks:
    """A subclass supplies the fixtures `kernels`, `device` and `dtype`."""

    @pytest.mark.parametrize("kind", ["convolution", "gated", "delta rule"])
    def test_a_state_is_kept_after_just_the_rows_that_ask(self, kernels, device, dtype, kind):
        generator = torch.Generator().manual_seed(0)
        x, ba, weights = (torch.randn(size, generator=generator).to(device) for size in ((6, 60), (6, 4), (4, 20)))
        x, floats = x.to(dtype), 2 * 10 * 20 if kind == "delta rule" else 3 * 20
        room = torch.zeros(SLOTS, floats + 32, device=device)
        states = room[:, 16:-16]

        def run(rows, *step):
            batch = batch_of(*step, device)
            if kind == "delta rule":
                rule = DeltaRule(1, 2, 10, 20, weights[0, :2] - 3, weights[1, :2])
                return kernels.delta_rule(x[rows], ba[rows], rule, states, batch)
            return kernels.convolve(x[rows], Convolution(weights, None, kind == "gated"), states, batch)

        whole = run([0, 1, 2, 3, 4, 5], [6], [0], [0, 1, 0, 2, 3, 4])
        before = room.clone()
        again = run([2, 3, 4, 5, 2, 0], [3, 1, 1, 1], [1, 3, 1, 0], [0, 0, 5, 0, 0, 0])  # two share a slot

        torch.testing.assert_close(again, whole[[2, 3, 4, 5, 2, 0]], atol=2e-2, rtol=2e-2)
        torch.testing.assert_close(states[5], states[3], atol=1e-4, rtol=1e-4)
        assert states[1:6].any(dim=1).all()
        assert torch.equal(room[:5], before[:5])
        assert not torch.cat([room[0], room[6], room[:, :16].flatten(), room[:, -16:].flatten()]).any()
