"""Load a model's text layer as the server does, with no engine behind it."""

import asyncio
import json

from tests.rpc.test_backend_contract import ScriptedBackend
from tests.text.samples import sentencepiece
from tokenport.v1 import inference_pb2 as pb
from tokenport_server.catalog.load_model import load_model
from tokenport_server.options import EngineOptions, ModelOptions
from tokenport_server.rpc.requests import read_generate


def load(path, **options):
    return asyncio.run(
        load_model(ModelOptions(name="m", engine=EngineOptions(path=str(path)), **options), ScriptedBackend)
    )


def prepare(model, **fields):
    return model.prepare(read_generate(pb.GenerateRequest(**fields), b""))


def write(folder, files):
    """Each file is a text, or a value to save as JSON."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return folder


def checkpoint(folder, files=None):
    """With a tokenizer that begins a text with BOS, and no weights."""
    sentencepiece(metaspace=True).pretrained.save_pretrained(folder)
    return write(folder, {"config.json": {"model_type": "llama"}, **(files or {})})
