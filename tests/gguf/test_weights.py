import pytest
import torch
from gguf import GGMLQuantizationType as Type

from tests.gguf.files import round_like, write_model
from tests.runners.driving import describe_wrongly, start
from tests.tiny_models import VOCAB, tiny_model
from tokenport_server.decoder.description import Decoder
from tokenport_server.errors import StartupError
from tokenport_server.fallback.gguf_checkpoint import GgufCheckpoint

CPU = torch.device("cpu")
TOKENS = torch.randint(VOCAB, (1, 90), generator=torch.Generator().manual_seed(0))
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}


def gap(path, model):
    loaded = GgufCheckpoint(str(path)).load(CPU, torch.float32)
    return (loaded(TOKENS).logits - model(TOKENS).logits).abs().max()


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("llama", {}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
        ("qwen2", {"rope_parameters": YARN}),
        ("qwen3", {}),
    ],
)
@pytest.mark.parametrize("kind", [Type.F32, Type.Q4_0])
def test_a_file_gives_the_logits_of_the_weights_in_it(tmp_path, name, fields, kind):
    model = tiny_model(name, **fields)
    assert gap(write_model(tmp_path / "x.gguf", model, kind), round_like(model, kind)) < 1e-3


def test_olmo_3_keeps_the_attention_factor_of_its_published_files(tmp_path):
    plain = {"rope_type": "default", "rope_theta": 1e4}
    ropes = {"full_attention": YARN | {"attention_factor": 1.5}, "sliding_attention": plain}
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24}
    model = tiny_model("olmo3", rope_parameters=ropes, **layers)
    assert gap(write_model(tmp_path / "x.gguf", model, keys={"rope.scaling.attn_factor": 1.5}), model) < 1e-3
    assert gap(write_model(tmp_path / "without.gguf", model), model) > 0.1


def test_a_dense_granite_4_lists_its_kv_heads_by_layer(tmp_path):
    model = tiny_model("granite")
    keys = {"attention.head_count_kv": 2 * [model.config.num_key_value_heads], "rope.scaling.finetuned": True}
    assert gap(write_model(tmp_path / "x.gguf", model, keys=keys | {"expert_count": 0}), model) < 1e-3


def test_a_granite_without_a_rope_is_refused(tmp_path):
    path = write_model(tmp_path / "x.gguf", tiny_model("granite"), keys={"rope.scaling.finetuned": False})
    with pytest.raises(StartupError, match="it has no rope"):
        GgufCheckpoint(str(path))


def test_llama_3_keeps_its_rope_scaling(tmp_path):
    model = tiny_model("llama3")
    divisors = tiny_model("llama").model.rotary_emb.inv_freq / model.model.rotary_emb.inv_freq
    assert gap(write_model(tmp_path / "x.gguf", model, extra={"rope_freqs.weight": divisors}), model) < 1e-3
    assert gap(write_model(tmp_path / "without.gguf", model), model) > 0.1


@pytest.mark.parametrize(("kind", "dtype"), [(Type.BF16, torch.bfloat16), (Type.F16, torch.float16)])
def test_a_16_bit_file_keeps_its_type(tmp_path, kind, dtype):
    assert GgufCheckpoint(str(write_model(tmp_path / "x.gguf", tiny_model("llama"), kind))).dtype == dtype


@pytest.mark.parametrize("kind", [Type.Q8_0, Type.Q4_0])
def test_q8_0_and_q4_0_take_no_more_memory_than_their_file(tmp_path, kind, caplog):
    path = write_model(tmp_path / "x.gguf", tiny_model("llama"), kind)
    model = GgufCheckpoint(str(path)).load(CPU, torch.bfloat16)
    assert sum(tensor.nbytes for tensor in [*model.parameters(), *model.buffers()]) < path.stat().st_size
    assert "widened" not in caplog.text


@pytest.mark.parametrize("runner", ["fused", "paged", "per-sequence"])
def test_a_file_of_mixed_types_runs_on_each_runner_and_says_what_is_widened(tmp_path, runner, caplog):
    def kind(name):
        return Type.Q5_1 if "attn_v" in name else Type.F16 if "ffn_up" in name else Type.Q4_0

    path = str(write_model(tmp_path / "x.gguf", tiny_model("llama"), kind))
    assert start(path, runner=runner).info.runner == runner
    assert ("widened" in caplog.text) == (runner != "fused")
    assert ("--engine llama.cpp" in caplog.text) == (runner != "fused")


def test_the_check_at_load_sees_an_error_of_a_seventh_behind_8_bit_activations(tmp_path, monkeypatch, caplog):
    describe_wrongly(monkeypatch, Decoder, logit_scale=1.135)
    assert start(write_model(tmp_path / "x.gguf", tiny_model("llama"), Type.Q4_0)).info.runner == "paged"
    assert "logits differ" in caplog.text


def test_another_architecture_is_widened_through_transformers(tmp_path, caplog):
    model = tiny_model("starcoder2", use_bias=True, norm_epsilon=1e-5, rms_norm_eps=1e-5, sliding_window=None)
    assert gap(write_model(tmp_path / "x.gguf", model, Type.Q8_0), round_like(model, Type.Q8_0)) < 1e-3
    assert "widened to" in caplog.text


def test_a_tensor_that_would_be_left_out_is_refused(tmp_path):
    path = write_model(tmp_path / "x.gguf", tiny_model("llama"), extra={"rope_factors_long.weight": torch.ones(8)})
    with pytest.raises(StartupError, match=r"rope_factors_long.*--engine llama\.cpp"):
        GgufCheckpoint(str(path))
