"""Run the GPU's tests and benchmarks, with random weights and no network, and hold the figures against their aims.

    python benchmarks/gpu.py

The default models have the shapes of Llama-3.1-8B, Qwen3-30B-A3B and Qwen3.5-9B, and need 80 GB on the GPU. The tests
come first. Each part has a process and a time limit of its own, so that a part which fails or hangs costs only its own
figures, and each result is written as it comes. The exit status is 1 unless every part ran and every aim is met.
"""

import argparse
import multiprocessing
import os
import shlex
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import engine
import psutil
import torch
from limit import Workload, least_seconds, measure_rates, read_shape
from transformers import AutoConfig, AutoModelForCausalLM

from tokenport_server.options import EngineOptions, Rounding

_ROOT = Path(__file__).parents[1]
_ROUNDS = 2

Figures = dict[tuple[str, Workload], float]  # tokens a second, by what made them


@dataclass(frozen=True)
class Setup:
    model: str
    device: str
    shrink: int
    streams: int = 256
    prefix: str = ""  # of its figures' names

    @property
    def workloads(self) -> list[Workload]:
        """One stream, and many."""
        sizes = (1, 128, 128), (self.streams, 512, 256)
        return [Workload(*(-(-n // self.shrink) for n in each)) for each in sizes]

    @property
    def context(self) -> int:
        return max(work.input + work.output for work in self.workloads)


def _tests() -> Figures:
    """Their time goes to compiling kernels, which several processes do side by side."""
    command = [sys.executable, "-m", "pytest", "tests/gpu", "-q", "--tb=short", "-p", "no:cacheprovider"]
    command += ["--numprocesses=auto", "--maxprocesses=12"] if find_spec("xdist") else []
    subprocess.run(command, cwd=_ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=sys.stderr, check=True)
    return {}


def _limits(*setups: Setup) -> Figures:
    device = setups[0].device
    rates, figures = measure_rates(torch.device(device), 8192 // setups[0].shrink), {}
    print(f"{torch.cuda.get_device_name() if device == 'cuda' else device}, torch {torch.__version__}: {rates}")
    for setup in setups:
        shape = read_shape(setup.model)
        for work in setup.workloads:
            figures[f"{setup.prefix}limit", work] = work.streams * work.output / least_seconds(shape, work, rates)
    return figures


def _engine(setup: Setup, quantize: Rounding | None, workloads: list[Workload], repeatable: bool = False) -> Figures:
    options = EngineOptions(
        path=setup.model,
        device=setup.device,
        dtype="bfloat16",
        quantize=quantize,
        context_length=setup.context,
        max_sequences=workloads[-1].streams,
        random_weights=True,
        speculation=False,
        repeatable=repeatable,
    )
    info, rates = engine.measure(options, workloads, _ROUNDS)
    if info.runner != "fused":
        raise RuntimeError(f"The model fell back to the {info.runner} runner.")
    name = setup.prefix + ("repeatable" if repeatable else quantize or "bfloat16")
    return {(name, work): statistics.median(each) for work, each in zip(workloads, rates, strict=True)}


def _served(setup: Setup) -> Figures:
    # Imported here, so that a machine without gRPC or the gateway's libraries loses only this part.
    from aiohttp.test_utils import unused_port
    from servers import NO_SPECULATION, Entrant, started
    from serving import served_rate

    grpc_port = unused_port()
    command = [sys.executable, str(_ROOT / "benchmarks/gpu_server.py"), setup.model, NO_SPECULATION, "--dtype=bfloat16"]
    command += [f"--device={setup.device}", "--port={port}", f"--grpc-port={grpc_port}"]
    command += [f"--context-length={setup.context}", f"--max-sequences={setup.workloads[-1].streams}"]
    vocabulary, figures = read_shape(setup.model).vocabulary, {}
    with started(Entrant("tokenport", shlex.join(command), ours=False)) as server:
        for work in setup.workloads:
            served_rate(server.url, replace(work, output=2), vocabulary)  # warms up
            for name, url in (("gRPC", f"grpc://127.0.0.1:{grpc_port}"), ("gateway", server.url)):
                figures[name, work] = served_rate(url, work, vocabulary)
    return figures


def _transformers(setup: Setup) -> Figures:
    with torch.device(setup.device):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(setup.model), dtype=torch.bfloat16).eval()
    model.generation_config.update(do_sample=True, top_k=0, eos_token_id=None, pad_token_id=0)

    def rate(work: Workload) -> float:
        prompts = torch.randint(model.config.vocab_size, (work.streams, work.input), device=setup.device)
        start = time.perf_counter()
        ids = model.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=work.output).cpu()
        return ids[:, work.input :].numel() / (time.perf_counter() - start)

    rate(Workload(2, 8, 4))  # warms up
    return {("generate", work): rate(work) for work in setup.workloads}


def _apart(part: Callable[[], Figures], seconds: float) -> Figures | str:
    """The part's figures, or why there are none. A process of its own also gives all of the GPU's memory back."""
    if seconds <= 0:
        return "No time was left for it."
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(part).result(seconds)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            for child in multiprocessing.active_children():
                with suppress(psutil.NoSuchProcess):
                    worker = psutil.Process(child.pid)
                    for process in (*worker.children(recursive=True), worker):
                        process.kill()
            return "It was stopped at its time limit." if isinstance(error, TimeoutError) else str(error)[-1000:]


def table(figures: Figures, dense: Setup, *others: Setup) -> tuple[str, bool]:
    """Markdown, and whether every aim is met. The repeatable kernels' aim is what would make them the default."""
    one, many = dense.workloads
    aims = [
        ("bfloat16", one, "limit", 0.85),
        ("bfloat16", many, "limit", 0.75),
        ("fp8", many, "bfloat16", 1.4),
        ("q4", one, "bfloat16", 2.0),
        *((f"{each.prefix}bfloat16", work, f"{each.prefix}limit", 0.6) for each in others for work in each.workloads),
        *(("repeatable", work, "bfloat16", 0.9) for work in (one, many)),
        *((name, work, "bfloat16", 0.95) for name in ("gRPC", "gateway") for work in (one, many)),
        *(("bfloat16", work, "generate", 1.0) for work in (one, many)),
    ]
    lines = [["", "Streams", "Tokens/s", "Against", "Tokens/s", "Ratio", "Aim", ""], ["---"] * 8]
    for name, work, against, aim in aims:
        ours, theirs = rates = figures.get((name, work), 0), figures.get((against, work), 0)
        ratio = ours / theirs if theirs else 0
        shown = [f"{rate:,.1f}" if rate else "" for rate in rates]
        verdict = "met" if ratio >= aim else "missed" if ratio else "not measured"
        lines.append(
            [name, str(work), shown[0], against, shown[1], f"{ratio:.2f}" if ratio else "", f"{aim:g}", verdict]
        )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines), all(line[-1] == "met" for line in lines[2:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default=str(_ROOT / "benchmarks/configs/llama-3.1-8b"), help="a folder with a config.json")
    add("--mixture", default=str(_ROOT / "benchmarks/configs/qwen3-30b-a3b"), help="the same, with experts")
    add("--hybrid", default=str(_ROOT / "benchmarks/configs/qwen3.5-9b"), help="the same, with delta nets")
    add("--results", type=Path, metavar="FILE", help="rewritten after each part, with all that is known so far")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="a CPU only rehearses: its figures mean nothing")
    add("--shrink", type=engine.positive, default=1, help="divide the streams and their tokens by this")
    add("--seconds", type=engine.positive, default=570, help="for all the parts together")
    add("--only", nargs="+", metavar="PART", help="such as tests, limit, bfloat16, mixture or served")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch sees no CUDA GPU.")
    setup = Setup(options.model, options.device, options.shrink)
    mixture = Setup(options.mixture, options.device, options.shrink, streams=64, prefix="mixture ")
    hybrid = Setup(options.hybrid, options.device, options.shrink, streams=64, prefix="hybrid ")
    one, many = setup.workloads
    parts: dict[str, Callable[[], Figures]] = {
        "tests": _tests,
        "limit": partial(_limits, setup, mixture, hybrid),
        "bfloat16": partial(_engine, setup, None, [one, many]),
        "mixture": partial(_engine, mixture, None, mixture.workloads),
        "hybrid": partial(_engine, hybrid, None, hybrid.workloads),
        "fp8": partial(_engine, setup, "fp8", [many]),
        "q4": partial(_engine, setup, "q4", [one]),
        "repeatable": partial(_engine, setup, None, [one, many], repeatable=True),
        "served": partial(_served, setup),
        "generate": partial(_transformers, setup),
    }
    if unknown := set(options.only or ()) - set(parts):
        parser.error(f"there is no part called {unknown.pop()!r}; there are {', '.join(parts)}")

    os.environ |= {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    figures: Figures = {}
    failed, log, deadline = [], [], time.monotonic() + options.seconds
    for name in options.only or parts:
        began = time.monotonic()
        found = _apart(parts[name], min(options.seconds / (1 if options.only else 3), deadline - began))
        if isinstance(found, str):
            failed.append(name)
            outcome, said = "failed", found
        else:
            figures |= found
            rates = (f"{what}, {work}: {rate:,.1f} tokens/s" for (what, work), rate in found.items())
            outcome, said = "ended", "; ".join(rates)
        log.append(f"{name} {outcome} after {time.monotonic() - began:.0f} s. {said}")
        print(log[-1], file=sys.stderr, flush=True)
        if options.results:
            so_far, _ = table(figures, setup, mixture, hybrid)
            options.results.write_text("\n\n".join([*log, so_far]) + "\n", encoding="utf-8")
    text, met = table(figures, setup, mixture, hybrid)
    print(text)
    sys.exit(f"These parts failed: {', '.join(failed)}." if failed else not met)


if __name__ == "__main__":
    main()
