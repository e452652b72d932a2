"""What the numba, torch and Triton draws must all do. A subclass supplies `device`, and may replace `draw`."""

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tokenport_server.kernels import noise, sampling

INF, NAN = float("inf"), float("nan")


def probabilities_of_transformers(logits, temperature, top_k, top_p, min_p):
    scores = logits.double()[None]
    filters = [TopKLogitsWarper(int(top_k) or len(logits)), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)]
    for warper in [TemperatureLogitsWarper(float(temperature)), *filters]:
        scores = warper(None, scores)
    return scores[0].softmax(0).numpy()


def waits(uniform, vocab):
    """As `noise` describes them, in float64."""
    bits = (np.arange(vocab, dtype=np.uint64) * noise.TOKEN_STEP + int(uniform * noise.KEYS) * noise.KEY_STEP) % 2**32
    bits = (bits ^ bits >> 16) * noise.FIRST_MIXER % 2**32
    bits = (bits ^ bits >> 15) * noise.SECOND_MIXER % 2**32
    return -np.log1p(-((bits >> 1) + 0.5) * noise.UNIT)


class DrawChecks:
    @pytest.fixture
    def draw(self):
        return sampling.draw

    @pytest.fixture
    def rows(self):
        return 100

    @pytest.fixture
    def drawn(self, draw, device):
        """Every token that one row gives, with many keys."""

        def sweep(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
            settings = np.array([[temperature, top_k, top_p, min_p, u] for u in np.linspace(0, 1 - 2**-53, 30)])
            return set(draw(torch.tensor([logits] * 30, dtype=torch.float32, device=device), settings).tolist())

        return sweep

    @pytest.mark.parametrize("choices_of_k", [[0, 1, 7, 9000], [3, 40]])
    def test_rows_with_their_own_filters_draw_as_transformers_would(self, draw, device, rows, choices_of_k):
        rng = np.random.default_rng(0)
        logits = torch.from_numpy(
            rng.normal(rng.choice([-900, 0, 40], (rows, 1)), rng.choice([1, 4], (rows, 1)), (rows, 5000))
        ).float()
        choices = [[0, 0.5, 1, 1.5], choices_of_k, [1, 1, 0.9, 0.3], [0, 0, 0.05]]
        settings = np.stack([*(rng.choice(values, rows) for values in choices), rng.random(rows)], axis=1)

        tokens = draw(logits.clone().to(device), settings)

        assert (tokens.dtype, tokens.device.type) == (torch.int64, device)
        for row, (*filters, uniform), token in zip(logits, settings, tokens.tolist(), strict=True):
            if filters[0] == 0:
                assert token == row.argmax()
                continue
            assert token == (probabilities_of_transformers(row, *filters) / waits(uniform, len(row))).argmax()

    def test_ties_at_a_threshold_are_all_kept(self, drawn):
        assert drawn([1, 0, 1, 2, 1], top_k=2) == {0, 2, 3, 4}
        assert drawn([1, 0, 1, 2, 1], top_p=0.5) == {0, 2, 3, 4}
        assert drawn([1, 0, 1, 2, 1], top_k=2, top_p=0.6) == {0, 2, 3, 4}  # the likeliest has 0.48 of these four
        assert drawn([2, 0, 2], min_p=1) == {0, 2}

    def test_the_likeliest_token_always_stays(self, drawn):
        assert drawn([0, 1, 0.5], top_p=0) == drawn([0, 1, 0.5], min_p=1) == drawn([0, 1, 0.5], top_k=1) == {1}

    def test_a_token_of_no_probability_is_never_drawn(self, drawn):
        assert drawn([-INF, -200, 1, -INF, 1, -200, -INF]) == {2, 4}

    def test_extreme_temperatures_reach_their_limits(self, drawn):
        logits = [-INF, 30, 31, -30]
        assert drawn(logits, temperature=1e-30) == drawn(logits, temperature=1e-300) == {2}
        assert drawn(logits, temperature=1e30) == drawn(logits, temperature=1e300) == {1, 2, 3}
        assert drawn(logits, temperature=1e30, top_k=2) == {1, 2}

    @pytest.mark.parametrize("filters", [[0, 0, 1, 0], [1, 0, 1, 0], [1, 2, 0.5, 0.1]])
    def test_a_broken_row_gives_minus_one_and_harms_no_other(self, draw, device, filters):
        logits = torch.tensor([[0, NAN, 1], [-INF] * 3, [0, INF, 1], [0, 90, 0]], device=device)
        assert draw(logits, np.array([[*filters, 0.5]] * 4)).tolist() == [-1, -1, -1, 1]

    def test_a_greedy_row_takes_the_first_of_a_tie_in_any_company(self, draw, device):
        for other in (0, 1):
            logits = torch.tensor([[0.0, 5, 5], [90, 0, 0]], device=device)
            assert draw(logits, np.array([[0, 0, 1, 0, 0.9], [other, 0, 1, 0, 0.9]])).tolist() == [1, 0]
