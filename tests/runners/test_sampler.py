"""The sampler, with transformers' logits processors as the oracle."""

import math
from itertools import product

import numpy as np
import pytest
import torch
import transformers

from tokenport_server.engine.messages import Sampling, TokenRequest, Vocabulary
from tokenport_server.engine.sequence import Sequence
from tokenport_server.engine.step import NO_TOKEN, Chunk
from tokenport_server.kernels.cpu.scoring import score as cpu_score
from tokenport_server.kernels.sampling import draw
from tokenport_server.runners.paged import pack
from tokenport_server.runners.sampler import Sampler, uniforms

WIDTH = 100


class Recorder:
    """Keeps the logits that reach the kernel."""

    def __call__(self, logits, settings):
        self.logits = logits.clone()
        return draw(logits, settings)


def sequence(prompt=(1, 2, 3), made=(), choice=0, sampling=None, **fields):
    request = TokenRequest(prompt=list(prompt), max_tokens=999, choices={}, sampling=sampling or Sampling(), **fields)
    return Sequence(0, request, choice, [*prompt, *made])


def last(each):
    return Chunk(each, len(each.tokens) - 1, len(each.tokens), 1)


def random_logits(rows=1, seed=0):
    return 2 * torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(seed))


def sample(chunks, logits, masks=None, vocabulary=None, kernel=draw):
    return Sampler(vocabulary or Vocabulary(WIDTH), kernel).sample(chunks, logits.clone(), masks or {})


def test_bias_and_penalties_match_transformers_at_every_step():
    sampling = Sampling(
        logit_bias={2: -3.0, 50: 4.0}, repetition_penalty=1.4, presence_penalty=0.5, frequency_penalty=-0.25
    )
    each = sequence(prompt=[2, 7, 7, 9], made=[9, 11, 11], sampling=sampling, min_tokens=20, stop_tokens=frozenset({5}))
    oracle = transformers.LogitsProcessorList(
        [
            transformers.SequenceBiasLogitsProcessor([[[2], -3.0], [[50], 4.0]]),
            transformers.RepetitionPenaltyLogitsProcessor(1.4),
            transformers.MinNewTokensLengthLogitsProcessor(4, 20, 5),
        ]
    )
    recorder = Recorder()
    sampler = Sampler(Vocabulary(WIDTH), recorder)
    for step in range(90):
        logits = random_logits(2, step)
        counts = torch.bincount(torch.tensor(each.tokens[4:]), minlength=WIDTH)
        expected = oracle(torch.tensor([each.tokens]), logits[1:].clone())[0] - 0.5 * (counts > 0) + 0.25 * counts
        sampler.sample([last(sequence()), last(each)], logits.clone(), {})
        torch.testing.assert_close(recorder.logits, torch.stack([logits[0], expected]))
        each.tokens.append(step * 7 % WIDTH)


@pytest.mark.parametrize("window", [0, 1, 5, 30])
@pytest.mark.parametrize("scale", [1, 1.4])
def test_penalties_count_only_the_tokens_in_their_window(window, scale):
    sampling = Sampling(repetition_penalty=scale, presence_penalty=0.5, frequency_penalty=0.25, penalty_window=window)
    each, recorder = sequence(prompt=[2, 7, 7, 9, 4, 3, 7, 1], sampling=sampling), Recorder()
    sampler = Sampler(Vocabulary(WIDTH), recorder)
    for step in range(40):
        logits, start = random_logits(1, step), max(len(each.tokens) - window, 0)
        seen, made = (torch.tensor(each.tokens[first:], dtype=torch.long) for first in (start, max(start, 8)))
        counts = torch.bincount(made, minlength=WIDTH)
        scaled = transformers.RepetitionPenaltyLogitsProcessor(float(scale))(seen[None], logits.clone())
        sampler.sample([last(each)], logits.clone(), {})
        torch.testing.assert_close(recorder.logits, scaled - 0.5 * (counts > 0) - 0.25 * counts)
        each.tokens += [step * step % 11] * (1 + step % 3)


@pytest.mark.parametrize(
    ("fields", "warper"),
    [
        ({"temperature": 0.6}, transformers.TemperatureLogitsWarper(0.6)),
        ({"top_k": 5}, transformers.TopKLogitsWarper(5)),
        ({"top_p": 0.6}, transformers.TopPLogitsWarper(0.6)),
        ({"min_p": 0.2}, transformers.MinPLogitsWarper(0.2)),
    ],
)
def test_draws_follow_the_distribution_of_transformers(fields, warper):
    logits, draws = random_logits(), 4000
    chunks = [last(sequence(sampling=Sampling(seed=seed, **fields))) for seed in range(draws)]
    tokens = torch.tensor([outcome.token for outcome in sample(chunks, logits.repeat(draws, 1))])
    shares = torch.bincount(tokens, minlength=WIDTH) / draws
    expected = warper(None, logits).softmax(-1)[0]
    assert (shares - expected).abs().max() < 0.03
    assert not shares[expected == 0].any()


def test_each_seed_choice_and_position_has_its_own_number():
    seeds = -(2**63), -1, 0, 1, 2**63 - 1
    numbers = uniforms(product(seeds, range(10), range(100)))
    assert len(set(numbers)) == len(numbers)
    assert np.abs(np.sort(numbers) - np.linspace(0, 1, len(numbers))).max() < 0.03


def test_scores_are_the_models_own_and_follow_the_prompt():
    logits = random_logits(6)
    sampling = Sampling(temperature=0.3, logit_bias={42: 100.0}, repetition_penalty=2.0)
    chunks = [
        Chunk(sequence(prompt=[5, 6, 7, 8, 9], logprobs=0), 0, 3, 2),
        Chunk(sequence(), 0, 1, 0),
        last(sequence(sampling=Sampling(temperature=0))),
        Chunk(sequence(sampling=sampling, logprobs=3), 0, 3, 3),
    ]
    halfway, unfinished, plain, whole = sample(chunks, logits)
    expected = logits.log_softmax(-1)
    assert [each.token for each in (halfway, unfinished, plain, whole)] == [None, None, logits[2].argmax(), 42]
    assert unfinished.scores == plain.scores == []
    assert [score.logprob for score in halfway.scores + whole.scores] == pytest.approx(
        expected[[0, 1, 3, 4, 5], [7, 8, 2, 3, 42]].tolist()
    )
    assert halfway.scores[0].alternatives == []
    best = expected[5].topk(3)
    assert whole.scores[-1].alternatives == list(zip(best.indices.tolist(), best.values.tolist(), strict=True))


def test_a_step_may_only_score_or_have_no_logits():
    each = sequence(logprobs=1)
    assert sample([Chunk(each, 0, 2, 0)], random_logits(0))[0].scores == []
    (outcome,) = sample([Chunk(each, 0, 2, 2)], random_logits(2))
    assert (outcome.token, len(outcome.scores)) == (None, 2)


def test_a_row_gives_the_same_alone_and_in_a_batch():
    logits = random_logits(24).round()  # many ties
    chunks = [
        last(
            sequence(
                choice=row,
                sampling=Sampling(top_k=row % 3 * 4, top_p=1 - row % 2 * 0.2, presence_penalty=row % 5 * 0.3),
                made=[4] * row,
                logprobs=[None, 1, 5, 20][row % 4],
            )
        )
        for row in range(24)
    ]
    assert sample(chunks, logits) == [sample([chunk], logits[row : row + 1])[0] for row, chunk in enumerate(chunks)]


def test_rows_that_the_tokenizer_lacks_are_never_drawn_or_listed():
    logits = torch.arange(WIDTH, dtype=torch.float32)[None]
    each = sequence(sampling=Sampling(temperature=0), logprobs=5)
    (outcome,) = sample([last(each)], logits, vocabulary=Vocabulary(4, missing=(3,)))
    assert outcome.token == 2
    assert [token for token, _ in outcome.scores[0].alternatives] == [2, 1, 0]


def test_tokens_that_the_model_lacks_are_ignored():
    sampling = Sampling(temperature=0, logit_bias={120: 5.0})
    each = sequence(sampling=sampling, min_tokens=5, stop_tokens=frozenset({130}))
    logits = random_logits()
    assert sample([last(each)], logits, vocabulary=Vocabulary(150, missing=(140,)))[0].token == logits.argmax()


def test_a_mask_binds_only_its_own_chunk():
    recorder = Recorder()
    mask = np.array([1 << 3 | 1 << 31, 0, 1 << 6], "<u4").tobytes()
    chunks = [Chunk(sequence(), 0, 1, 0), last(sequence()), last(sequence())]
    sample(chunks, random_logits(2), {2: mask}, kernel=recorder)
    assert recorder.logits[0].isfinite().all()
    assert recorder.logits[1].isfinite().nonzero().flatten().tolist() == [3, 31, 70]


@pytest.mark.parametrize("penalty", [1e-300, 1e300])
def test_an_extreme_repetition_penalty_still_gives_a_token(penalty):
    each = sequence(prompt=range(WIDTH), sampling=Sampling(repetition_penalty=penalty))
    assert sample([last(each)], random_logits().round())[0].token >= 0


def test_nan_fails_only_its_own_chunk():
    logits = random_logits(5)
    logits[[0, 1], 7] = math.nan
    chunks = [last(sequence()), Chunk(sequence(logprobs=1), 0, 3, 3), last(sequence(logprobs=1))]
    drawn, scored, innocent = sample(chunks, logits)
    assert drawn.token == scored.token == NO_TOKEN
    assert innocent == sample(chunks[2:], logits[4:])[0]


@pytest.mark.parametrize("width", [3, WIDTH, 1000])
@pytest.mark.parametrize("prompt_rows", [1, 3])
def test_the_cpus_kernel_scores_as_torch_does(width, prompt_rows):
    sampling, vocabulary = Sampling(logit_bias={0: 5.0}, presence_penalty=1.0), Vocabulary(width - 1, missing=(1,))
    for counts in [(5,), (0, 20, 20), (1, None, 200)]:
        each = [sequence([0, 2, 0], sampling=sampling, logprobs=count, score_prompt=count == 20) for count in counts]
        chunks = [Chunk(one, 3 - prompt_rows, 3, prompt_rows) for one in each]
        logits = 30 * torch.randn(len(chunks) * prompt_rows, width, generator=torch.Generator().manual_seed(width))
        logits[:, 2] = -math.inf
        found, expected = (
            Sampler(vocabulary, draw, how).sample(chunks, logits.clone(), {}) for how in (cpu_score, None)
        )
        for ours, theirs in zip(found, expected, strict=True):
            assert ours.token == theirs.token
            for a, b in zip(ours.scores, theirs.scores, strict=True):
                assert (a.logprob, a.rank) == (pytest.approx(b.logprob, abs=1e-4), b.rank)
                assert np.ravel(a.alternatives) == pytest.approx(np.ravel(b.alternatives), abs=1e-4)


@pytest.mark.parametrize("fault", [math.nan, math.inf])
@pytest.mark.parametrize("token", [0, WIDTH - 1])
def test_the_cpus_kernel_fails_a_prompt_whose_logits_are_broken(fault, token):
    logits = random_logits(2)
    logits[0, token] = fault
    chunks = [Chunk(sequence(logprobs=1), 0, 1, 1) for _ in logits]
    broken, innocent = Sampler(Vocabulary(WIDTH), draw, cpu_score).sample(chunks, logits, {})
    assert (broken.token, innocent.token) == (NO_TOKEN, None)


def test_chunks_are_packed_end_to_end():
    long, short = sequence(prompt=range(100, 140)), sequence()
    long.blocks, short.blocks = [7, 2], [5]
    batch = pack([Chunk(long, 30, 34, 2), last(short)])
    expected = {
        "tokens": [130, 131, 132, 133, 3],
        "positions": [30, 31, 32, 33, 2],
        "slots": [[254, 255, 64, 65, 162]],
        "row_starts": [0, 4, 5],
        "lengths": [34, 3],
        "blocks": [7, 2, 5],
        "table_starts": [[0, 2]],
        "logit_rows": [2, 3, 4],
    }
    assert {name: getattr(batch, name).tolist() for name in expected} == expected
    assert all(getattr(batch, name).dtype == np.int32 for name in expected)


def test_a_batch_has_a_table_for_each_kind_and_the_slots_of_states():
    long, short = sequence(prompt=range(100, 140)), sequence()
    long.blocks, long.window_blocks, long.states = [7, 2], [1, 3], {30: 4, 32: 5, 34: 6, 35: 9}
    short.blocks, short.window_blocks, short.states = [5], [0], {3: 7, 4: 8}
    batch = pack([Chunk(long, 30, 34, 0), Chunk(short, 0, 3, 1, draft=(1,))])
    expected = {
        "slots": [[254, 255, 64, 65, 160, 161, 162, 163], [62, 63, 96, 97, 0, 1, 2, 3]],
        "blocks": [7, 2, 5, 1, 3, 0],
        "table_starts": [[0, 2], [3, 5]],
        "state_reads": [4, 0],
        "state_writes": [0, 5, 0, 6, 0, 0, 7, 8],
    }
    assert {name: getattr(batch, name).tolist() for name in expected} == expected
