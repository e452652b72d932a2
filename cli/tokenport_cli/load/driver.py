"""Keeps a number of streams busy, and times them."""

import asyncio
import random
import time
from collections import Counter
from contextlib import AbstractAsyncContextManager

from tokenport_cli.load import over_grpc, over_http
from tokenport_cli.load.report import Report, summarize
from tokenport_cli.load.workload import Ask, LoadError, Received, Target, Workload


def run(target: Target, workload: Workload) -> Report:
    """Raise LoadError if the load cannot begin. Requests that fail are in the report."""
    return asyncio.run(_run(target, workload))


def _connect(target: Target, output_tokens: int) -> AbstractAsyncContextManager[Ask]:
    fields = {"max_tokens": output_tokens, "temperature": 1, "ignore_eos": True, **target.extra_body}
    if target.url.startswith("grpc://"):
        return over_grpc.connect(target, fields)
    if target.url.startswith(("http://", "https://")):
        return over_http.connect(target, fields)
    raise LoadError(f"The URL {target.url!r} must begin with http://, https:// or grpc://.")


async def _run(target: Target, workload: Workload) -> Report:
    # Unseeded, so that no run finds another's prompts in a prefix cache. The lowest ids are often control tokens.
    ids = range(workload.vocab_size // 10, workload.vocab_size)
    count = workload.requests or 4 * workload.streams
    prompts = iter([random.Random().choices(ids, k=workload.input_tokens) for _ in range(count)])
    answers: list[tuple[float, Received]] = []
    errors: Counter[str] = Counter()

    async def caller(ask: Ask) -> None:
        for prompt in prompts:
            asked = time.perf_counter()
            try:
                answers.append((asked, await ask(prompt)))
            except LoadError as error:
                errors[str(error)] += 1

    async with _connect(target, workload.output_tokens) as ask:
        started = time.perf_counter()
        await asyncio.gather(*(caller(ask) for _ in range(workload.streams)))
        return summarize(workload.streams, time.perf_counter() - started, answers, errors)
