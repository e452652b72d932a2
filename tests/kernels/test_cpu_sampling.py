import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tokenport_server.kernels.cpu.sampling import draw


def drawn(logits, uniforms, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    settings = np.array([[temperature, top_k, top_p, min_p, uniform] for uniform in uniforms])
    return draw(torch.as_tensor(logits).repeat(len(settings), 1), settings).tolist()


@pytest.mark.parametrize("seed", range(30))
def test_each_kept_token_is_drawn_over_its_share_of_the_unit_interval(seed):
    random = np.random.default_rng(seed)
    vocab = random.choice([7, 256, 1001])
    logits = torch.from_numpy(random.normal(random.choice([-900, 0, 40]), random.choice([1, 8]), (1, vocab))).float()
    logits[0, random.integers(vocab, size=vocab // 3)] = -torch.inf
    temperature, top_k = float(random.choice([0.3, 1, 2.5])), int(random.choice([0, 1, 5, 900]))
    top_p, min_p = random.choice([1, 0.9, 0.3]), random.choice([0, 0, 0.05])
    scores = logits.double()
    for warper in (
        TemperatureLogitsWarper(temperature),
        TopKLogitsWarper(top_k or int(vocab)),
        TopPLogitsWarper(top_p),
    ):
        scores = warper(None, scores)
    shares = MinPLogitsWarper(min_p)(None, scores).softmax(-1)[0]
    likely = (shares > 1e-5).nonzero()[:, 0]
    for within in (0.2, 0.8):
        uniforms = (shares.cumsum(0) - within * shares)[likely]
        assert drawn(logits, uniforms, temperature, top_k, top_p, min_p) == likely.tolist()
    assert shares[drawn(logits, [0, 1 - 2**-53], temperature, top_k, top_p, min_p)].all()


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0}, {"temperature": 1e-300}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e300, "top_k": 1}],
)
def test_extreme_settings_give_the_likeliest_token(settings):
    assert drawn([0.1, -3e38, 2.7, -torch.inf, 2.6], [0, 0.5, 0.999], **settings) == [2, 2, 2]


def test_ties_at_a_threshold_are_all_kept():
    assert drawn([1.0, 0.0, 1.0, 1.0], [0.1, 0.5, 0.9], top_k=2) == [0, 2, 3]


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("logits", [[1.0, torch.nan, 2.0], [-torch.inf] * 3])
def test_a_row_with_nothing_to_draw_is_flagged(logits, temperature):
    assert drawn(logits, [0.5], temperature) == [-1]
