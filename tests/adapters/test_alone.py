"""An adapter's folder served by itself gives the logprobs of peft."""

from functools import partial

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig

from tests.adapters.making import answer, gap, lora, new_engine, peft_logprobs, save_adapter, train_lightly
from tests.runners.driving import random_tokens, start
from tests.tiny_models import VOCAB, save_tiny_model, tiny_model
from tokenport_server.errors import StartupError
from tokenport_server.kernels.quantized import quantize
from tokenport_server.options import EngineOptions
from tokenport_server.startup.loading import open_checkpoint

_KINDS = {
    "lora": (lora(), "fused"),
    "dora": (lora(use_dora=True), "fused"),
    "pissa": (lora(init_lora_weights="pissa"), "fused"),
    "saved modules": (lora(modules_to_save=["lm_head", "post_attention_layernorm"]), "fused"),
    "tied head": (lora(target_modules=["lm_head"]), "fused"),
    "tied embedding": (lora(target_modules=["embed_tokens"]), "fused"),
    "trained tokens": (lora(trainable_token_indices=list(range(100))), "fused"),
    "ia3": (peft.IA3Config(), "fused"),
    "loha": (peft.LoHaConfig(target_modules=["v_proj", "down_proj"]), "fused"),
    "more layers": (lora(layer_replication=[(0, 2), (1, 2)]), "per-sequence"),
    "prompt": (peft.PromptTuningConfig(num_virtual_tokens=5), "per-sequence"),
    "prefix": (peft.PrefixTuningConfig(num_virtual_tokens=5), "per-sequence"),
}


def _answer(folder, adapter, prompt=None, **options):
    started = start(folder, adapter=str(adapter), step_tokens=16, **options)
    return started, answer(new_engine(started), [(prompt or random_tokens(40), "")])[0]


@pytest.mark.parametrize("kind", _KINDS)
def test_each_kind_of_adapter_gives_the_logprobs_of_peft(base, kind, tmp_path, caplog):
    config, runner = _KINDS[kind]
    tuned = save_adapter(tmp_path, base.model, config)
    started, result = _answer(base.folder, tmp_path)
    assert started.info.runner == runner
    assert gap(tuned, result) < 1e-3 < 0.02 < gap(base.model, result)
    assert "Long prompts will be slow" not in caplog.text


@pytest.mark.parametrize(
    ("family", "config", "runner", "dtype"),
    [
        ("llama", lora(), "fused", "bfloat16"),
        ("llama", lora(use_dora=True), "fused", "float32"),
        ("llama", lora(target_modules=["q_proj"], modules_to_save=["input_layernorm"]), "fused", "float32"),
        ("llama", peft.IA3Config(), "fused", "float32"),
        ("gemma2", lora(), "paged", "float32"),
    ],
)
def test_light_training_keeps_its_effect_over_a_bfloat16_base(family, config, runner, dtype, tmp_path):
    model, text = save_tiny_model(tmp_path / "base", family, dtype=torch.bfloat16), random_tokens(60)
    exact = AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32, attn_implementation="eager")
    tuned = train_lightly(tmp_path / "lora", exact, config, text)
    started, (_, logprobs, _) = _answer(tmp_path / "base", tmp_path / "lora", text, runner=runner)
    before = peft_logprobs(exact, text).sum()
    effect = peft_logprobs(tuned, text).sum() - before
    assert (model.dtype, started.info.runner, started.info.dtype) == (torch.bfloat16, runner, dtype)
    assert 0.95 < (logprobs[: len(text) - 1].sum() - before) / effect < 1.05


@pytest.mark.slow
def test_ranks_run_an_adapter_that_is_merged_in_float32(tmp_path):
    save_tiny_model(tmp_path / "base", "llama", dtype=torch.bfloat16)
    exact, text = AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32), random_tokens(60)
    tuned = train_lightly(tmp_path / "lora", exact, lora(use_dora=True), text)
    _, result = _answer(tmp_path / "base", tmp_path / "lora", text, tensor_parallel=2)
    assert gap(tuned, result) < 0.05 * gap(exact, result)


def test_nothing_is_merged_or_rounded_into_a_16_bit_dtype(base, tmp_path):
    tuned = save_adapter(tmp_path, base.model, lora(use_dora=True, modules_to_save=["norm"], bias="all"))
    options = EngineOptions(path=str(base.folder), adapter=str(tmp_path), dtype="bfloat16")
    served = open_checkpoint(options).load(torch.device("cpu"), torch.bfloat16).state_dict()
    trained = {name: weight for name, weight in tuned.get_base_model().named_parameters() if weight.requires_grad}
    assert any("modules_to_save" in name for name in trained)
    assert all(torch.equal(served[name], weight) for name, weight in trained.items())
    started, result = _answer(base.folder, tmp_path, dtype="bfloat16")
    assert started.info.runner == "paged"
    assert gap(tuned, result) < 0.05 < gap(base.model, result)


def _wrapped(family):
    text = tiny_model(f"{family}_text", head_dim=16, layer_types=["full_attention"] * 2).config
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision = sizes if family == "gemma3" else {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 1}
    config = AutoConfig.for_model(family, text_config=text.to_dict(), vision_config=vision)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return AutoModelForImageTextToText.from_config(config).eval()


@pytest.mark.parametrize(
    "settings",
    [
        {"alpha_pattern": {"language_model.layers.1.mlp.up_proj": 30}},
        {"target_modules": r".*language_model.*(q|down)_proj"},
        {"use_dora": True, "rank_pattern": {"language_model.layers.1.mlp.up_proj": 2}, "modules_to_save": ["lm_head"]},
    ],
)
def test_a_lora_that_was_trained_on_the_wrapper_class_of_its_base(settings, tmp_path):
    wrapper = _wrapped("qwen3_5")
    wrapper.save_pretrained(tmp_path / "base")
    tuned = save_adapter(tmp_path / "lora", wrapper, lora(**settings))
    _, result = _answer(tmp_path / "base", tmp_path / "lora")
    assert gap(tuned, result) < 1e-3 < 0.02 < gap(wrapper, result)


@pytest.mark.parametrize("dora", [False, True])
def test_a_lora_that_was_trained_on_the_text_class_of_its_base(dora, tmp_path):
    wrapper = _wrapped("gemma3")
    wrapper.save_pretrained(tmp_path / "base")
    text = AutoModelForCausalLM.from_config(wrapper.config.text_config).eval()
    text.model, text.lm_head = wrapper.model.language_model, wrapper.lm_head
    tuned = save_adapter(tmp_path / "lora", text, lora(use_dora=dora))
    _, result = _answer(tmp_path / "base", tmp_path / "lora")
    assert gap(tuned, result) < 1e-3 < 0.02 < gap(wrapper, result)


def test_a_merge_that_changes_the_logits_is_not_used(base, tmp_path, monkeypatch):
    monkeypatch.setattr("tokenport_server.fallback.peft_checkpoint._untie", lambda _: None)
    tuned = save_adapter(tmp_path, base.model, lora(target_modules=["lm_head"]))
    started, result = _answer(base.folder, tmp_path)
    assert started.info.runner == "paged"
    assert gap(tuned, result) < 1e-3


def test_an_activated_lora_starts_at_its_invocation(base, tmp_path):
    tuned = save_adapter(tmp_path, base.model, lora(alora_invocation_tokens=[5, 6], task_type="CAUSAL_LM"), noise=0.2)
    prompt = [*random_tokens(20), 5, 6, *random_tokens(20, seed=1)]
    _, result = _answer(base.folder, tmp_path, prompt)
    assert gap(tuned, result) < 1e-3 < 0.02 < gap(base.model, result)


@pytest.mark.parametrize("family", ["llama", "qwen2"])  # with a tied head, and with its own
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head", "q_proj"]},
        {"trainable_token_indices": [VOCAB, VOCAB + 1, VOCAB + 2]},
    ],
)
def test_added_tokens_resize_the_base(family, settings, tmp_path):
    save_tiny_model(tmp_path / "base", family)
    grown = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    grown.resize_token_embeddings(VOCAB + 3, mean_resizing=False)
    tuned = save_adapter(tmp_path, grown, lora(**settings), save_embedding_layers="auto")
    started, result = _answer(tmp_path / "base", tmp_path, [*random_tokens(20), VOCAB + 2, VOCAB, 7], vocab=VOCAB + 3)
    assert started.info.vocab_size == VOCAB + 3
    assert gap(tuned, result) < 1e-3


@pytest.mark.parametrize("saved", [None, ["lm_head"]])
def test_qlora_runs_over_bitsandbytes(tmp_path, saved):
    model = save_tiny_model(tmp_path / "base", "llama3", intermediate_size=128)
    save_adapter(tmp_path / "lora", model, lora(modules_to_save=saved), noise=0.15)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    # One for each use: on some CPUs a layer that has run is repacked, and peft then misreads it.
    rounded = partial(
        AutoModelForCausalLM.from_pretrained, tmp_path / "base", quantization_config=nf4, device_map="cpu"
    )
    _, result = _answer(tmp_path / "base", tmp_path / "lora", quantize="nf4")
    assert gap(rounded(), result) > 0.2
    assert gap(peft.PeftModel.from_pretrained(rounded(), tmp_path / "lora"), result) < 0.03


@pytest.mark.parametrize(("saved", "runner"), [(None, "fused"), (["input_layernorm"], "paged")])
def test_a_lora_runs_over_packed_weights(tmp_path, saved, runner):
    model = save_tiny_model(tmp_path / "base", "llama3")
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.copy_(quantize(layer.weight, 8 if name == "lm_head" else 4).float())
    tuned = save_adapter(tmp_path / "lora", model, lora(modules_to_save=saved), noise=0.15)
    started, result = _answer(tmp_path / "base", tmp_path / "lora", quantize="q4")
    assert started.info.runner == runner
    assert gap(tuned, result) < 0.04 < 0.2 < gap(model, result)
    with pytest.raises(StartupError, match="is itself an adapter"):
        started.adapters.load(str(tmp_path / "lora"))
