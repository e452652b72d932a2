"""LoRAs in the catalog, with real files and a real text layer over an engine that only keeps their names."""

import asyncio
import json
from functools import partial

import pytest

from tests.rpc.test_catalog import on_a_loop
from tokenport_server.backends.streams import lost_engine
from tokenport_server.catalog.catalog import Catalog
from tokenport_server.catalog.load_model import load_model
from tokenport_server.catalog.loras import Loras
from tokenport_server.catalog.residency import Limits
from tokenport_server.errors import Reason, RequestError
from tokenport_server.options import EngineInfo, EngineOptions, ModelOptions
from tokenport_server.text.stand_in import stand_in_tokenizer

VOCAB = 300


class Engine:
    def __init__(self, options):
        self._ended = asyncio.Event()

    async def start(self):
        pass

    async def ready(self, vocabulary):
        sizes = {"context_length": 64, "vocab_size": VOCAB, "kv_cache_tokens": 64, "kv_cache_bytes": 1}
        return EngineInfo(device="cpu", dtype="float32", runner="paged", **sizes)

    async def load_adapter(self, path):
        return path

    def unload_adapter(self, digest):
        pass

    async def lost(self):
        await self._ended.wait()

    async def close(self):
        self._ended.set()


class DyingEngine(Engine):
    async def load_adapter(self, path):
        await self.close()
        await asyncio.sleep(0.05)  # the catalog notices first
        raise lost_engine()


def catalog_of(folder, *engines):
    (folder / "config.json").write_text(json.dumps({"vocab_size": VOCAB}))
    (folder / "tuned").mkdir(exist_ok=True)
    (folder / "tuned" / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    engine = EngineOptions(path=str(folder), random_weights=True)
    options = ModelOptions(name="base", engine=engine, adapters=[("tuned", str(folder / "tuned"))])
    kinds = iter(engines)
    load = partial(load_model, options, lambda options: next(kinds)(options))
    return Catalog({"base": load}, Limits(), loras=Loras([options]))


async def model_of(catalog, name):
    async with catalog.use(name) as model:
        return model


@on_a_loop
async def test_an_adapter_fits_a_base_whose_vocabulary_is_padded_as_in_a_gguf_file(tmp_path):
    saved = stand_in_tokenizer({"vocab_size": VOCAB - 20}).pretrained
    saved.eos_token = "ab"
    saved.save_pretrained(tmp_path / "tuned")
    model = await model_of(catalog_of(tmp_path, Engine), "tuned")
    assert (model.tokenizer.size, saved.eos_token_id in model.end_tokens) == (VOCAB, True)


@on_a_loop
async def test_an_adapter_with_other_tokens_tells_its_caller_why_and_its_base_serves_on(tmp_path):
    saved = stand_in_tokenizer({"vocab_size": VOCAB - 20}).pretrained
    saved.add_tokens(["<new>"])
    saved.save_pretrained(tmp_path / "tuned")
    catalog = catalog_of(tmp_path, Engine)
    with pytest.raises(RequestError, match=r"tokenizer is not that of base. Serve its folder") as caught:
        await model_of(catalog, "tuned")
    assert (caught.value.reason, tmp_path.name in str(caught.value)) == (Reason.MODEL_LOAD_FAILED, False)
    assert (await model_of(catalog, "base")).name == "base"


@on_a_loop
async def test_an_adapter_whose_engine_died_as_it_loaded_is_loaded_by_the_next(tmp_path):
    catalog = catalog_of(tmp_path, DyingEngine, Engine)
    with pytest.raises(RequestError) as caught:
        await model_of(catalog, "tuned")
    assert caught.value.reason == Reason.UNAVAILABLE
    await catalog.load("base")
    assert (await model_of(catalog, "tuned")).adapter == str(tmp_path / "tuned")
