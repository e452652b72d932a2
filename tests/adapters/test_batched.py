"""Many LoRAs on one base, with peft as the oracle."""

import json
import shutil
from types import SimpleNamespace

import peft
import pytest
import torch

from tests.adapters.making import answer, gap, lora, new_engine, save_adapter
from tests.runners.driving import random_tokens, start
from tests.runners.graphed import graphed_form
from tests.tiny_models import save_tiny_model, tiny_model
from tokenport_server.errors import StartupError
from tokenport_server.startup import loaded

_CONFIGS = [
    {},
    {"r": 8, "use_rslora": True, "target_modules": ["q_proj", "v_proj"]},
    {"rank_pattern": {"k_proj": 2, r"layers\.1\.mlp\.up_proj": 40}, "alpha_pattern": {"^model.layers.0.*o_proj": 30}},
    {"target_modules": ["up_proj", "down_proj"], "layers_to_transform": [1], "lora_alpha": 32},
]


@pytest.fixture(scope="module")
def four(base, tmp_path_factory):
    folders = [tmp_path_factory.mktemp("é adapter") for _ in _CONFIGS]
    models = [save_adapter(folders[n], base.model, lora(**config), seed=n) for n, config in enumerate(_CONFIGS)]
    return SimpleNamespace(folders=list(map(str, folders)), models=models)


@pytest.fixture(scope="module")
def fused(base):
    return start(base.folder)


@pytest.mark.parametrize("runner", ["fused", "fused on torch", "paged", "per-sequence"])
def test_four_adapters_and_their_base_share_a_batch_and_answer_as_alone(base, four, runner, monkeypatch):
    if runner == "fused on torch":  # as on a GPU, where steps with adapters have graphs of their own
        monkeypatch.setattr(loaded, "make_form", graphed_form)
    started = start(base.folder, runner=runner.split()[0], step_tokens=48)
    assert started.info.runner == runner.split()[0]
    digests = ["", *map(started.adapters.load, four.folders)]
    order = [3, 0, 1, 4, 2, 1]
    asked = [(random_tokens(20 + 3 * place, seed=place), digests[which]) for place, which in enumerate(order)]
    together = answer(new_engine(started), asked)
    for which, one, result in zip(order, asked, together, strict=True):
        assert gap([base.model, *four.models][which], result) < 1e-3
        assert not which or gap(base.model, result) > 0.02
        if runner == "fused":
            [alone] = answer(new_engine(started), [one])
            assert alone[0] == result[0]
            assert torch.equal(alone[1], result[1])


def test_a_lora_runs_on_transposed_layers(tmp_path):
    model = save_tiny_model(tmp_path / "base", "gpt2")
    tuned = save_adapter(tmp_path / "lora", model, lora(target_modules=["c_attn", "c_fc"], fan_in_fan_out=True))
    started = start(tmp_path / "base")
    [result] = answer(new_engine(started), [(random_tokens(20), started.adapters.load(str(tmp_path / "lora")))])
    assert gap(tuned, result) < 1e-3 < 0.02 < gap(model, result)


def test_a_cached_prefix_serves_only_an_adapter_with_the_same_content(fused, four, tmp_path):
    engine, adapters, prompt = new_engine(fused), fused.adapters, random_tokens(70)

    def cached(digest):
        return answer(engine, [(prompt, digest)], new_tokens=1, score_prompt=False)[0][2]

    folder = shutil.copytree(four.folders[0], tmp_path / "copy")
    first = adapters.load(str(folder))
    assert [cached(""), cached(first), cached(first), cached("")] == [0, 0, 64, 64]
    slot = adapters.slots[first]
    adapters.unload(first)

    config = folder / "adapter_config.json"  # the same path, weights and slot, with another scaling
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 9}), encoding="utf-8-sig")
    second = adapters.load(str(folder))
    assert adapters.slots[second] == slot
    assert [cached(second), cached(adapters.load(four.folders[0]))] == [0, 64]


def test_an_adapter_that_was_loaded_twice_outlives_one_unload(fused, four):
    digest = fused.adapters.load(four.folders[1])
    fused.adapters.unload(fused.adapters.load(four.folders[1]))
    assert gap(four.models[1], answer(new_engine(fused), [(random_tokens(20), digest)])[0]) < 1e-3


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (lora(use_dora=True), "use_dora"),
        (lora(modules_to_save=["norm"]), "modules_to_save"),
        (lora(target_modules=["embed_tokens"]), "embedding or the head"),
        (lora(target_modules=["lm_head"]), "embedding or the head"),
        (lora(bias="all"), "bias"),
        (lora(lora_bias=True), "lora_bias"),
        (lora(trainable_token_indices=[5]), "trainable_token_indices"),
        (lora(init_lora_weights="pissa"), "pissa"),
        (peft.IA3Config(), "IA3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_batched_is_refused_by_name(base, fused, config, named, tmp_path):
    save_adapter(tmp_path, base.model, config)
    with pytest.raises(StartupError, match=f"cannot share a batch, since .*{named}.*Serve its folder"):
        fused.adapters.load(str(tmp_path))


@pytest.mark.parametrize("other", [{"hidden_size": 32}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}])
def test_an_adapter_for_another_base_is_refused(base, fused, other, tmp_path):
    save_adapter(tmp_path, tiny_model("llama", **other), lora(target_modules=["q_proj"]))
    with pytest.raises(StartupError, match=r"for another base model: .*q_proj"):
        fused.adapters.load(str(tmp_path))
    with pytest.raises(StartupError, match=r"for another base model: .*q_proj"):
        start(base.folder, adapter=str(tmp_path))


def test_a_damaged_adapter_is_named(fused, four, tmp_path):
    weights = shutil.copytree(four.folders[0], tmp_path / "cut") / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(StartupError, match=r"adapter_model\.safetensors is damaged or cut short"):
        fused.adapters.load(str(weights.parent))
    weights.unlink()
    with pytest.raises(StartupError, match=r"has no adapter_model\.safetensors"):
        fused.adapters.load(str(weights.parent))
