"""Ranks in processes of their own, over gloo."""

import asyncio

import psutil
import pytest

from tests.adapters.making import answer, gap, lora, new_engine, save_adapter
from tests.decoder.cases import case_model
from tests.decoder.test_families import assert_fused
from tests.models.quantized.packing import save_gptq
from tests.runners.driving import random_tokens, served_logprobs, start
from tests.runners.test_real_models import SMOLLM, folder_of
from tests.tiny_models import VOCAB, save_tiny_model, tiny_model
from tokenport_server.backends.process import ProcessBackend
from tokenport_server.engine.messages import TokenRequest, Vocabulary
from tokenport_server.errors import RequestError, StartupError
from tokenport_server.options import EngineOptions


def _difference(folder, **options):
    texts = [random_tokens(90), random_tokens(60, seed=1)]
    one, two = (served_logprobs(start(folder, tensor_parallel=ranks, **options), texts) for ranks in (1, 2))
    return (one - two).abs().mean().item()


@pytest.mark.slow
def test_two_ranks_share_a_mixtures_experts(tmp_path):
    model = case_model("glm4_moe")
    model.save_pretrained(tmp_path)
    assert_fused(start(tmp_path, tensor_parallel=2), model)


@pytest.mark.slow
def test_two_uneven_ranks_give_the_logprobs_of_transformers_and_peft(tmp_path):
    sizes = {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 32}  # their rows are padded unequally
    model = save_tiny_model(tmp_path / "base", "qwen3", **sizes)
    tuned = save_adapter(tmp_path / "lora", model, lora())
    started = start(tmp_path / "base", tensor_parallel=2)
    asked = [(random_tokens(40), ""), (random_tokens(30), started.adapters.load(str(tmp_path / "lora")))]
    plain, adapted = answer(new_engine(started), asked)
    assert gap(model, plain) < 1e-4
    assert gap(tuned, adapted) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "rounding"),
    # Except in float32, quantized weights meet 8-bit activations, which another order of sums rounds otherwise.
    [({}, 0.005), ({"quantize": "q4", "dtype": "float32"}, 0.05), ({"quantize": "q4"}, 0.1)],
)
def test_two_ranks_give_the_logprobs_of_one_on_a_trained_model(options, rounding):
    assert _difference(folder_of(SMOLLM), context_length=256, **options) < rounding


@pytest.mark.slow
def test_two_ranks_give_the_logprobs_of_one_on_gptq_with_act_order(tmp_path):
    save_gptq(tmp_path, tiny_model("llama3"), act_order=True)
    assert _difference(tmp_path) < 0.02


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("gpt2", {}, "this gpt2 model"),
        ("llama", {"quantize": "nf4"}, "nf4"),
        ("llama", {"runner": "paged"}, "--runner"),
    ],
)
def test_what_cannot_be_sharded_is_refused_by_name(tmp_path, name, options, cause):
    save_tiny_model(tmp_path, name)
    with pytest.raises(StartupError, match=f"does not run with .*{cause}.*--device-map"):
        start(tmp_path, tensor_parallel=2, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "victim"), [(2, 0), (3, 2)])
def test_the_death_of_any_idle_rank_ends_them_all(tmp_path, count, victim):
    async def scenario():
        before = set(psutil.Process().children(recursive=True))
        backend = ProcessBackend(EngineOptions(path=str(tmp_path), device="cpu", tensor_parallel=count))
        await backend.start()
        try:
            await backend.ready(Vocabulary(VOCAB))
            [engine] = set(psutil.Process().children()) - before
            ranks = [engine, *engine.children()]
            assert len(ranks) == count
            sockets = [each for rank in ranks for each in rank.net_connections()]
            assert {each.laddr.ip for each in sockets} <= {"127.0.0.1", "::ffff:127.0.0.1"}
            ranks[victim].kill()
            await asyncio.wait_for(backend.lost(), 20)
            with pytest.raises(RequestError, match="engine has stopped"):
                backend.generate(TokenRequest(prompt=[1], max_tokens=1, choices={0: []}))
            _, alive = psutil.wait_procs(ranks[1:], timeout=3)
            assert all(rank.status() == psutil.STATUS_ZOMBIE for rank in alive)  # a container may have no reaper
        finally:
            await backend.close()

    save_tiny_model(tmp_path, "llama")
    asyncio.run(scenario())
