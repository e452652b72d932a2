"""On a server's PYTHONPATH, this puts a HashRunner in place of the model. All else is real.

Once the file that STAND_IN_FAULT names says "break" or "hang", every step of that engine does so.
"""

import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace


def start_runner(options, vocabulary):
    from hash_runner import HashRunner, engine_info

    order, faults = Path(os.environ["STAND_IN_FAULT"]), []

    def before_step(chunks):
        if order.exists():
            faults.append(order.read_text())
            order.unlink()
        if "break" in faults:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        time.sleep(3600 if "hang" in faults else 0.01)

    capacity = SimpleNamespace(blocks=4096, sequences=options.max_sequences or 64, rows=4096)
    runner, info = HashRunner(vocabulary(), before_step), engine_info(vocabulary())
    return SimpleNamespace(runner=runner, info=info, capacity=capacity, prefix_caching=True, adapters=None)


sys.modules["tokenport_server.runners.startup"] = SimpleNamespace(start_runner=start_runner)
