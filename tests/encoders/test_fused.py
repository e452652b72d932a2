"""An encoder's faster layers on a CPU, with transformers as the oracle."""

import random

import pytest
import torch
import transformers

from tests.encoders.test_recipes import save_base
from tokenport_server.decoder.cpu_encoder import CpuEncoder
from tokenport_server.engine.encoding import Input
from tokenport_server.fallback.embedding_model import Encoder
from tokenport_server.files.recipe import read_recipe
from tokenport_server.options import EngineOptions

RERANKER = transformers.AutoModelForSequenceClassification
LENGTHS = [1, 2, 31, 32, 33, 300, 5]  # around a block of the cache, and past a segment of attention


def saved(folder, kind="bert", loader=transformers.AutoModel, width=40, **fields):
    """With its norms and biases moved off their neutral values."""
    sizes = {"hidden_size": width, "intermediate_size": width + 64, "num_hidden_layers": 2}
    model = loader.from_pretrained(save_base(folder, kind, loader, max_position_embeddings=320, **sizes, **fields))
    for values in model.parameters():
        values.data = values + 0.2 * torch.randn_like(values) if values.ndim == 1 else values * 0.5
    model.save_pretrained(folder)
    return model


def loaded(folder, threads=2, **options):
    return Encoder(EngineOptions(path=str(folder), **options), read_recipe(folder), torch.device("cpu"), threads)


def texts():
    rng = random.Random(0)
    return [Input(rng.choices(range(3, 250), k=length), [0] * length) for length in LENGTHS]


@torch.inference_mode()
def expected(model):
    outputs = [model(torch.tensor([text.tokens]))[0][0] for text in texts()]
    return torch.stack([each.mean(0) if each.ndim == 2 else each.sigmoid() for each in outputs])


@pytest.mark.parametrize("kind", ["bert", "camembert", "electra", "roberta", "xlm-roberta"])
@pytest.mark.parametrize("loader", [transformers.AutoModel, RERANKER])
def test_vectors_and_scores_are_those_of_transformers(tmp_path, kind, loader):
    model = saved(tmp_path, kind, loader, num_labels=1)
    encoder = loaded(tmp_path)
    assert encoder.fused
    torch.testing.assert_close(encoder(texts()), expected(model), atol=2e-5, rtol=0)


@pytest.mark.parametrize(("dtype", "gap"), [("float16", 0.02), ("bfloat16", 0.1)])
def test_16_bit_weights_are_fused_too(tmp_path, dtype, gap):
    model = saved(tmp_path, width=64)
    encoder = loaded(tmp_path, dtype=dtype)
    assert encoder.fused
    torch.testing.assert_close(encoder(texts()), expected(model), atol=gap, rtol=0)


def test_a_text_is_unchanged_by_its_neighbours_and_the_threads(tmp_path):
    saved(tmp_path)
    alone = loaded(tmp_path, threads=1)
    torch.testing.assert_close(
        loaded(tmp_path)(texts()), torch.cat([alone([text]) for text in texts()]), atol=1e-6, rtol=0
    )


@pytest.mark.parametrize("fields", [{"hidden_act": "relu"}, {"is_decoder": True}, {"kind": "mpnet"}, {"kind": "qwen3"}])
def test_other_layers_stay_with_transformers(tmp_path, fields, caplog):
    model = saved(tmp_path, **fields)
    encoder = loaded(tmp_path)
    assert not encoder.fused
    assert "slower" not in caplog.text
    torch.testing.assert_close(encoder(texts()), expected(model), atol=2e-5, rtol=0)


def test_a_model_with_no_limit_on_its_length_loads(tmp_path):
    """XLNet's config gives -1 for it."""
    save_base(tmp_path)
    config = transformers.XLNetConfig(vocab_size=259, d_model=32, n_layer=1, n_head=2, d_inner=24)
    model = transformers.AutoModel.from_config(config).eval()
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(loaded(tmp_path)(texts()), expected(model), atol=2e-5, rtol=0)


@pytest.mark.parametrize("kind", ["bert", "qwen3"])
def test_layers_are_not_copied_where_there_is_no_memory_for_it(tmp_path, monkeypatch, kind):
    model = saved(tmp_path, kind)
    monkeypatch.setattr("tokenport_server.fallback.faster_layers.free_memory", lambda _: 1000)
    found = loaded(tmp_path).model
    assert list(map(type, found.modules())) == list(map(type, model.modules()))


def test_kernels_that_are_wrong_are_not_used(tmp_path, monkeypatch, caplog):
    model, forward = saved(tmp_path), CpuEncoder.forward
    monkeypatch.setattr(CpuEncoder, "forward", lambda *given: forward(*given) * 1.01)
    encoder = loaded(tmp_path)
    assert "differ from transformers' by 1.0%" in caplog.text
    torch.testing.assert_close(encoder(texts()), expected(model), atol=2e-5, rtol=0)
