"""Measure what it costs the engine to run several LoRAs and their base in one batch.

    python benchmarks/adapters.py HuggingFaceTB/SmolLM2-135M-Instruct

The adapters are random, on all projections, and the streams take the base and each adapter in turn. Rounds of the base
alone and of that mixture alternate. The rate counts output tokens, and the time includes the prompts.
"""

import argparse
import json
import random
import statistics
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from engine import positive, run
from limit import Workload
from safetensors.torch import save_file

from tokenport_server.engine.loop import Engine
from tokenport_server.engine.messages import Vocabulary
from tokenport_server.fallback.checkpoint import Checkpoint
from tokenport_server.files.locating import ADAPTER_CONFIG, ADAPTER_WEIGHTS, locate
from tokenport_server.options import EngineOptions
from tokenport_server.startup.start import start_runner
from tokenport_server.weights.lora import Shapes, linear_shapes


def save_random_lora(folder: Path, shapes: Shapes, rank: int) -> None:
    tensors = {}
    for name, (outputs, inputs) in shapes.items():
        tensors[f"base_model.model.{name}.lora_A.weight"] = 0.02 * torch.randn(rank, inputs)
        tensors[f"base_model.model.{name}.lora_B.weight"] = 0.02 * torch.randn(outputs, rank)
    save_file(tensors, folder / ADAPTER_WEIGHTS[0])
    (folder / ADAPTER_CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder or a hub id")
    for name, default in {"adapters": 4, "rank": 16, "streams": 16, "input": 128, "output": 128, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help="default: %(default)s")
    parser.add_argument("--device")
    args = parser.parse_args()

    path = str(locate(args.model))
    checkpoint = Checkpoint(path)
    vocabulary = checkpoint.config.get_text_config().vocab_size
    options = EngineOptions(path=path, device=args.device, max_sequences=args.streams, speculation=False)
    started = start_runner(options, lambda: Vocabulary(vocabulary))
    digests = [""]
    for _ in range(args.adapters):
        with TemporaryDirectory() as folder:
            save_random_lora(Path(folder), linear_shapes(checkpoint.outline), args.rank)
            digests.append(started.adapters.load(folder))
    engine = Engine(started.runner, started.limits)

    rng, work = random.Random(0), Workload(args.streams, args.input, args.output)
    run(engine, Workload(args.streams, 8, 4), vocabulary, rng, digests)  # warms up
    rates = [
        [work.streams * work.output / run(engine, work, vocabulary, rng, mixture) for mixture in ([""], digests)]
        for _ in range(args.rounds)
    ]
    base, mixed = map(statistics.median, zip(*rates, strict=True))
    shares = ", ".join(f"{together / alone:.0%}" for alone, together in rates)
    print(f"{started.info.runner} on {started.info.device}: the base alone makes {base:,.1f} tokens/s")
    print(f"With {args.adapters} adapters: {mixed:,.1f} tokens/s, {mixed / base:.0%} of that (by round: {shares})")


if __name__ == "__main__":
    main()
