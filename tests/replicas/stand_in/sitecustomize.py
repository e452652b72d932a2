"""On a server's PYTHONPATH, this puts a HashRunner in place of the model. All else is real.

Once the file that STAND_IN_FAULT names says "break" or "hang", every step of that engine does so. With ".later"
added to its name, the file takes effect when an answer has 20 tokens.
"""

import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace


def start_runner(options, vocabulary):
    from hash_runner import HashRunner, engine_info
    from msgspec.structs import replace

    from tokenport_server.engine.scheduler import Limits

    order, faults = Path(os.environ["STAND_IN_FAULT"]), []
    later = Path(f"{order}.later")

    def before_step(chunks):
        if later.exists() and any(chunk.sequence.made >= 20 for chunk in chunks):
            later.rename(order)
        if order.exists():
            faults.append(order.read_text())
            order.unlink()
        if "break" in faults:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        time.sleep(3600 if "hang" in faults else 0.01)

    limits = Limits(blocks=4096, sequences=options.max_sequences or 64, rows=4096)
    runner, info = HashRunner(vocabulary(), before_step), engine_info(vocabulary())
    info = replace(info, context_length=options.context_length or info.context_length)
    return SimpleNamespace(
        runner=runner, info=info, limits=limits, adapters=None, tiers=None, draft_model=None, tower=None
    )


def start_encoder(options, recipe):
    from array import array

    from tokenport_server.engine.encoding import EncodingEngine
    from tokenport_server.options import EngineInfo

    size = 1 if recipe.kind == "reranking" else 4

    def encode(inputs):
        return [array("f", [sum(each.tokens) % (7 + i) for i in range(size)]).tobytes() for each in inputs]

    sizes = {"context_length": 512, "vocab_size": 512, "kv_cache_tokens": 0, "kv_cache_bytes": 0, "output_size": size}
    return EncodingEngine(encode, 1024, 64), EngineInfo(device="cpu", dtype="float32", runner="encoder", **sizes)


sys.modules["tokenport_server.startup.embedder"] = SimpleNamespace(start_encoder=start_encoder)
sys.modules["tokenport_server.startup.start"] = SimpleNamespace(start_runner=start_runner)
