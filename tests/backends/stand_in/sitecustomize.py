"""On a child's PYTHONPATH, this puts a noisy stand-in in place of the model, and saves importing torch.

The options' `path` says how it behaves. It names itself in the file that STAND_IN_PID gives once it is stuck.
"""

import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from tokenport_server.engine.scheduler import Limits
from tokenport_server.engine.step import Outcome
from tokenport_server.errors import MemoryShortage, StartupError
from tokenport_server.options import EngineInfo


def spin():
    Path(os.environ["STAND_IN_PID"]).write_text(str(os.getpid()))
    while True:
        pass


class CountingRunner:
    def __init__(self, behaviour):
        self.behaviour = behaviour

    def forward(self, chunks):
        if self.behaviour == "stuck in a step":
            spin()
        if self.behaviour == "asleep in a step":
            time.sleep(3600)
        done = time.monotonic() + (1.2 if self.behaviour == "slow" else 0)
        while time.monotonic() < done:
            pass
        self.chunks = chunks

    def sample(self, masks):
        return [Outcome(chunk.sequence.tokens[-1] + 1, []) for chunk in self.chunks]

    def release(self, sequence):
        os.write(1, b"noise from a library in C")


def start_runner(options, vocabulary):
    print("noise from Python", flush=True)
    if options.path == "refuses":
        raise StartupError("No such model.")
    if options.path == "too large" or options.promised_bytes > 2**32:
        raise MemoryShortage("It takes 9 GiB.")
    if options.path == "exits":
        os._exit(3)
    if options.path == "stuck loading":
        spin()
    info = EngineInfo(
        device=options.device or "cpu",
        dtype="float32",
        runner="paged",
        context_length=2**21,
        vocab_size=vocabulary().size,
        kv_cache_tokens=2**21,
        kv_cache_bytes=options.kv_cache_bytes or 0,
    )
    limits = Limits(blocks=2**16, sequences=1, rows=64)
    runner = CountingRunner(options.path)
    return SimpleNamespace(
        runner=runner, info=info, limits=limits, adapters=None, tiers=None, draft_model=None, tower=None
    )


print("noise while Python starts", end="", flush=True)
sys.modules["tokenport_server.startup.start"] = SimpleNamespace(start_runner=start_runner)
