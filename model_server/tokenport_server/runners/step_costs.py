"""What a step of 1, 2, 3... rows takes, relative to one row. The engine weighs a draft's chances against this.

The figures are fixed, so that the same requests are always planned in the same steps. They overestimate a row's cost,
so that drafting stays rare where it may not pay.
"""

import torch

from tokenport_server.options import RunnerName

DRAFTED_ROWS = 32  # the most in a GPU's step with drafts


def step_costs(runner: RunnerName, device: torch.device) -> tuple[float, ...]:
    if runner == "fused" and device.type == "cpu":  # a few rows hide behind reading the weights; more are arithmetic
        return tuple(1 + 0.07 * min(more, 3) + 0.16 * max(more - 3, 0) for more in range(12))
    if device.type == "cuda":  # rows are nearly free, but the host falls into step, and waits for each draw
        return (1, *(1.3 + 0.03 * more for more in range(1, DRAFTED_ROWS)))
    # Libraries have a product for one row that can be much faster than the one for two.
    return (1, *(1.5 + 0.1 * more for more in range(1, 12)))


def draft_costs(device: torch.device, weight_share: float, byte_share: float) -> tuple[float, float]:
    """What a draft model's step takes, and what each of its rows adds. The shares are of the large model's."""
    if device.type == "cuda":  # a small model waits on its launches, and the host on each draw
        return byte_share + 0.1, 0.005 * weight_share
    return byte_share, 0.12 * weight_share
