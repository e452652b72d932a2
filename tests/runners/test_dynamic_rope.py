"""A model with dynamic NTK scaling goes past its trained length, as it does alone under `generate`."""

import copy

import torch

from tests.adapters.making import answer, new_engine
from tests.runners.driving import new_sequence, random_tokens, run_step, start
from tests.tiny_models import save_tiny_model
from tokenport_server.engine.step import Chunk

_ROPE = {"rope_type": "dynamic", "rope_theta": 10000.0, "factor": 4.0}


def _generated(model, prompt, count):
    settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, "output_logits": True}
    output = copy.deepcopy(model).generate(torch.tensor([prompt]), return_dict_in_generate=True, **settings)
    return output.sequences[0].tolist(), torch.cat(output.logits).log_softmax(-1).max(-1).values


def test_each_sequence_is_scaled_by_its_own_length(tmp_path):
    model = save_tiny_model(tmp_path, "llama", rope_parameters=_ROPE, max_position_embeddings=32)
    started = start(tmp_path, step_tokens=16, kv_cache_bytes=2**20)
    assert started.info.context_length == 128
    prompts = [random_tokens(length, seed=length) for length in (100, 50, 28, 10)]
    results = answer(new_engine(started), [(prompt, "") for prompt in prompts], new_tokens=10, score_prompt=False)
    for prompt, (tokens, logprobs, _) in zip(prompts, results, strict=True):
        expected_tokens, expected = _generated(model, prompt, 10)
        assert tokens == expected_tokens
        assert torch.allclose(logprobs, expected, atol=1e-3)

    # After a preemption, or on another replica, drawn tokens are read again in one chunk.
    tokens, expected = _generated(model, prompts[1], 10)
    resumed = new_sequence(prompts[1])
    resumed.tokens = tokens
    (logprobs,) = run_step(started.runner, [Chunk(resumed, 0, len(tokens) - 1, 10)])
    assert torch.allclose(torch.tensor(logprobs), expected, atol=1e-3)
