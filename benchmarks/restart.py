"""What --kv-cache-dir gives after a restart, and what it costs generation.

    python benchmarks/restart.py

A server with an API key answers a long prompt and is killed, and another answers it again. Then one engine in this
process generates with and without the folder in turns, so that both meet the same weights and the same machine.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
import urllib.request

from fleet import SMALL_MODEL
from servers import Entrant, Server, started

from tokenport_server.engine.loop import Engine
from tokenport_server.engine.messages import TokenRequest, Vocabulary
from tokenport_server.files.locating import locate
from tokenport_server.options import EngineOptions
from tokenport_server.startup.start import start_runner

_KEY = "benchmark"
_VOCAB = 30_000


def _answer(server: Server, prompt: list[int]) -> tuple[float, str, int]:
    """Its seconds, its text and its cached tokens."""
    body = json.dumps({"prompt": prompt, "max_tokens": 8, "seed": 1, "ignore_eos": True}).encode()
    headers = {"Authorization": f"Bearer {_KEY}", "Content-Type": "application/json"}
    began = time.perf_counter()
    with urllib.request.urlopen(urllib.request.Request(f"{server.url}/v1/completions", body, headers)) as response:
        reply = json.load(response)
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return time.perf_counter() - began, reply["choices"][0]["text"], cached


def restart(model: str, folder: str, tokens: int) -> None:
    prompt, answers = random.Random(0).choices(range(100, _VOCAB), k=tokens), []
    for _ in range(2):
        with started(Entrant("tokenport", model, ours=True), f"--kv-cache-dir={folder}", f"--api-key={_KEY}") as server:
            answers.append(_answer(server, prompt))
            time.sleep(1)
            for process in server.family():
                process.kill()
    (cold, text, _), (warm, again, cached) = answers
    print(f"{tokens:,} tokens: {cold:.2f} s, and {warm:.2f} s after a restart: {cold / warm:.1f} times as fast")
    print(f"{cached:,} tokens were cached, and the answer is {'the same' if again == text else 'ANOTHER'}")


def generation(model: str, folder: str, streams: int, rounds: int) -> None:
    options = EngineOptions(path=str(locate(model)), kv_cache_dir=folder, speculation=False)
    loaded, rng, ratios = start_runner(options, lambda: Vocabulary(_VOCAB)), random.Random(streams), []

    def seconds(with_folder: bool) -> float:
        """Until every block is written."""
        engine = Engine(loaded.runner, loaded.limits, tiers=loaded.tiers if with_folder else None)
        for number in range(streams):
            engine.add(number, TokenRequest(prompt=rng.choices(range(_VOCAB), k=33), max_tokens=33, choices={0: []}))
        began = time.perf_counter()
        while engine.busy:
            engine.step()
        return time.perf_counter() - began

    seconds(with_folder=True)
    for number in range(rounds):
        times = {each: seconds(each) for each in ((True, False) if number % 2 else (False, True))}
        ratios.append(times[False] / times[True])
    low, median, high = statistics.quantiles(ratios)
    print(f"{streams} streams: {median:.1%} of the rate without the folder (quartiles {low:.1%} and {high:.1%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=SMALL_MODEL)
    parser.add_argument("--tokens", type=int, default=3000, help="in the prompt")
    parser.add_argument("--streams", type=int, default=8, help="each makes 33 tokens in a round")
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        restart(options.model, folder, options.tokens)
        generation(options.model, folder, options.streams, options.rounds)


if __name__ == "__main__":
    main()
