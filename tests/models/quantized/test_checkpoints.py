"""A quantized checkpoint answers as the weights that its codes stand for, and a bad one gets one clear line."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.models.quantized.packing import gap, gptq_tensors, save, save_awq, save_gptq, words
from tests.runners.driving import start
from tests.runners.test_startup import assert_refused
from tests.tiny_models import edit_config, tiny_model
from tokenport_server.fallback import checkpoint
from tokenport_server.fallback.checkpoint import Checkpoint

CLOSE = 0.01  # float16 offsets and the decoder's 16-bit activations; one wrong zero point gives over 0.1


def assert_serves(folder, model, runner, name, /, **options):
    started = start(folder, **options)
    assert (started.info.runner, started.info.quantization) == (runner, name)
    assert gap(started, model) < CLOSE


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"symmetric": True}, id="symmetric"),
        pytest.param({"act_order": True}, id="act-order"),
        pytest.param({"zeros_as": "v2"}, id="second version"),
        pytest.param({"zeros_as": "gptqmodel"}, id="zeros that borrow"),
        pytest.param({"bits": 8, "act_order": True}, id="8 bits"),
        pytest.param({"bits": 8, "zeros_as": "gptqmodel"}, id="8-bit zeros that borrow"),
        pytest.param({"group": -1}, id="one group"),
        pytest.param({"group": 64, "act_order": True}, id="a short last group"),
        pytest.param({"layers": lambda name: None if "0.mlp" in name else {}}, id="partly quantized"),
        pytest.param(
            {"layers": lambda name: {"bits": 8, "group": 16, "symmetric": True} if "v_proj" in name else {}},
            id="mixed bits and groups",
        ),
    ],
)
def test_gptq_runs_on_the_fused_decoder(tmp_path, options):
    model = tiny_model("qwen2")
    save_gptq(tmp_path, model, **options)
    assert_serves(tmp_path, model, "fused", f"gptq-{options.get('bits', 4)}bit")


def test_layers_beside_an_unquantized_one_are_widened_to_join_it(tmp_path):
    model = tiny_model("llama")
    save_gptq(tmp_path, model, act_order=True, layers=lambda name: None if "1.self_attn.k" in name else {})
    assert_serves(tmp_path, model, "fused", "gptq-4bit")


@pytest.mark.parametrize(("layer", "runner"), [("1.self_attn.k", "fused"), ("1.mlp.up", "paged")])
def test_only_a_gate_and_its_up_projection_must_share_their_order(tmp_path, caplog, layer, runner):
    model = tiny_model("llama")
    save_gptq(tmp_path, model, act_order=True, layers=lambda name: {"seed": 1} if layer in name else {})
    assert_serves(tmp_path, model, runner, "gptq-4bit")
    assert ("read the same inputs" in caplog.text) == (runner == "paged")


@pytest.mark.parametrize(("name", "runner"), [("gpt2", "paged"), ("starcoder2", "paged"), ("lfm2_moe", "per-sequence")])
def test_other_architectures_run_packed(tmp_path, name, runner):
    model = tiny_model(name)
    save_gptq(tmp_path, model, act_order=True)
    assert_serves(tmp_path, model, runner, "gptq-4bit")


def test_settings_in_a_file_of_their_own_are_read(tmp_path):
    model = tiny_model("llama")
    save_gptq(tmp_path, model)
    edit_config(tmp_path, quantization_config=None)
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}', encoding="utf-8-sig")
    assert_serves(tmp_path, model, "fused", "gptq-4bit")


@pytest.mark.parametrize(
    ("runner", "options"), [("fused", {}), ("paged", {"runner": "paged"}), ("per-sequence", {"device_map": "auto"})]
)
def test_awq_runs_on_each_runner_from_a_path_with_spaces_and_accents(tmp_path, runner, options):
    folder, model = tmp_path / "modèle à 4 bits", tiny_model("qwen3")
    save_awq(folder, model)
    assert_serves(folder, model, runner, "awq-4bit", **options)


def save_compressed(folder, model, **weights):
    """With the format's own library."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    arguments = quantization.QuantizationArgs(**weights)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=arguments)
    source = tiny_model("qwen2")
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head", "re:.*0.mlp.down_proj"])
    quantization.apply_quantization_config(source, config)
    for name, layer in source.named_modules():
        if hasattr(layer, "weight_scale"):
            rows, columns = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
            tiles = layer.weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
            scale, zero = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), arguments)
            layer.weight_scale.data.copy_(scale.view_as(layer.weight_scale))
            layer.weight_zero_point.data.copy_(zero.view_as(layer.weight_scale))
            rounded = quantization.fake_quantize(layer.weight, layer.weight_scale, layer.weight_zero_point, arguments)
            model.get_submodule(name).weight.copy_(rounded)
    compressor = ModelCompressor.from_pretrained_model(source, None if weights.get("type") else "pack-quantized")
    compressor.compress_model(source)
    source.config.save_pretrained(folder)
    save_file({name: each.contiguous() for name, each in source.state_dict().items()}, folder / "model.safetensors")
    compressor.update_config(folder)


@pytest.mark.parametrize(
    ("weights", "runner", "name"),
    [
        ({"num_bits": 4, "group_size": 32}, "fused", "w4a16"),
        ({"num_bits": 4, "group_size": 32, "symmetric": False}, "fused", "w4a16"),
        ({"num_bits": 8, "strategy": "channel", "symmetric": False}, "fused", "w8a16"),
        ({"type": "float", "strategy": "tensor"}, "paged", "fp8"),
        ({"type": "float", "strategy": "channel"}, "paged", "fp8"),
        ({"type": "float", "strategy": "block", "block_structure": [16, 32]}, "paged", "fp8"),
    ],
)
def test_compressed_tensors_gives_the_weights_of_its_own_library(tmp_path, weights, runner, name):
    model = tiny_model("qwen2")
    save_compressed(tmp_path, model, **weights)
    assert_serves(tmp_path, model, runner, f"compressed-tensors-{name}")


def test_compressed_tensors_with_act_order(tmp_path):
    """By the published layout: the library no longer writes it."""

    def pack(_, weight):
        groups = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0)) // 32
        scales = 0.03 + 0.02 * torch.arange(weight.shape[1] // 32).expand(len(weight), -1)
        codes = (weight / scales[:, groups]).round().clamp(-8, 7)
        weight.copy_(codes * scales[:, groups])
        packed, shape = words(codes.long() + 8, 4), torch.tensor(weight.shape)
        return {"weight_packed": packed, "weight_scale": scales, "weight_shape": shape, "weight_g_idx": groups.int()}

    model = tiny_model("llama")
    schemes = {"all": {"weights": {"num_bits": 4, "actorder": "group"}}}
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": schemes}
    save(tmp_path, model, settings, pack)
    assert_serves(tmp_path, model, "fused", "compressed-tensors-w4a16")


def test_fp8_blocks_may_be_short_and_stay_fp8(tmp_path):
    def pack(_, weight):
        outputs, inputs = weight.shape
        scales = 0.002 + 0.01 * torch.rand(-(-outputs // 48), -(-inputs // 64), generator=torch.manual_seed(0))
        spread = torch.kron(scales, torch.ones(48, 64))[:outputs, :inputs]
        codes = (weight / spread).to(torch.float8_e4m3fn)
        weight.copy_(codes.float() * spread)
        return {"weight": codes, "weight_scale_inv": scales}

    model = tiny_model("qwen3")
    save(tmp_path, model, {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [48, 64]}, pack)
    assert_serves(tmp_path, model, "paged", "fp8")
    loaded = Checkpoint(str(tmp_path)).load(torch.device("cpu"), torch.float32)
    assert loaded.model.layers[0].mlp.up_proj.codes.dtype == torch.float8_e4m3fn


@pytest.fixture
def folder(tmp_path):
    save_gptq(tmp_path, tiny_model("llama"))
    return tmp_path


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "hqq"}, "unknown quantization 'hqq'. Supported: awq, bitsandbytes, .*gptq"),
        ({"quant_method": "gptq", "bits": 3}, "bits is 3, where tokenport reads 4 or 8"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "awq", "version": "gemv"}, "'gemv'"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "nvfp4"),
    ],
)
def test_what_cannot_be_read_is_named(folder, settings, cause):
    edit_config(folder, quantization_config=settings)
    assert_refused(folder, cause)


def test_a_checkpoint_is_not_quantized_twice(folder):
    assert_refused(folder, "already quantized, as gptq-4bit", quantize="q8")


def test_a_truncated_file_is_named(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    assert_refused(folder, "cut short: download the model again")


def test_shards_may_split_a_layer_and_a_missing_one_is_named(tmp_path):
    model = tiny_model("llama")
    save_gptq(tmp_path, model)
    tensors = {name: each.clone() for name, each in load_file(tmp_path / "model.safetensors").items()}
    (tmp_path / "model.safetensors").unlink()
    shards = {name: f"model-0000{1 + name.endswith('scales')}-of-00002.safetensors" for name in tensors}
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in tensors if shards[name] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_serves(tmp_path, model, "fused", "gptq-4bit")
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    assert_refused(tmp_path, "model-00002-of-00002.*missing")


def test_weights_for_another_config_are_refused(folder):
    edit_config(folder, intermediate_size=128)
    assert_refused(folder, "lacks weights that its config describes")


def test_the_memory_check_counts_packed_sizes(folder, monkeypatch):
    # The embedding takes 82 kB, and the layers 246 kB in float32 or 35 kB packed.
    monkeypatch.setattr(checkpoint, "free_memory", lambda _: 130_000)
    assert start(folder).info.runner == "fused"
    monkeypatch.setattr(checkpoint, "free_memory", lambda _: 100_000)
    assert_refused(folder, "Too little memory")


@pytest.mark.parametrize(
    ("name", "block", "parts"),
    [("mixtral", "block_sparse_moe", ("w1", "w3", "w2")), ("qwen3_moe", "mlp", ("gate_proj", "up_proj", "down_proj"))],
)
def test_quantized_experts_are_served(tmp_path, name, block, parts):
    model = tiny_model(name, num_local_experts=4, num_experts_per_tok=2, moe_intermediate_size=96)
    save_gptq(tmp_path, model)
    tensors = {key: each.clone() for key, each in load_file(tmp_path / "model.safetensors").items()}
    for key in [key for key in tensors if key.endswith("experts.down_proj")]:
        module = key.removesuffix(".down_proj")
        experts = model.get_submodule(module)
        del tensors[key], tensors[f"{module}.gate_up_proj"]
        for index, (gate_up, down) in enumerate(zip(experts.gate_up_proj, experts.down_proj, strict=True)):
            for part, weight in zip(parts, (*gate_up.chunk(2), down), strict=True):
                packed = gptq_tensors(weight, 4, 32, act_order=True)
                tensors |= {f"{module}.{index}.{part}.{last}": each.contiguous() for last, each in packed.items()}
    save_file({key.replace("mlp", block): each for key, each in tensors.items()}, tmp_path / "model.safetensors")
    assert_serves(tmp_path, model, "fused", "gptq-4bit")
    assert_serves(tmp_path, model, "paged", "gptq-4bit", runner="paged")


def test_a_quantized_module_is_passed_over_only_if_the_model_has_no_use_for_it(folder):
    tensors = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}

    def add(module, weight):
        tensors.update({f"{module}.{last}": each.contiguous() for last, each in gptq_tensors(weight, 4, 32).items()})
        save_file(tensors, folder / "model.safetensors")

    add("mtp.fc", torch.ones(64, 64))
    assert start(folder).info.runner == "fused"
    add("model.embed_tokens", tensors.pop("model.embed_tokens.weight"))
    assert start(folder).info.runner == "fused"
    assert_refused(folder, "embed_tokens.weight is quantized, and is not", runner="paged")
