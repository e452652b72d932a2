import numpy as np
import pytest
import torch

from tests.kernels.draws import DrawChecks
from tokenport_server.kernels.cpu import sampling


class TestDraw(DrawChecks):
    @pytest.fixture
    def draw(self):
        return sampling.draw

    @pytest.fixture
    def device(self):
        return "cpu"


def drawn(probabilities, count):
    uniforms = np.random.default_rng(0).random(count)
    settings = np.column_stack([np.tile([1.0, 0, 1, 0], (count, 1)), uniforms])
    return sampling.draw(torch.tensor(probabilities).float().log().repeat(count, 1), settings).numpy()


@pytest.mark.parametrize("spread", [0, 1, 3])
def test_tokens_are_drawn_as_often_as_they_are_likely(spread):
    probabilities = np.exp(np.random.default_rng(1).normal(0, spread, 200))
    probabilities /= probabilities.sum()
    expected, counts = 50_000 * probabilities, np.bincount(drawn(probabilities, 50_000), minlength=200)
    common = expected > 5
    chi_squared, cells = ((counts - expected) ** 2 / expected)[common].sum(), common.sum()
    assert chi_squared < cells + 4 * (2 * cells) ** 0.5
    assert abs(counts[~common].sum() - expected[~common].sum()) <= 4 * expected[~common].sum() ** 0.5


def test_like_distributions_give_the_same_token_for_the_same_key():
    """One shared uniform would agree in none of these draws."""
    assert (drawn([0.1] * 10 + [0], 1000) == drawn([0] + [0.1] * 10, 1000)).mean() > 0.75
