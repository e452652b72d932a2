"""Quantized files reach the fused decoders in the bits that they were saved in."""

import pytest
import torch
from gguf import GGMLQuantizationType as Type

from tests.gguf.files import round_like, write_model
from tests.models.quantized.packing import gap, save_awq, save_gptq
from tests.runners.driving import start
from tests.tiny_models import tiny_model
from tokenport_server.decoder import cpu_program
from tokenport_server.decoder.device import DeviceDecoder
from tokenport_server.kernels import reference
from tokenport_server.startup import loaded

CLOSE = 0.01


def gguf(kind):
    def save(folder, model):
        path = write_model(folder / "x.gguf", model, kind)
        round_like(model, kind)
        return path

    return save


def tensors_in(holder):
    if isinstance(holder, torch.Tensor):
        return {holder}
    ours = type(holder).__module__.startswith("tokenport_server") and hasattr(holder, "__dict__")
    named = vars(holder) if ours else holder
    parts = named.values() if isinstance(named, dict) else named if isinstance(named, list | tuple) else ()
    return set().union(*map(tensors_in, parts))


@pytest.mark.parametrize(
    ("save", "bits", "head_bits"),
    [(gguf(Type.Q8_0), 8, 8), (gguf(Type.Q4_0), 4, 4), (save_gptq, 4, None), (save_awq, 4, None)],
    ids=["Q8_0", "Q4_0", "GPTQ", "AWQ"],
)
def test_the_cpu_kernels_get_codes(tmp_path, monkeypatch, save, bits, head_bits):
    packed, pack = [], cpu_program.pack

    def watched(*given, **named):
        matrices = pack(*given, **named)
        packed.extend(getattr(matrix.layout, "bits", None) for matrix in matrices)
        return matrices

    monkeypatch.setattr(cpu_program, "pack", watched)
    model = tiny_model("llama")
    started = start(save(tmp_path, model) or tmp_path, dtype="float32")
    assert started.info.runner == "fused"
    assert packed[-9:] == [head_bits] + [bits] * 8  # the tied embedding, then four products in each of two layers
    assert gap(started, model) < CLOSE


@pytest.mark.parametrize("tied", [True, False])
def test_the_device_decoder_holds_no_more_than_the_file(tmp_path, monkeypatch, tied):
    sizes = []

    def on_torch(description, reader, *_):
        decoder = DeviceDecoder(description, reader, reference)
        sizes.append(sum(tensor.nbytes for tensor in tensors_in(decoder)))
        return decoder

    monkeypatch.setattr(loaded, "make_form", on_torch)
    model = tiny_model("llama", tie_word_embeddings=tied)
    path = gguf(Type.Q4_0)(tmp_path, model)
    started = start(path, dtype="float32")
    assert model.num_parameters() / 2 < sizes[-1] < path.stat().st_size
    assert gap(started, model) < CLOSE
