"""How soon an answer about a picture begins, how fast it goes on, and what that costs another stream."""

import argparse
import base64
import json
import secrets
import statistics
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from io import BytesIO
from itertools import pairwise
from typing import Any

from PIL import Image
from servers import NO_SPECULATION, add_arguments, started

_TOKENS = 96


@dataclass
class Answer:
    began: float
    times: list[float]  # of its chunks
    usage: dict[str, int]

    @property
    def first_token(self) -> float:
        return self.times[0] - self.began

    @property
    def rate(self) -> float:
        return (self.usage["completion_tokens"] - 1) / (self.times[-1] - self.times[0])


def ask(url: str, *parts: dict[str, Any] | str, tokens: int = _TOKENS) -> Answer:
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": tokens, "ignore_eos": True}
    body |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
    answer = Answer(time.perf_counter(), [], {})
    with urllib.request.urlopen(request) as reply:
        for line in reply:
            if line.startswith(b"data: {"):
                chunk = json.loads(line[6:])
                answer.usage = chunk.get("usage") or answer.usage
                if any(choice["delta"].get("content") or choice["finish_reason"] for choice in chunk["choices"]):
                    answer.times.append(time.perf_counter())
    return answer


def unseen(picture: Image.Image) -> dict[str, Any]:
    """With a corner that no server has cached."""
    picture.putpixel((0, 0), tuple(secrets.token_bytes(3)))
    picture.save(file := BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def measure(url: str, picture: Image.Image) -> dict[str, float]:
    first = ask(url, image := unseen(picture), "Describe this picture.")
    second = ask(url, image, "What colours does it have?", tokens=1)
    text = ask(url, f"{secrets.token_hex(2)} Describe this:" + " word" * (first.usage["prompt_tokens"] - 16))
    return {
        "prompt tokens": first.usage["prompt_tokens"],
        "first token, s": first.first_token,
        "second question's first token, s": second.first_token,
        "tokens/s after the picture": first.rate,
        "tokens/s after a text as long": text.rate,
    }


def beside_a_stream(url: str, picture: Image.Image) -> dict[str, float]:
    with ThreadPoolExecutor() as pool:
        stream = pool.submit(ask, url, "Tell a long story.", tokens=600)
        time.sleep(0.3)
        pictured = ask(url, unseen(picture), "Describe this picture.", tokens=1)
    times = stream.result().times
    return {"first token, s": pictured.first_token, "its longest pause, s": max(b - a for a, b in pairwise(times))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", help="a file")
    parser.add_argument("--rounds", type=int, default=3)
    add_arguments(parser)
    options = parser.parse_args()
    picture = Image.open(options.picture).convert("RGB")
    for entrant in options.entrants:
        with started(entrant, NO_SPECULATION) as server:
            figures = {"MB before any picture": server.megabytes() or 0}
            figures["the first picture's first token, s"] = ask(server.url, unseen(picture), "Hi", tokens=1).first_token
            rounds = [measure(server.url, picture) for _ in range(options.rounds)]
            figures |= {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
            figures |= {f"beside a stream: {name}": n for name, n in beside_a_stream(server.url, picture).items()}
            figures["MB after"] = server.megabytes() or 0
        print(server.name, *(f"  {name:<42}{figure:>10.3f}" for name, figure in figures.items()), sep="\n", flush=True)


if __name__ == "__main__":
    main()
