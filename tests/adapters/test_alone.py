"""An adapter's folder served by itself gives the logprobs of peft."""

import copy
from functools import partial

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.adapters.making import answer, gap, lora, new_engine, save_adapter
from tests.runners.driving import random_tokens, start
from tests.tiny_models import VOCAB, save_tiny_model
from tokenport_server.errors import StartupError
from tokenport_server.kernels.quantized import quantize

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
    config, way = _KINDS[kind]
    tuned = save_adapter(tmp_path, base.model, config)
    started, result = _answer(base.folder, tmp_path)
    assert started.info.runner == way
    assert gap(tuned, result) < 1e-3 < 0.02 < gap(base.model, result)
    assert "Long prompts will be slow" not in caplog.text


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


@pytest.mark.parametrize("saved", [["embed_tokens", "lm_head"], None])
def test_added_tokens_resize_the_base(base, saved, tmp_path):
    grown = copy.deepcopy(base.model)
    grown.resize_token_embeddings(VOCAB + 3, mean_resizing=False)
    tuned = save_adapter(tmp_path, grown, lora(modules_to_save=saved), save_embedding_layers=not saved)
    started, result = _answer(base.folder, tmp_path, [*random_tokens(20), VOCAB + 2, VOCAB, 7], vocab=VOCAB + 3)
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


@pytest.mark.parametrize(("saved", "way"), [(None, "fused"), (["input_layernorm"], "paged")])
def test_a_lora_runs_over_packed_weights(tmp_path, saved, way):
    model = save_tiny_model(tmp_path / "base", "llama3")
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.copy_(quantize(layer.weight, 8 if name == "lm_head" else 4).float())
    tuned = save_adapter(tmp_path / "lora", model, lora(modules_to_save=saved), noise=0.15)
    started, result = _answer(tmp_path / "base", tmp_path / "lora", quantize="q4")
    assert started.info.runner == way
    assert gap(tuned, result) < 0.04 < 0.2 < gap(model, result)
    with pytest.raises(StartupError, match="is itself an adapter"):
        started.adapters.load(str(tmp_path / "lora"))
