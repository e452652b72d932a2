"""Trained models give transformers' float32 logprobs, and the check at load tells rounding from faults."""

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.runners.driving import own_logprobs, served_logprobs, start, with_another_rope

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The harbour was quiet when the last ferry came in. A few passengers stepped onto the pier, pulled their coats "
    "tight and walked up the hill towards the town, where the bakery had already closed. The captain stayed behind to "
    "write the log: wind from the west, 14 knots, light rain, nothing else to report. Then he locked the cabin, "
    "checked the ropes twice and followed them home."
)


def folder_of(name):
    return snapshot_download(name, allow_patterns=["config.json", "*token*.json", "model.safetensors"])


@pytest.mark.parametrize(("name", "runner"), [(SMOLLM, "fused"), ("distilbert/distilgpt2", "paged")])
def test_prompt_logprobs_are_those_of_transformers(name, runner):
    folder = folder_of(name)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    texts = [tokenizer.encode(TEXT)]
    expected = own_logprobs(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), texts)
    started = start(folder, vocab=len(tokenizer), context_length=256)
    assert started.info.runner == runner
    assert (served_logprobs(started, texts, prefill=(40, 30)) - expected).abs().mean() < 0.08


def test_the_check_refuses_a_wrong_rope_and_passes_bfloat16_rounding(monkeypatch, caplog):
    with_another_rope(monkeypatch)
    info = start(folder_of(SMOLLM), dtype="bfloat16", context_length=256).info
    assert (info.runner, info.dtype) == ("paged", "bfloat16")
    assert "logits differ" in caplog.text
