"""What a decode step costs the host, with a model that takes no time. It needs no GPU.

    python benchmarks/host.py

Everything else runs as it does for a GPU: planning, packing, filling a graph's buffer, sampling (from eight logits),
recording and serializing the events. It counts this thread's CPU time, so a busy machine disturbs it little.
"""

import argparse
import gc
import random
import statistics
import time
from types import SimpleNamespace
from typing import Any

import torch

from tokenport_server.backends import wire
from tokenport_server.decoder.contract import Capacity
from tokenport_server.engine.blocks import blocks_for
from tokenport_server.engine.loop import Engine
from tokenport_server.engine.messages import Sampling, TokenRequest, Vocabulary
from tokenport_server.engine.scheduler import Limits
from tokenport_server.kernels.sampling import draw
from tokenport_server.runners.graphs import GraphedDecoder
from tokenport_server.runners.paged import FeedingRunner
from tokenport_server.runners.sampler import Sampler

_LOGITS, _STEP_TOKENS = 8, 8192


def idle_engine(streams: int, context: int) -> Engine:
    decoder: Any = SimpleNamespace(
        device=torch.device("cpu"),
        vocab=_LOGITS,
        adapter_layout=0,
        allocate=lambda capacity: None,
        forward=lambda batch: torch.zeros(len(batch.logit_rows), _LOGITS),
        run=lambda batch: torch.zeros(len(batch.tokens), _LOGITS),
    )
    model = GraphedDecoder(decoder, lambda: lambda step: step)
    blocks = streams * (blocks_for(context) + 1)
    model.allocate(Capacity(blocks, context, streams, _STEP_TOKENS))
    runner = FeedingRunner(model, Sampler(Vocabulary(_LOGITS), draw), {"": 0})
    return Engine(runner, Limits(blocks, streams, _STEP_TOKENS))


def step_milliseconds(streams: int, prompt: int, output: int, longest: int) -> list[float]:
    """Of the steps in which every stream makes a token. The first stream's prompt is the `longest`."""
    engine, rng, times = idle_engine(streams, longest + output), random.Random(0), []
    for seed in range(streams):
        tokens = rng.choices(range(100_000), k=prompt if seed else longest)
        engine.add(seed, TokenRequest(prompt=tokens, max_tokens=output, sampling=Sampling(seed=seed), choices={0: []}))
    while engine.busy:
        start = time.thread_time()
        events: list[Any] = engine.step()
        wire.frame(wire.Stepped(events, engine.stats()))
        if len(events) == streams:
            times.append(1000 * (time.thread_time() - start))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16, 256], help="512 tokens in and 256 out each")
    parser.add_argument("--longest", type=int, default=512, help="tokens in the first stream's prompt")
    options = parser.parse_args()
    torch.set_num_threads(1)
    gc.freeze()  # as the engine's process does
    for streams in options.streams:
        times = step_milliseconds(streams, 512, 256, max(options.longest, 512))
        median, high = statistics.median(times), statistics.quantiles(times, n=100)[-1]
        print(f"{streams} streams: {median:.2f} ms a step (mean {statistics.mean(times):.2f}, p99 {high:.2f})")


if __name__ == "__main__":
    main()
