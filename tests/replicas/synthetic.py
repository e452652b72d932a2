"""Model servers in this process: the real rpc, text and engine layers over a HashRunner."""

import asyncio
import json
from contextlib import AsyncExitStack
from dataclasses import replace
from types import SimpleNamespace

import tokenizers

from tests.replicas.stand_in.hash_runner import HashRunner, engine_info
from tokenport_server.backends import wire
from tokenport_server.backends.streams import Streams
from tokenport_server.backends.worker import make_engine
from tokenport_server.catalog.catalog import Catalog
from tokenport_server.catalog.residency import Limits
from tokenport_server.engine import scheduler
from tokenport_server.limits import RequestLimits
from tokenport_server.rpc.server import RpcServer

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% if think %}<think>\n{% endif %}{% endif %}"
)


def write_checkpoint(folder):
    """Single bytes, so that characters and stop strings are split across tokens, and a few longer pieces."""
    merges = [("a", "b"), ("b", "a"), ('"', ","), ('"', "}")]
    names = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in merges]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({name: token for token, name in enumerate(names)}, merges))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    core.add_tokens(["<think>", "</think>"])
    core.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>", "chat_template": TEMPLATE}))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": core.get_vocab_size()}))
    return folder


def hash_engine(vocabulary, before_step=lambda chunks: None):
    limits = scheduler.Limits(blocks=4096, sequences=64, rows=4096)
    started = SimpleNamespace(
        runner=HashRunner(vocabulary, before_step), limits=limits, tiers=None, draft_model=None, tower=None
    )
    return make_engine(started, vocabulary)


class LoopBackend:
    """Steps its engine on the event loop, for as long as it has `steps` left."""

    def __init__(self, options=None, vocabulary=None):
        self.vocabulary, self.steps, self.requests = vocabulary, float("inf"), []
        self.on_request = lambda: None

    async def start(self):
        pass

    async def ready(self, vocabulary):
        self.vocabulary = vocabulary
        return engine_info(vocabulary)

    def generate(self, request):
        self.requests.append(request)
        self.on_request()
        return self.streams.open(request)

    def run(self):
        self.engine, self.streams = hash_engine(self.vocabulary), Streams(self._obey)
        self.stepper = asyncio.create_task(self._step())

    async def lost(self):
        await asyncio.Future()

    async def close(self):
        self.stepper.cancel()
        self.streams.lose()

    def _obey(self, command):
        if isinstance(command, wire.Add):
            self.engine.add(command.request_id, command.request)
        else:
            self.engine.cancel(command.request_id, command.choice)

    async def _step(self):
        while True:
            await asyncio.sleep(0.001)
            if self.engine.busy and self.steps > 0:
                self.steps -= 1
                self.streams.deliver(wire.Stepped(self.engine.step()))


class Replica:
    async def start(self, model, address, limits):
        self.backend = LoopBackend(vocabulary=model.backend.vocabulary)
        self.backend.run()
        self.requests = self.backend.requests
        model = replace(model, backend=self.backend)
        self.catalog = Catalog({model.name: lambda: asyncio.sleep(0, model)}, Limits(), preload=True)
        await self.catalog.start()
        self.server = RpcServer(self.catalog, limits=limits)
        self.port = await self.server.start(address)
        self.address = f"{address.rpartition(':')[0]}:{self.port}"

    async def stop(self):
        await self.catalog.close()
        await self.server.stop()


class Fleet(AsyncExitStack):
    def __init__(self, model):
        super().__init__()
        self.model = model

    async def add(self, address="127.0.0.1:0", steps=float("inf"), limits=None, **differences):
        replica = Replica()
        await replica.start(replace(self.model, **differences), address, limits or RequestLimits())
        replica.backend.steps = steps
        self.push_async_callback(replica.stop)
        return replica
