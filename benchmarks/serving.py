"""How much of a GPU engine's rate gets through gRPC and the gateway. It needs no GPU.

    python benchmarks/serving.py

The model is a stand-in that sleeps for as long as Llama-3.1-8B would take at an H200's limit. No real model is that
fast, so this is the hardest case for all that is above it, which is real.
"""

import argparse
import gc
import os
import random
import shlex
import statistics
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import engine
from limit import Workload, read_shape
from paced.paced_runner import LIMITS, Pace, PacedRunner
from servers import Entrant, started

from tokenport_cli import load
from tokenport_server.engine.loop import Engine

_HERE = Path(__file__).resolve().parent
_MODEL = str(_HERE / "configs/llama-3.1-8b")
_WORKLOADS = Workload(1, 128, 128), Workload(256, 512, 256), Workload(256, 16, 512)


def served_rate(url: str, work: Workload, vocabulary: int) -> float:
    gc.freeze()  # or the callers would all pause while a full collection walks torch and transformers
    report = load.run(load.Target(url), load.Workload(work.streams, work.streams, work.input, work.output, vocabulary))
    if report.output_tokens != work.streams * work.output:
        raise RuntimeError(f"{url} made {report.output_tokens:,} tokens for {work}: {report.errors}")
    return report.tokens_per_second


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bandwidth", type=float, default=4.28e12, help="bytes a second")
    parser.add_argument("--flops", type=float, default=679e12, help="a second")
    parser.add_argument("--rounds", type=engine.positive, default=5)
    options, shape = parser.parse_args(), read_shape(_MODEL)
    weights, kv = (2 * values / options.bandwidth for values in (shape.body + shape.head, shape.kv))
    pace = Pace(weights, kv, 2 * shape.body / options.flops)
    os.environ.update(PYTHONPATH=str(_HERE / "paced"), PACE=" ".join(map(str, pace)))
    alone, rng = Engine(PacedRunner(pace), LIMITS), random.Random(0)
    with started(Entrant("tokenport", shlex.quote(_MODEL), ours=True), "--random-weights") as server:
        urls = {"gRPC": f"grpc://{server.grpc_address}", "gateway": server.url}
        for work in _WORKLOADS:
            served_rate(server.url, replace(work, output=2), shape.vocabulary)  # warms up
            rates, shares = [], defaultdict(list)
            for _ in range(options.rounds):
                rates.append(work.streams * work.output / engine.run(alone, work, shape.vocabulary, rng))
                for name, url in urls.items():
                    shares[name].append(served_rate(url, work, shape.vocabulary) / rates[-1])
            print(f"{work}: the engine alone makes {statistics.median(rates):,.0f} tokens/s")
            for name, each in shares.items():
                print(f"  {name}: {statistics.median(each):.1%} ({min(each):.1%} to {max(each):.1%})")


if __name__ == "__main__":
    main()
