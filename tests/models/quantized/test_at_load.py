"""--quantize, and bitsandbytes whether it rounds at load or did so before."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from tests.decoder.cases import described
from tests.models.quantized.packing import TEXTS, gap, save_awq
from tests.runners.driving import own_logprobs, served_logprobs, start, with_another_rope
from tests.runners.test_real_models import SMOLLM, TEXT, folder_of
from tests.runners.test_startup import assert_refused
from tests.tiny_models import save_tiny_model, tiny_model
from tokenport_server.decoder.device import DeviceDecoder
from tokenport_server.fallback.checkpoint import Checkpoint
from tokenport_server.kernels import reference
from tokenport_server.kernels.quantized import quantize
from tokenport_server.startup.probe import Probe
from tokenport_server.startup.warm_up import warm_up
from tokenport_server.weights.quantized import table
from tokenport_server.weights.quantized.table import choose_quantization

CPU = torch.device("cpu")
BITSANDBYTES = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "fp4": {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
    "int8": {"load_in_8bit": True},
}
# int8 rounds activations too, and which of them depends on the other rows of the step.
CLOSE = {"nf4": 0.02, "fp4": 0.02, "int8": 0.04}


def through_transformers(folder, name, **fields):
    """In training mode, where bitsandbytes repacks no layer for the processor. The model has no dropout."""
    settings = BitsAndBytesConfig(**BITSANDBYTES[name], **fields)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings, device_map="cpu").train()


@pytest.mark.parametrize("runner", ["fused", "paged"])
@pytest.mark.parametrize("bits", [4, 8])
def test_q4_and_q8_round_the_layers_and_keep_the_head_in_8_bits(tmp_path, bits, runner):
    model = save_tiny_model(tmp_path, "llama")
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight = torch.nn.Parameter(quantize(layer.weight, 8 if name == "lm_head" else bits).float())
    if runner == "fused":  # which holds a tied embedding once
        model.model.embed_tokens.weight = model.lm_head.weight
    started = start(tmp_path, quantize=f"q{bits}", runner=runner)
    assert (started.info.runner, started.info.quantization) == (runner, f"q{bits}")
    assert gap(started, model) < 0.002


def test_q4_rounds_the_experts_of_a_mixture(tmp_path):
    model = save_tiny_model(tmp_path, "mixtral")
    for name, weight in model.named_parameters():
        if "proj" in name or "lm_head" in name:
            weight.copy_(quantize(weight.flatten(0, -2), 8 if "lm_head" in name else 4).float().view_as(weight))
    started = start(tmp_path, quantize="q4", runner="paged")
    assert gap(started, model) < 0.002


def test_a_model_that_cannot_be_quantized_says_why(tmp_path):
    save_tiny_model(tmp_path, "mamba")
    assert_refused(tmp_path, "mamba model does not run as q4.*weights directly.*unquantized", quantize="q4")


def test_the_check_at_load_sees_a_fault_in_a_quantized_model(tmp_path, monkeypatch):
    with_another_rope(monkeypatch)
    save_tiny_model(tmp_path, "llama")
    assert start(tmp_path, quantize="q4").info.runner == "paged"


@pytest.mark.parametrize("name", ["q4", "fp8"])
def test_the_device_decoder_takes_packed_weights(tmp_path, monkeypatch, name):
    monkeypatch.setattr("tokenport_server.fallback.checkpoint.check_device", lambda *_: None)
    model = save_tiny_model(tmp_path, "qwen2")
    source = Checkpoint(str(tmp_path), quantize=name).load(CPU, torch.float32)
    assert 0 < (own_logprobs(source, TEXTS) - own_logprobs(model, TEXTS)).abs().mean() < 0.5
    Probe(source, None).check_paged(DeviceDecoder(*described(model, choose_quantization(None, name, "")), reference))


@pytest.mark.parametrize("name", BITSANDBYTES)
def test_bitsandbytes_at_load_answers_as_through_transformers(tmp_path, caplog, name):
    save_tiny_model(tmp_path, "llama")
    started = start(tmp_path, quantize=name)
    assert (started.info.runner, started.info.quantization) == ("paged", name)
    assert gap(started, through_transformers(tmp_path, name)) < CLOSE[name]
    assert "MatMul8bitLt" not in caplog.text


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("nf4", {"bnb_4bit_use_double_quant": True}),
        ("nf4", {"llm_int8_skip_modules": ["lm_head", "down_proj"]}),
        ("int8", {}),
    ],
)
def test_a_checkpoint_saved_by_bitsandbytes_is_served(tmp_path, name, fields):
    save_tiny_model(tmp_path / "whole", "llama")
    model = through_transformers(tmp_path / "whole", name, **fields)
    model.save_pretrained(tmp_path / "déjà quantifié")
    started = start(tmp_path / "déjà quantifié")
    assert (started.info.runner, started.info.quantization) == ("paged", name)
    assert gap(started, model) < CLOSE[name]


@pytest.mark.parametrize("name", ["q4", "nf4", None])
def test_4_bit_layers_take_under_a_third_of_their_bfloat16_bytes(tmp_path, name):
    model = tiny_model("llama", hidden_size=256, intermediate_size=512, num_hidden_layers=1, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path) if name else save_awq(tmp_path, model)

    def held(source):
        return sum(each.untyped_storage().nbytes() for each in source.model.layers.state_dict().values())

    assert held(Checkpoint(str(tmp_path), quantize=name).load(CPU, torch.bfloat16)) < held(model) / 3


@pytest.mark.parametrize("name", [None, "nf4"])
def test_a_device_map_takes_the_per_sequence_path(tmp_path, name):
    model = save_tiny_model(tmp_path, "llama")
    started = start(tmp_path, device_map="auto", quantize=name)
    assert started.info.runner == "per-sequence"
    assert gap(started, through_transformers(tmp_path, name) if name else model) < 0.02


def test_an_attention_implementation_is_used_or_refused(tmp_path):
    save_tiny_model(tmp_path, "llama")
    assert start(tmp_path, attn_implementation="eager").info.runner == "per-sequence"
    loaded = Checkpoint(str(tmp_path), attn_implementation="eager").load(CPU, torch.float32)
    assert loaded.config._attn_implementation == "eager"
    assert_refused(tmp_path, "--attn-implementation quick cannot be used.*eager", attn_implementation="quick")
    save_tiny_model(tmp_path, "gemma2")
    assert_refused(tmp_path, "cap on attention scores", attn_implementation="sdpa")


def test_fp8_needs_a_gpu_that_has_it(tmp_path, monkeypatch):
    save_tiny_model(tmp_path, "llama")
    assert_refused(tmp_path, "fp8 needs an NVIDIA GPU.*--quantize q8", quantize="fp8")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 9))
    table.check_device(table.choose_quantization(None, "fp8", ""), torch.device("cuda"))


def test_warming_up_changes_no_answer(tmp_path):
    save_tiny_model(tmp_path, "llama")
    started = start(tmp_path, runner="paged", quantize="q8")
    before = served_logprobs(started, TEXTS)
    warm_up(started.runner, started.capacity)
    assert torch.equal(served_logprobs(started, TEXTS), before)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "runner", "most"),
    [("q8", "fused", 0.08), ("q4", "fused", 0.7), ("int8", "paged", 0.25), ("nf4", "paged", 0.7)],
)
def test_a_trained_model_stays_near_its_float32_logprobs(name, runner, most):
    folder = folder_of(SMOLLM)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    texts = [tokenizer.encode(TEXT)]
    expected = own_logprobs(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), texts)
    started = start(folder, vocab=len(tokenizer), context_length=256, quantize=name)
    assert started.info.runner == runner
    assert (served_logprobs(started, texts, prefill=(40, 36, 30)) - expected).abs().mean() < most
