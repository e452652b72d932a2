"""Time embeddings, reranking, prompt logprobs, schemas and LoRA beside llama.cpp, on a small and a large input.

    python benchmarks/features.py embeddings --serve sentence-transformers/all-MiniLM-L6-v2 \\
      --peer 'llama.cpp=llama-server -m minilm-f32.gguf --embeddings -t 2 --port {port}'
    python benchmarks/features.py --write-loras FOLDER
    python benchmarks/features.py logprobs schemas lora --serve 'MODEL --adapter 0=FOLDER/0 ... --adapter 3=FOLDER/3' \\
      --peer 'llama.cpp=llama-server -m model.gguf --lora 0.gguf,1.gguf,2.gguf,3.gguf --port {port}'

The servers stay up and take turns, and get the same fresh passages of Python's manual. The time is that of whole
replies. llama-server cannot score a prompt, so it only reads it, which is less work. The last lines show whether the
servers did the same work: their token counts, and how far their numbers are apart.
"""

import argparse
import json
import random
import re
import statistics
import sys
import time
import urllib.request
from base64 import b64decode
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from fleet import SMALL_MODEL
from results import Table
from servers import NO_SPECULATION, add_arguments, in_groups, settle, started

Json = dict[str, Any]
Calls = list[tuple[str, Json]]  # paths and bodies, which are sent at once

_LORAS, _RANK = 4, 16
# Fewer than 150 of these in a row fit an embedding model's 256 tokens.
_WORDS = [word for word in " ".join(topics.values()).split() if re.fullmatch("[A-Za-z][a-z]*", word)]


def _text(rng: random.Random, words: int) -> str:
    """Its first word is a number, so that no server has its prefix."""
    first = rng.randrange(len(_WORDS) - words)
    return " ".join([str(rng.randrange(1000)), *_WORDS[first : first + words - 1]])


def _texts(rng: random.Random, count: int, words: int) -> list[str]:
    return [_text(rng, rng.randrange(words // 2, words)) for _ in range(count)]


def _embed(count: int, words: int, rng: random.Random, ours: bool) -> Calls:
    return [("embeddings", {"input": _texts(rng, count, words), "encoding_format": "base64"})]


def _rerank(count: int, words: int, rng: random.Random, ours: bool) -> Calls:
    return [("rerank", {"query": _text(rng, 8), "documents": _texts(rng, count, words)})]


def _completion(rng: random.Random, words: int, tokens: int, ours: bool, lora: int = _LORAS) -> Json:
    """The LoRA after the last is the base."""
    body = {"prompt": _text(rng, words), "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    if ours:
        return body | ({"model": str(lora)} if lora < _LORAS else {})
    return body | {"lora": [{"id": lora % _LORAS, "scale": int(lora < _LORAS)}]}


def _score(words: int, rng: random.Random, ours: bool) -> Calls:
    return [("completions", _completion(rng, words, 1, ours) | {"logprobs": 5, "echo": ours})]


def _constrain(streams: int, new: bool, rng: random.Random, ours: bool) -> Calls:
    """The array is too long to end, so every answer has all its tokens."""
    fields = {
        "name": {"type": "string", "maxLength": 40},
        f"age{rng.randrange(10**9) if new else ''}": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["admin", "user"]},
        "bio": {"type": "string"},
    }
    person = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    schema = {"type": "array", "minItems": 50, "items": person}
    shape: Json = {"response_format": {"type": "json_schema", "json_schema": {"name": "people", "schema": schema}}}
    shape = shape if ours else {"json_schema": schema}
    return [("completions", _completion(rng, 16, 32, ours) | shape) for _ in range(streams)]


def _adapt(streams: int, rng: random.Random, ours: bool) -> Calls:
    return [("completions", _completion(rng, 32, 32, ours, number % (_LORAS + 1))) for number in range(streams)]


# Each workload's title, its calls, and how many times a round repeats it.
_FEATURES: dict[str, list[tuple[str, Callable[[random.Random, bool], Calls], int]]] = {
    "embeddings": [("1 short text", partial(_embed, 1, 12), 30), ("64 passages", partial(_embed, 64, 150), 1)],
    "reranking": [("4 short texts", partial(_rerank, 4, 24), 15), ("64 passages", partial(_rerank, 64, 150), 1)],
    "logprobs": [("32 words", partial(_score, 32), 5), ("1,000 words", partial(_score, 1000), 1)],
    "schemas": [("1 stream, new", partial(_constrain, 1, True), 2), ("16 streams", partial(_constrain, 16, False), 1)],
    "lora": [("1 stream", partial(_adapt, 1), 1), ("16 streams", partial(_adapt, 16), 1)],
}


def _post(url: str, call: tuple[str, Json]) -> bytes:
    headers = {"Content-Type": "application/json"}
    try:
        with urllib.request.urlopen(
            urllib.request.Request(f"{url}/v1/{call[0]}", json.dumps(call[1]).encode(), headers)
        ) as reply:
            return reply.read()
    except urllib.error.HTTPError as error:
        sys.exit(f"{url} refused /v1/{call[0]}: {error.read().decode()}")


def _timed(url: str, calls: Calls) -> tuple[float, list[Json]]:
    with ThreadPoolExecutor(len(calls)) as pool:
        began = time.perf_counter()
        replies = list((pool.map if len(calls) > 1 else map)(partial(_post, url), calls))
        return 1000 * (time.perf_counter() - began), [json.loads(reply) for reply in replies]


def _numbers(reply: Json) -> list[float]:
    """Its vectors, its scores, or the likeliest logprobs of its last token."""
    if "data" in reply:
        return np.frombuffer(b"".join(b64decode(each["embedding"]) for each in reply["data"]), np.float32).tolist()
    if "results" in reply:
        return [each["relevance_score"] for each in sorted(reply["results"], key=lambda each: each["index"])]
    if not (logprobs := reply["choices"][0]["logprobs"]):
        return []
    if "content" in logprobs:
        return [each["logprob"] for each in logprobs["content"][-1]["top_logprobs"]]
    return sorted(logprobs["top_logprobs"][-1].values(), reverse=True)[:5]


def _likeness(ours: list[Json], theirs: list[Json]) -> str:
    counts = [sum(reply["usage"]["total_tokens"] for reply in replies) for replies in (ours, theirs)]
    a, b = (np.concatenate([_numbers(reply) for reply in replies]) for replies in (ours, theirs))
    if len(a):
        return f"{counts} tokens; a mean gap of {abs(a - b).mean():.2g}; a correlation of {np.corrcoef(a, b)[0, 1]:.4f}"
    texts = [["".join(reply["choices"][0]["text"].split())[:9] for reply in replies] for replies in (ours, theirs)]
    return f"{counts} tokens; {sum(map(str.__eq__, *texts))} of {len(ours)} answers begin alike"


def _write_loras(folder: Path) -> None:
    """Random ones for the small model, on all its projections."""
    import peft
    import transformers

    config = peft.LoraConfig(r=_RANK, lora_alpha=_RANK // 4, target_modules="all-linear", init_lora_weights=False)
    for number in range(_LORAS):
        transformers.set_seed(number)
        model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(SMALL_MODEL), config)
        model.save_pretrained(str(folder / str(number)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("features", nargs="*", help=f"any of {', '.join(_FEATURES)} that the servers have")
    add_arguments(parser)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--write-loras", type=Path, metavar="FOLDER", help=f"for {SMALL_MODEL}, and measure nothing")
    options = parser.parse_args()
    if options.write_loras:
        return _write_loras(options.write_loras)
    if not options.features or set(options.features) - set(_FEATURES) or options.rounds < 1:
        parser.error(f"it takes at least one round, and some of {', '.join(_FEATURES)}")

    entrants = [entrant for group in in_groups(options.entrants) for entrant in group]
    table, notes = Table({entrant.name: entrant.how for entrant in entrants}), []
    with ExitStack() as stack:
        servers = [(stack.enter_context(started(entrant, NO_SPECULATION)), entrant.ours) for entrant in entrants]
        for feature in options.features:
            for size, make_calls, repeats in _FEATURES[feature]:
                row, seed = table.row(None, f"{feature}: {size}", "ms"), random.random()
                replies: dict[str, list[Json]] = {server.name: [] for server, _ in servers}
                for number in range(options.rounds + 1):  # the first warms up
                    for server, ours in servers[:: -1 if number % 2 else 1]:
                        settle([each for each, _ in servers])
                        rng = random.Random(seed + number)
                        runs = [_timed(server.url, make_calls(rng, ours)) for _ in range(repeats)]
                        replies[server.name] += [reply for _, some in runs for reply in some]
                        if number:
                            row.rounds.setdefault(server.name, []).append(statistics.median(ms for ms, _ in runs))
                first, *others = replies
                notes += [f"{row.workload}, {name}: {_likeness(replies[first], replies[name])}" for name in others]
    print(table.markdown(), "", *notes, sep="\n")


if __name__ == "__main__":
    main()
