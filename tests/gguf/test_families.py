"""Every family that llama.cpp has, from a GGUF file."""

import pytest
from gguf import GGMLQuantizationType as Type

from tests.decoder.cases import CASES, case_model
from tests.decoder.test_families import assert_fused
from tests.gguf.files import round_like, write_model
from tests.runners.driving import start

# A file cannot state these options, so they have the values that llama.cpp assumes.
_ASSUMED = {
    "gemma2": {"query_pre_attn_scalar": 32},
    "gemma3_text": {"query_pre_attn_scalar": 32},
    "gpt_oss": {"swiglu_limit": 7.0},
    "lfm2": {"block_auto_adjust_ff_dim": False, "conv_bias": False},
    "mistral": {"sliding_window": None},
    "mixtral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False, "layer_types": None},
    "qwen3_5_text": {"attention_bias": False},
    "qwen3_next": {"mlp_only_layers": [], "norm_topk_prob": True},
    "qwen3_moe": {"mlp_only_layers": [], "norm_topk_prob": True},
    "smollm3": {"num_hidden_layers": 4, "layer_types": None, "no_rope_layers": None, "use_sliding_window": False},
}


@pytest.mark.parametrize("name", [name for name in CASES if name not in ("ministral", "odd_sizes")])
def test_a_family_runs_fused_from_its_file(tmp_path, name):
    model = case_model(name, **_ASSUMED.get(name, {}))
    path = write_model(tmp_path / "x.gguf", model, Type.Q8_0)
    assert_fused(start(path, dtype="float32"), round_like(model, Type.Q8_0), most=0.05)


def test_gpt_oss_runs_from_a_file_with_mxfp4_experts(tmp_path):
    model = case_model("gpt_oss", **_ASSUMED["gpt_oss"])
    path = write_model(tmp_path / "x.gguf", model, lambda name: Type.MXFP4 if "_exps" in name else Type.F32)
    for layer in model.model.layers:
        layer.mlp.experts.config = model.config
        round_like(layer.mlp.experts, Type.MXFP4)
    assert_fused(start(path, dtype="float32"), model, most=0.05)
