"""On a server's PYTHONPATH, this puts a `PacedRunner` in place of the model. PACE holds its three numbers."""

import os
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any


def start_runner(options: Any, vocabulary: Callable[[], Any]) -> SimpleNamespace:
    from paced_runner import LIMITS, Pace, PacedRunner

    from tokenport_server.options import EngineInfo

    sizes: dict[str, Any] = {"context_length": 2048, "kv_cache_tokens": 2**19, "kv_cache_bytes": 0}
    info = EngineInfo(device="cpu", dtype="bfloat16", runner="paced", vocab_size=vocabulary().size, **sizes)
    runner = PacedRunner(Pace(*map(float, os.environ["PACE"].split())))
    return SimpleNamespace(
        runner=runner, info=info, limits=LIMITS, adapters=None, tiers=None, draft_model=None, tower=None
    )


sys.modules["tokenport_server.startup.start"] = SimpleNamespace(start_runner=start_runner)  # type: ignore[assignment]
