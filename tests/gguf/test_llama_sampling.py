"""Sampling rules that llama-server has to be told in its own terms."""

import pytest

from tests.gguf.files import byte_vocabulary, write_model
from tests.gguf.test_llama_engine import running
from tests.programs import find_program
from tests.tiny_models import tiny_model

SUPPRESSED, FAVOURITE = 71, 70


@pytest.mark.slow
def test_a_penalty_window_and_the_files_suppressed_tokens_apply(tmp_path):
    find_program("llama-server")
    vocabulary = byte_vocabulary() | {"suppress_tokens": [SUPPRESSED]}
    file = write_model(tmp_path / "tiny.gguf", tiny_model("llama"), vocabulary=vocabulary)
    with running(file, "--engine", "llama.cpp", "--threads", 1) as run:

        def made(**options):
            answer = run.client.generate("ab", max_tokens=8, temperature=0, ignore_eos=True, **options)
            return list(answer.choices[0].token_ids)

        biased = {"logit_bias": {FAVOURITE: 50}, "repetition_penalty": 1000}
        assert [made(**biased, penalty_window=window).count(FAVOURITE) for window in (0, 1, -1)] == [8, 4, 1]
        assert made(logit_bias={SUPPRESSED: 100}) == made()
