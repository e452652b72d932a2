"""Every family in the table, from the folder that transformers saves, with transformers and peft as the oracles."""

import functools
from dataclasses import replace

import pytest
import torch
from msgspec import structs
from safetensors.torch import load_file, save_file

from tests.adapters.making import answer as answer_under
from tests.adapters.making import gap as adapter_gap
from tests.adapters.making import lora, new_engine, save_adapter
from tests.decoder.cases import CASES, case_model, described
from tests.runners.driving import describe_wrongly, own_logprobs, random_tokens, served_logprobs, start
from tests.runners.test_repeatability import answer
from tests.tiny_models import edit_config, save_tiny_model
from tokenport_server.decoder.description import Attention, Convolution, DeltaNet, Half, Linear, Router, find
from tokenport_server.engine.loop import Engine
from tokenport_server.engine.messages import Sampling, TokenRequest
from tokenport_server.errors import StartupError
from tokenport_server.kernels.quantized import GROUP, quantize
from tokenport_server.weights.quantized import mxfp4
from tokenport_server.weights.saved import saved_source
from tokenport_server.weights.source import ALL, held_source, split_experts

TEXTS = [random_tokens(100), random_tokens(86, seed=1)]
each_case = pytest.mark.parametrize("name", CASES)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def saved(name):
        model, folder = case_model(name), tmp_path_factory.mktemp(name)
        model.save_pretrained(folder)
        return model, folder

    return saved


@pytest.fixture(scope="module")
def fused(saved):
    return functools.cache(lambda name: start(saved(name)[1]))


def assert_fused(started, model, most=0.001):
    assert started.info.runner == "fused"
    assert (served_logprobs(started, TEXTS) - own_logprobs(model, TEXTS)).abs().mean() < most


def seeded(tokens, seed, max_tokens=12):
    sampling = Sampling(seed=seed, temperature=1.2)
    return TokenRequest(prompt=tokens, max_tokens=max_tokens, sampling=sampling, choices={0: []}, logprobs=0)


@each_case
def test_a_family_runs_fused_with_its_own_logprobs(saved, fused, name):
    assert_fused(fused(name), saved(name)[0])


@each_case
def test_a_seeded_answer_repeats_under_load_with_drafts_and_after_a_prefix_hit(fused, monkeypatch, name):
    runner, limits, ours = fused(name).runner, fused(name).limits, seeded(5 * random_tokens(14), seed=7)
    engine = Engine(runner, replace(limits, rows=23))
    busy = answer(engine, *(seeded(random_tokens(9 * seed, seed), seed, 30) for seed in (1, 2, 3)), ours=ours)
    hit = answer(engine, ours=ours)
    monkeypatch.setattr(runner, "step_costs", ())
    alone = answer(Engine(runner, limits), ours=ours)
    assert (busy.most_running, hit.cached_tokens, len(alone.tokens)) == (4, 64, 12)
    assert busy.tokens == hit.tokens == alone.tokens


@each_case
def test_a_lora_on_every_linear_layer_shares_a_batch_with_its_base(saved, fused, tmp_path, name):
    model, started = saved(name)[0], fused(name)
    layers = [key for key, layer in model.named_modules() if isinstance(layer, torch.nn.Linear) and key != "lm_head"]
    tuned = save_adapter(tmp_path, model, lora(target_modules=layers))
    asked = [(TEXTS[0][:40], started.adapters.load(str(tmp_path))), (TEXTS[1][:40], "")]
    under, plain = answer_under(new_engine(started), asked)
    assert adapter_gap(tuned, under) < 0.01 < adapter_gap(model, under)
    assert adapter_gap(model, plain) < 0.01


@each_case
def test_a_family_is_rounded_at_load(saved, name):
    model = case_model(name)
    weights = split_experts(held_source(model.state_dict()))
    for linear in set(find(Linear, described(model)[0])):
        if linear.role in ("layer", "head") and linear.inputs % GROUP == 0:
            for module in {part.module.format(n) for part in linear.parts for n in range(linear.experts or 1)}:
                weight = weights[f"{module}.weight"].read(ALL)  # a view of the model's own
                weight.copy_(quantize(weight, 8 if linear.role == "head" else 4).float())
    assert_fused(start(saved(name)[1], quantize="q4"), model, most=0.05)


@pytest.mark.parametrize(
    ("name", "kind", "changes"),
    [
        ("gemma3_text", Attention, {"window": 0}),
        ("qwen3_moe", Router, {"normalize": True}),  # of which the first layer, being dense, shows nothing
        ("gpt_oss", Attention, {"sinks": None}),
        ("qwen3_5_text", DeltaNet, {"log_rates": lambda right: structs.replace(right, offset=1.0)}),
        ("qwen3_5_text", Attention, {"rope": None}),
        ("lfm2", Convolution, {"bias": lambda right: structs.replace(right, scale=0.0)}),
        ("granite", Half, {"residual_scale": 1.0}),
    ],
)
def test_the_check_at_load_sees_each_kind_of_layer(saved, monkeypatch, caplog, name, kind, changes):
    describe_wrongly(monkeypatch, kind, **changes)
    assert start(saved(name)[1]).info.runner != "fused"
    assert "logits differ" in caplog.text or "no place for" in caplog.text


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("llama", "hidden_act", "relu"),
        ("gemma3_text", "attn_logit_softcapping", 5.0),
        ("olmoe", "sliding_window", 400),
        ("qwen2", "is_causal", False),
    ],
)
def test_an_option_that_no_description_holds_is_named(tmp_path, caplog, name, option, value):
    case_model(name).save_pretrained(tmp_path)
    edit_config(tmp_path, **{option: value})
    try:
        assert start(tmp_path).info.runner != "fused"
    except StartupError:
        assert option == "is_causal"  # no runner can keep a cache for it
    assert f"its {option} is {value!r}" in caplog.text


def change_weights(folder, change):
    weights = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    change(weights)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def test_a_tensor_that_nothing_uses_is_named(tmp_path, caplog):
    save_tiny_model(tmp_path, "llama")
    change_weights(tmp_path, lambda weights: weights.update({"model.layers.1.self_attn.q_norm.weight": torch.ones(16)}))
    assert start(tmp_path).info.runner == "paged"
    assert "model.layers.1.self_attn.q_norm.weight" in caplog.text


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_expert_with_a_weight_that_is_no_number_is_named(tmp_path, value):
    case_model("mixtral").save_pretrained(tmp_path)
    change_weights(
        tmp_path, lambda weights: weights["model.layers.1.block_sparse_moe.experts.4.w2.weight"][3, 5].fill_(value)
    )
    with pytest.raises(StartupError, match=r"layers\.1\.mlp\.experts\.4\.down_proj holds weights that are NaN"):
        start(tmp_path)


@pytest.mark.parametrize(("context", "table"), [(90, "short_factor"), (256, "long_factor")])
def test_the_served_context_chooses_longropes_table(tmp_path, context, table):
    def phi3(**tables):
        rope = {"rope_type": "longrope", "rope_theta": 1e4, **tables}
        return case_model("phi3", rope_parameters=rope, original_max_position_embeddings=90)

    tables = {"short_factor": [1.0] * 6, "long_factor": [5.0] * 6}
    phi3(**tables).save_pretrained(tmp_path)
    started, texts = start(tmp_path, context_length=context), [random_tokens(88)]
    expected = own_logprobs(phi3(**dict.fromkeys(tables, tables[table])), texts)
    assert started.info.runner == "fused"
    torch.testing.assert_close(served_logprobs(started, texts), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("wrapper", "name"),
    [
        ("gemma3", "gemma3_text"),
        ("gemma4", "gemma4_text"),
        ("mistral3", "ministral3"),
        ("idefics3", "llama"),
        ("qwen3_5", "qwen3_5_text"),
        ("qwen3_5_moe", "qwen3_5_moe_text"),
    ],
)
def test_a_text_model_loads_from_inside_its_vision_wrapper(tmp_path, wrapper, name):
    from transformers import AutoConfig, AutoModelForImageTextToText

    uncapped = {"final_logit_softcapping": None} if wrapper == "gemma3" else {}  # that wrapper applies no cap
    text = case_model(name, tie_word_embeddings=True, **uncapped)
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    tower |= {"image_size": 32, "patch_size": 16} | ({"model_type": "pixtral"} if wrapper == "mistral3" else {})
    if wrapper.startswith("qwen"):
        tower = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 1, "out_hidden_size": 64}
    config = AutoConfig.for_model(
        wrapper, text_config=text.config.to_dict(), vision_config=tower, tie_word_embeddings=True
    )
    whole = AutoModelForImageTextToText.from_config(config)
    getattr(whole.model, "text_model" if wrapper == "idefics3" else "language_model").load_state_dict(
        text.model.state_dict()
    )
    whole.save_pretrained(tmp_path)
    assert_fused(start(tmp_path), text)
    slower = start(tmp_path, runner="per-sequence")
    assert (served_logprobs(slower, TEXTS) - own_logprobs(text, TEXTS)).abs().mean() < 0.001


@pytest.mark.parametrize("runner", ["fused", "per-sequence"])
def test_gpt_oss_loads_as_it_is_published_in_mxfp4(tmp_path, runner):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model, generator = case_model("gpt_oss"), torch.Generator().manual_seed(0)
    model.save_pretrained(tmp_path)

    def pack(weights):
        for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = weights.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(121, 124, blocks.shape[:-1], generator=generator, dtype=torch.uint8)
            weights |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            model.get_parameter(name).copy_(convert_moe_packed_tensors(blocks, scales))

    change_weights(tmp_path, pack)
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    started = start(tmp_path, runner=runner)
    assert (started.info.runner, started.info.quantization) == (runner, "mxfp4")
    expert = split_experts(saved_source(tmp_path, mxfp4.describe({})))["model.layers.0.mlp.experts.1.up_proj.weight"]
    assert torch.equal(expert.widen(ALL).float(), expert.read(ALL).float())
    assert (served_logprobs(started, TEXTS) - own_logprobs(model, TEXTS)).abs().mean() < 0.01
