"""The process that `trial` starts. It answers each line with a verdict, unless it dies or runs out of time."""

import json
import os
import re
import sys
import threading
import time
from functools import lru_cache
from typing import Any

from llguidance import LLTokenizer

from tokenport_server.engine.constraint import grammar_tokenizer, new_matcher
from tokenport_server.engine.messages import CONTROL

Verdict = tuple[int | None, str]

_SECONDS = 0.35  # of processor time, so that a busy machine refuses nothing that an idle one takes
_SECONDS_A_PART, _MOST_SECONDS = 0.004, 3  # an agent may offer hundreds of tools, each with a schema
_STACK_BYTES = 1 << 20  # less than the engine's compiling thread has on any system


def _problem(tokenizer: LLTokenizer, grammars: list[object]) -> str:
    matcher = new_matcher(tokenizer, json.dumps({"grammars": grammars}))
    error = re.split(r"\n *\d+ \| |\n<|; following special|\. Enable '", matcher.get_error())[0]
    return "no answer satisfies it." if error.startswith("NoExtension") else " ".join(error.split())[:400]


def _judge(tokenizer: LLTokenizer, grammars: list[Any], verdicts: list[Verdict]) -> None:
    verdict: Verdict = (None, _problem(tokenizer, grammars))
    if verdict[1]:
        alone = ({"lark_grammar": f'%llguidance {{"no_forcing": true}}\nstart: @{g["name"]}'} for g in grammars[1:])
        problems = (_problem(tokenizer, list(pair)) for pair in zip(alone, grammars[1:], strict=True))
        verdict = next(((part, problem) for part, problem in enumerate(problems) if problem), verdict)
    verdicts.append(verdict)


@lru_cache(maxsize=1)
def _tokenizer(control_tokens: tuple[str, ...], size: int) -> LLTokenizer:
    """The model's own tokens are slow to load. Single bytes do as well, with the control tokens by name."""
    pieces = [bytes([byte]) for byte in range(256)] + [CONTROL + name.encode() for name in control_tokens]
    return grammar_tokenizer(pieces + [b""] * (size - len(pieces)))


def _main() -> None:
    print("started", flush=True)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a panic's message may quote a caller's grammar
    threading.stack_size(_STACK_BYTES)
    for line in sys.stdin.buffer:
        grammar, control_tokens, size = json.loads(line)
        tokenizer, grammars = _tokenizer(tuple(control_tokens), size), json.loads(grammar)["grammars"]
        verdicts: list[Verdict] = []
        judge = threading.Thread(target=_judge, args=(tokenizer, grammars, verdicts))
        deadline = time.process_time() + min(_SECONDS + _SECONDS_A_PART * len(grammars), _MOST_SECONDS)
        judge.start()
        while judge.is_alive() and time.process_time() < deadline:
            judge.join(0.01)
        if judge.is_alive() or not verdicts:
            os._exit(0)  # the thread cannot be stopped
        print(json.dumps(verdicts[0]), flush=True)


if __name__ == "__main__":
    _main()
