"""What speculation gains and loses, through the gateway.

    python benchmarks/speculation.py
    python benchmarks/speculation.py --serve 'HuggingFaceTB/SmolLM2-135M-Instruct --quantize q4' --show
    python benchmarks/speculation.py --serve large.gguf --draft-model small.gguf --only free

One server speculates and one does not, and they take turns on each prompt. A rate counts the time from an answer's
first token to its last, since reading the prompt costs both the same, or with many streams from the first
request to the last token. Figures are medians over the rounds, with ranges.
"""

import argparse
import json
import statistics
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from fleet import SMALL_MODEL
from servers import NO_SPECULATION, Entrant, Server, started

_NOTICE = (
    "The library on Mill Street will close for repairs on Monday, the third of March, and will open again six weeks "
    "later. During that time, books can be returned at the town hall, where a small reading room will be set up on the "
    "ground floor. No fines will be charged for loans that fall due while the building is closed. The children's story "
    "hour moves to the school gymnasium, and the chess club will meet at the bakery across the square. Members who "
    "have reserved a title will get a letter when it is ready."
)
_CODE = """```python
def summarize(orders):
    total = 0
    late = []
    for order in orders:
        if order.status == "cancelled":
            continue
        total += order.price * order.quantity
        if order.shipped is None and order.age_in_days > 14:
            late.append(order.number)
    average = total / len(orders) if orders else 0
    return {"total": total, "average": average, "late": sorted(late)}
```"""
_RENAMED = "```python\ndef summarize(orders):\n    revenue"
_FREE = [("Write a story about a lighthouse keeper.", ""), ("Give me advice for a job interview.", "")]

# Each has its prompts and its temperature. A small model only copies, unless its answer is begun for it with an edit.
_WORKLOADS = {
    "quoting": ([(f"Repeat this text exactly, word for word:\n\n{_NOTICE}", "")], 0),
    "editing prose": ([(f"Put each sentence of this text on its own numbered line.\n\n{_NOTICE}", "1. The")], 0),
    "editing code": ([(f"Rename the variable `total` to `revenue`.\n\n{_CODE}", _RENAMED)], 0),
    "free text, temperature 1": (_FREE, 1),
    "free text, greedy": (_FREE, 0),
    "free text, 16 streams": (_FREE[:1], 1),
}


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: int  # after the first
    seconds: float


def ask(server: Server, prompt: tuple[str, str], temperature: float, seed: int, max_tokens: int) -> Answer:
    """`prompt` is a question, and perhaps the start of its answer."""
    messages = [
        {"role": role, "content": text} for role, text in zip(("user", "assistant"), prompt, strict=True) if text
    ]
    body = {"messages": messages, "continue_final_message": len(messages) > 1, "temperature": temperature, "seed": seed}
    body |= {"max_tokens": max_tokens, "stream": True, "stream_options": {"include_usage": True}}
    url, headers = f"{server.url}/v1/chat/completions", {"Content-Type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)) as response:
        chunks = [(time.perf_counter(), json.loads(line[6:])) for line in response if line.startswith(b"data: {")]
    (end, last), deltas = chunks[-1], [(at, choice["delta"]) for at, chunk in chunks for choice in chunk["choices"]]
    pieces = [(at, delta["content"]) for at, delta in deltas if delta.get("content")]
    return Answer("".join(text for _, text in pieces), last["usage"]["completion_tokens"] - 1, end - pieces[0][0])


def ask_many(server: Server, prompt: tuple[str, str], temperature: float, seed: int, max_tokens: int) -> Answer:
    began = time.perf_counter()
    with ThreadPoolExecutor(16) as threads:
        answers = list(threads.map(lambda n: ask(server, prompt, temperature, 16 * seed + n, max_tokens), range(16)))
    tokens = sum(answer.tokens for answer in answers)
    return Answer("".join(answer.text for answer in answers), tokens, time.perf_counter() - began)


def rate(answers: list[Answer]) -> float:
    return sum(answer.tokens for answer in answers) / sum(answer.seconds for answer in answers)


def spread(values: list[float], digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}–{max(values):.{digits}f})"


def measure(on: Server, off: Server, workload: str, options: argparse.Namespace) -> list[str]:
    prompts, temperature = _WORKLOADS[workload]
    get = ask_many if workload.endswith("streams") else ask
    with_drafts, without, same = [], [], True
    for number in range(options.rounds):
        answers: dict[str, list[Answer]] = {on.name: [], off.name: []}
        for prompt in prompts:
            for server in (on, off)[:: -1 if number % 2 else 1]:
                answers[server.name].append(get(server, prompt, temperature, number, options.max_tokens))
        with_drafts.append(rate(answers[on.name]))
        without.append(rate(answers[off.name]))
        same &= [each.text for each in answers[on.name]] == [each.text for each in answers[off.name]]
    if options.show:
        print(*(f"    {answer.text!r}" for answer in answers[on.name]), sep="\n")
    ratios = [ours / plain for ours, plain in zip(with_drafts, without, strict=True)]
    return [workload, spread(without, 1), spread(with_drafts, 1), spread(ratios, 2), "yes" if same else "no"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--serve", default=SMALL_MODEL, metavar="'MODEL FLAGS'", help="arguments of tokenport serve")
    parser.add_argument("--draft-model", metavar="MODEL", help="for the server that speculates")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the workloads whose names have this")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--show", action="store_true", help="print answers, to see that the model does as it is asked")
    options = parser.parse_args()
    drafting = [f"--draft-model={options.draft_model}"] if options.draft_model else []
    with (
        started(Entrant("on", options.serve, ours=True), *drafting) as on,
        started(Entrant("off", options.serve, ours=True), NO_SPECULATION) as off,
    ):
        for server in on, off:
            ask(server, _FREE[0], 1, 0, 16)  # warms up
        print("| | Off, tokens/s | On, tokens/s | Ratio | Same text |\n|---|---|---|---|---|")
        for workload in (name for name in _WORKLOADS if options.only in name):
            print(f"| {' | '.join(measure(on, off, workload, options))} |", flush=True)


if __name__ == "__main__":
    main()
