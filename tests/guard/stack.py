"""Both tiers on real sockets and one event loop, over a backend that each test scripts."""

import asyncio
import threading
from contextlib import contextmanager
from dataclasses import dataclass

import trustme

from tests.gateway.scripted import Http
from tests.processes import SMALL_MODEL
from tests.rpc.test_backend_contract import WAIT, ScriptedBackend
from tokenport._keys import key_metadata
from tokenport._pool import Pool, PoolOptions
from tokenport_gateway.server import create_server, listen
from tokenport_server.catalog.catalog import Catalog
from tokenport_server.catalog.load_model import load_model
from tokenport_server.catalog.residency import Limits
from tokenport_server.engine.messages import PromptRead, TokenMade
from tokenport_server.files.locating import locate
from tokenport_server.options import EngineOptions, ModelOptions
from tokenport_server.rpc.server import RpcServer


class Backend(ScriptedBackend):
    """Answers at once with one token, unless `holds` is set."""

    holds = False

    def generate(self, request):
        stream = super().generate(request)
        if not self.holds:
            stream.script.put_nowait([PromptRead(0), *(TokenMade(i, 100, finish="length") for i in request.choices)])
        return stream


@dataclass
class Tiers:
    http: Http
    address: str
    rpc: RpcServer


class Stack:
    def __init__(self):
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        options = ModelOptions(name="m", engine=EngineOptions(path=str(locate(SMALL_MODEL, need="tokenizer"))))
        self.model = self.run(load_model(options, Backend))
        self.backend = self.model.backend

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(WAIT)

    def next_stream(self):
        return self.backend.streams.get(timeout=WAIT)

    def catalog(self):
        return Catalog({"m": lambda: asyncio.sleep(0, self.model)}, Limits(), preload=True)

    @contextmanager
    def tiers(self, *, rpc_limits=None, rpc_keys=(), rpc_tls=None, backend_key=None, backend_tls=None, **gateway):
        catalog, listener = self.catalog(), listen("127.0.0.1", 0)
        http = Http(f"http://127.0.0.1:{listener.getsockname()[1]}")

        async def start():
            rpc = RpcServer(catalog, gateway.get("admin_key"), limits=rpc_limits)
            address = f"127.0.0.1:{await rpc.start('127.0.0.1:0', rpc_keys, rpc_tls)}"
            await catalog.start()
            credentials = backend_tls and backend_tls.credentials()
            pool = Pool([address], PoolOptions(credentials=credentials, metadata=lambda: key_metadata(backend_key)))
            server = create_server(pool, [], **gateway)
            serving = asyncio.create_task(server.serve([listener]))
            while not (server.started and (pool.ready or pool.key_refused)):  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            return rpc, address, server, serving

        async def stop():
            server.should_exit = True
            await serving
            await catalog.close()
            await rpc.stop()

        rpc, address, server, serving = self.run(start())
        try:
            yield Tiers(http, address, rpc)
        finally:
            self.run(stop())


@dataclass
class Certificates:
    ca: str
    cert: str
    key: str

    @classmethod
    def make(cls, folder):
        authority = trustme.CA()
        issued = authority.issue_cert("127.0.0.1", "localhost")
        files = {"ca": authority.cert_pem, "cert": issued.cert_chain_pems[0], "key": issued.private_key_pem}
        for name, pem in files.items():
            pem.write_to_path(folder / name)
        return cls(*(str(folder / name) for name in files))


def bearer(key):
    return {"Authorization": f"Bearer {key}"}
