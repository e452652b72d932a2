"""Measure the engine alone: no tokenizer, gRPC or HTTP.

    python benchmarks/engine.py HuggingFaceTB/SmolLM2-135M-Instruct
    python benchmarks/engine.py benchmarks/configs/llama-3.1-8b --random-weights --streams 256 --input 512 --output 256

The rate counts output tokens, and the time includes the prompts. There is no speculation.
"""

import argparse
import random
import statistics
import time
from collections.abc import Sequence
from typing import get_args

from limit import Workload, read_shape

from tokenport_server.engine.loop import Engine
from tokenport_server.engine.messages import Sampling, TokenMade, TokenRequest, Vocabulary
from tokenport_server.errors import StartupError
from tokenport_server.files.locating import locate
from tokenport_server.options import EngineInfo, EngineOptions, Rounding, RunnerName
from tokenport_server.startup.start import start_runner


def run(engine: Engine, work: Workload, vocabulary: int, rng: random.Random, adapters: Sequence[str] = ("",)) -> float:
    """Seconds for all streams. Prompts are fresh, so that none hits the prefix cache."""
    for stream in range(work.streams):
        prompt = rng.choices(range(vocabulary), k=work.input)
        sampling = Sampling(seed=rng.getrandbits(63))
        adapter = adapters[stream % len(adapters)]
        engine.add(
            stream,
            TokenRequest(prompt=prompt, max_tokens=work.output, sampling=sampling, choices={0: []}, adapter=adapter),
        )
    start = time.perf_counter()
    while engine.busy:
        for _, event in engine.step():
            if isinstance(event, TokenMade) and event.error:
                raise RuntimeError(event.error)
    return time.perf_counter() - start


def measure(options: EngineOptions, workloads: Sequence[Workload], rounds: int) -> tuple[EngineInfo, list[list[float]]]:
    """Each workload's tokens a second in each round."""
    vocabulary = read_shape(options.path).vocabulary
    started = start_runner(options, lambda: Vocabulary(vocabulary))
    info = started.info
    if (longest := max(work.input + work.output for work in workloads)) > info.context_length:
        raise StartupError(f"A stream has {longest:,} tokens; the context holds {info.context_length:,}.")
    engine = Engine(started.runner, started.limits)
    rng, rates = random.Random(0), []
    for work in workloads:
        run(engine, Workload(work.streams, work.input, min(work.output, 4)), vocabulary, rng)  # warms up
        rates.append([work.streams * work.output / run(engine, work, vocabulary, rng) for _ in range(rounds)])
    return info, rates


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder or a hub id")
    parser.add_argument("--random-weights", action="store_true", help="the folder needs only a config.json")
    parser.add_argument("--streams", type=positive, nargs="+", default=[1, 16], help="one workload for each")
    parser.add_argument("--input", type=positive, default=128, help="tokens in each prompt")
    parser.add_argument("--output", type=positive, default=128, help="tokens in each answer")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--device")
    parser.add_argument("--dtype")
    parser.add_argument("--quantize", choices=get_args(Rounding))
    parser.add_argument("--runner", choices=get_args(RunnerName))
    parser.add_argument("--context-length", type=positive)
    parser.add_argument("--step-tokens", type=positive)
    parser.add_argument("--threads", type=positive)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    path = str(locate(args.model, need="config" if args.random_weights else "everything"))
    options = EngineOptions(
        path=path,
        device=args.device,
        dtype=args.dtype,
        quantize=args.quantize,
        context_length=args.context_length,
        max_sequences=max(args.streams),
        step_tokens=args.step_tokens,
        threads=args.threads,
        runner=args.runner,
        random_weights=args.random_weights,
        speculation=False,
    )
    workloads = [Workload(streams, args.input, args.output) for streams in args.streams]
    info, rates = measure(options, workloads, args.rounds)
    print(f"{info.runner} on {info.device} in {info.quantization or info.dtype}")
    for work, rounds in zip(workloads, rates, strict=True):
        print(f"{work}: {statistics.median(rounds):,.1f} tokens/s ({min(rounds):,.1f} to {max(rounds):,.1f})")


if __name__ == "__main__":
    try:
        main()
    except StartupError as error:
        raise SystemExit(str(error)) from None
