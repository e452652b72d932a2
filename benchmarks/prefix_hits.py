"""Prefix hits on multi-turn chats: two replicas behind two gateways, against one replica.

    python benchmarks/prefix_hits.py

Exits with 1 if the two replicas' share of cached prompt tokens is more than 10% below the one's.
"""

import argparse
import asyncio
import random
import sys

import aiohttp
from fleet import SMALL_MODEL, Fleet

_WORDS = ("harbour", "tide", "lantern", "rope", "gull", "anchor", "fog", "sail", "chart", "reef", "keel", "storm")


async def hit_rate(urls: list[str], options: argparse.Namespace, run: int) -> float:
    """Each turn goes to any gateway. Runs have different texts, so that none finds another's prefixes."""
    usages, places = [], asyncio.Semaphore(options.concurrency)

    async def chat(session: aiohttp.ClientSession, number: int) -> None:
        draw = random.Random(f"{run} {number}")
        messages = [{"role": "system", "content": f"{run}: You help sailors."}]
        async with places:
            for _ in range(options.turns):
                messages.append({"role": "user", "content": " ".join(draw.choices(_WORDS, k=40))})
                body = {"messages": messages, "max_tokens": 12, "temperature": 0}
                async with session.post(f"{draw.choice(urls)}/v1/chat/completions", json=body) as response:
                    reply = await response.json()
                messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
                usages.append(reply["usage"])

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await asyncio.gather(*(chat(session, number) for number in range(options.chats)))
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    return cached / sum(usage["prompt_tokens"] for usage in usages)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--chats", type=int, default=24)
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--concurrency", type=int, default=12)
    options = parser.parse_args()
    with Fleet() as fleet:
        replicas = fleet.replicas(2, options.model, "--threads=1")
        addresses = [replica.address for replica in replicas]
        two = asyncio.run(hit_rate([fleet.gateway(addresses).url for _ in range(2)], options, run=2))
        shares = [round(replica.metric("tokenport_prompt_tokens_total")) for replica in replicas]
        one = asyncio.run(hit_rate([fleet.gateway(addresses[:1]).url], options, run=1))
    print(f"One replica:  {one:.1%} of prompt tokens were cached")
    print(
        f"Two replicas: {two:.1%}, which is {two / one:.1%} of that; they read {shares[0]:,} and {shares[1]:,} tokens"
    )
    sys.exit(two < 0.9 * one)


if __name__ == "__main__":
    main()
