"""Two replicas have one fingerprint exactly when they give the same answers."""

import asyncio
import shutil

import pytest
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.adapters.making import lora, save_adapter
from tests.gguf.files import byte_vocabulary
from tests.runners.conftest import _one_torch_thread  # noqa: F401
from tests.tiny_models import VOCAB, edit_json, save_tiny_model, tiny_model
from tokenport_server.catalog.load_model import load_model
from tokenport_server.errors import StartupError
from tokenport_server.options import EngineInfo, EngineOptions, ModelOptions


class _Engine:
    """It reports the options that it was given as its choices."""

    def __init__(self, options, meanwhile):
        self._options, self._meanwhile = options, meanwhile

    async def start(self): ...

    async def close(self): ...

    async def ready(self, _):
        options = self._options
        await asyncio.to_thread(self._meanwhile)
        return EngineInfo(
            device=options.device or "cuda:0",
            dtype=options.dtype or "bfloat16",
            quantization=options.quantize or "",
            runner=options.runner or "fused",
            context_length=options.context_length or 512,
            vocab_size=VOCAB,
            kv_cache_tokens=options.kv_cache_bytes or 512,
            kv_cache_bytes=0,
        )


def _fingerprint(folder, model=None, meanwhile=lambda: None, **engine):
    options = ModelOptions(name=folder.name, engine=EngineOptions(path=str(folder), **engine), **model or {})
    return asyncio.run(load_model(options, lambda given: _Engine(given, meanwhile))).fingerprint


@pytest.fixture
def folder(tmp_path):
    tokens = {token: number for number, token in enumerate(byte_vocabulary()["tokens"])}
    core = Tokenizer(models.BPE(tokens, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel()
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(tmp_path / "model")
    save_tiny_model(tmp_path / "model", "llama")
    return tmp_path / "model"


def _retrain_one_weight(folder):
    weights = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    weights["model.layers.0.self_attn.o_proj.weight"][33, 41] += 1
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def test_whatever_shapes_an_answer_changes_it(folder):
    engines = [
        {},
        {"dtype": "float32"},
        {"quantize": "q4"},
        {"quantize": "q8"},
        {"runner": "paged"},
        {"device": "cpu"},
        {"attn_implementation": "eager"},
    ]
    found = [_fingerprint(folder, **engine) for engine in engines]
    found.append(_fingerprint(folder, {"generation_defaults": {"temperature": 0.25}}))
    for change in (
        lambda: _retrain_one_weight(folder),
        lambda: edit_json(folder / "config.json", rms_norm_eps=0.01),
        lambda: edit_json(folder / "generation_config.json", do_sample=True, top_k=3),
        lambda: edit_json(folder / "generation_config.json", eos_token_id=[2, 7]),
        lambda: edit_json(folder / "tokenizer_config.json", bos_token="<pad>", pad_token="<s>"),
        lambda: (folder / "chat_template.jinja").write_text("{{ messages[0].content }}"),
    ):
        change()
        found.append(_fingerprint(folder))
    for code in "a = 1", "a = 2":
        (folder / "modeling.py").write_text(code)
        found.append(_fingerprint(folder, trust_remote_code=True))
    assert len(set(found)) == len(found)


def test_replicas_of_other_sizes_and_in_other_places_share_it(folder, tmp_path):
    other = shutil.copytree(folder, tmp_path / "other")
    edit_json(other / "config.json", transformers_version="4.0.0", _name_or_path="/elsewhere")
    (other / "README.md").write_text("A model.")
    sizes = {"threads": 3, "context_length": 64, "kv_cache_bytes": 64, "max_sequences": 2, "tensor_parallel": 2}
    as_chosen = {"device": "cuda:1", "dtype": "bfloat16", "runner": "fused"}
    assert _fingerprint(folder) == _fingerprint(other, speculation=False, **sizes, **as_chosen)


def test_an_adapters_weights_and_settings_count(folder, tmp_path):
    found = [_fingerprint(folder)]
    for seed, alpha in (0, 8), (1, 8), (1, 9):
        save_adapter(tmp_path / "lora", tiny_model("llama"), lora(lora_alpha=alpha), seed)
        found.append(_fingerprint(tmp_path / "lora", {"base": str(folder)}))
    assert len(set(found)) == 4
    edit_json(tmp_path / "lora/adapter_config.json", base_model_name_or_path="moved")
    assert _fingerprint(tmp_path / "lora", {"base": str(folder)}) == found[-1]


@pytest.mark.parametrize("name", ["model/model.safetensors", "model/config.json", "lora/adapter_model.safetensors"])
def test_a_file_that_changes_during_the_load_fails_it(folder, tmp_path, name):
    save_adapter(tmp_path / "lora", tiny_model("llama"), lora())
    newer = shutil.copy(tmp_path / name, tmp_path / "newer")
    with pytest.raises(StartupError, match=f"{name} changed while it was being loaded"):
        _fingerprint(tmp_path / "lora", {"base": str(folder)}, lambda: shutil.move(newer, tmp_path / name))


_CARD = """The following `bitsandbytes` quantization config was used during training:
- load_in_8bit: False
- load_in_4bit: True
- bnb_4bit_quant_type: nf4
"""


@pytest.mark.parametrize("trace", ["config", "name", "card", None])
def test_an_adapter_that_was_trained_on_a_quantized_base_says_so_on_another(folder, tmp_path, caplog, trace):
    adapter, trained_on = tmp_path / "lora", shutil.copytree(folder, tmp_path / "trained-on")
    save_adapter(adapter, tiny_model("llama"), lora())
    named = "org/Tiny-1B-bnb-4bit" if trace == "name" else str(trained_on)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=named)
    if trace == "config":
        edit_json(trained_on / "config.json", quantization_config={"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"})
    if trace == "card":
        (adapter / "README.md").write_text(_CARD)
    for quantize, warns in (None, True), ("q4", True), ("nf4", False):
        caplog.clear()
        _fingerprint(adapter, {"base": str(folder)}, quantize=quantize)
        assert ("quantized as nf4" in caplog.text and "--quantize nf4" in caplog.text) == (warns and bool(trace))
