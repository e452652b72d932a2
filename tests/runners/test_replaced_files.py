"""A model that has loaded reads its files no more, so a copy over them changes no answer."""

import accelerate
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.adapters.making import lora, save_adapter
from tests.gguf.files import write_model
from tests.runners.driving import own_logprobs, random_tokens, served_logprobs, start
from tests.tiny_models import save_tiny_model, tiny_model
from tokenport_server.fallback.own_memory import copy_mapped_weights


def overwrite(folder):
    """In place, as `cp` does."""
    for file in folder.rglob("*"):
        if file.suffix in (".safetensors", ".bin", ".gguf"):
            file.write_bytes(b"\x3c" * file.stat().st_size)


def _plain(folder):
    save_tiny_model(folder, "llama3")
    return folder, {}


def _pickled(folder):
    model = tiny_model("llama")
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    return folder, {}


def _rounded(folder):
    return _plain(folder)[0], {"quantize": "q8"}


def _bitsandbytes(folder):
    save_tiny_model(folder / "plain", "llama3", intermediate_size=128)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    AutoModelForCausalLM.from_pretrained(folder / "plain", quantization_config=nf4, device_map="cpu").save_pretrained(
        folder
    )
    return folder, {}


def _gguf(folder):
    return write_model(folder / "model.gguf", tiny_model("llama"), Type.Q8_0), {}


def _lora(folder, **settings):
    save_adapter(folder / "lora", save_tiny_model(folder, "llama3"), lora(**settings))
    return folder, {"adapter": str(folder / "lora")}


def _dora(folder):
    return _lora(folder, use_dora=True, modules_to_save=["norm"])


@pytest.mark.parametrize(
    ("save", "runner"),
    [
        *[(_plain, runner) for runner in ("fused", "paged", "per-sequence")],
        *[(save, runner) for save in (_gguf, _lora, _dora) for runner in ("fused", "paged")],
        *[(save, "paged") for save in (_pickled, _rounded, _bitsandbytes)],
    ],
)
def test_a_copy_over_the_files_changes_no_answer(save, runner, tmp_path):
    path, options = save(tmp_path)
    started, texts = start(path, runner=runner, **options), [random_tokens(20)]
    before = served_logprobs(started, texts)
    overwrite(tmp_path)
    assert started.info.runner == runner
    assert torch.equal(served_logprobs(started, texts), before)


def test_nor_of_weights_that_wait_in_the_hosts_memory(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(_plain(tmp_path)[0])
    accelerate.cpu_offload(model, torch.device("cpu"))
    copy_mapped_weights(model)
    before = own_logprobs(model, [random_tokens(20)])
    overwrite(tmp_path)
    assert torch.equal(own_logprobs(model, [random_tokens(20)]), before)
