"""The share of sampled tokens that aborting updates waste, with and without replies that go on.

scripts/python -m benchmarks.aborts [--replies 640] [--agents 32] [--batch 128]

Agents ask real vLLM for replies whose lengths have a long tail. As in asynchronous training, an
update aborts all calls whenever a batch of replies is complete. The sampled tokens are vLLM's own
count, so they include any that never reached the gateway.
"""

import argparse
import asyncio
import math
import random
import re
import tempfile
from collections import Counter

import httpx

from rollfit.training import AsyncClient
from tests.support import by_heart, servers, tiny_model

_MEDIAN = 40  # tokens
_LONGEST = by_heart.WINDOW - 32


def reply_lengths(count: int) -> list[int]:
    """Log-normal: one reply in twenty is over five times as long as the median."""
    rng = random.Random(0)
    drawn = (rng.lognormvariate(math.log(_MEDIAN), 1) for _ in range(count))
    return [min(math.ceil(length), _LONGEST) for length in drawn]


def sampled_tokens(vllm: str) -> int:
    metrics = servers.fetch(f"{vllm}/metrics")
    return int(
        sum(map(float, re.findall(r"^vllm:generation_tokens_total\S* (\S+)$", metrics, re.M)))
    )


async def play(gateway: str, vllm: str, options: argparse.Namespace, stream: bool) -> Counter[str]:
    """Counts the `updates`, the calls that `failed`, and the tokens `sampled` and `received`."""
    counts: Counter[str] = Counter()
    lengths = reply_lengths(options.replies)
    batches: asyncio.Queue[None] = asyncio.Queue()

    async def ask(length: int) -> bool:
        body = {"messages": [{"role": "user", "content": "Go on."}], "stream": stream}
        body |= {"max_tokens": length, "ignore_eos": True}
        response = await http.post(f"{gateway}/v1/chat/completions", json=body)
        return '"finish_reason":"length"' in response.text

    async def agent() -> None:
        while lengths:
            length = lengths.pop()
            while not await ask(length):  # it asks again after a stream that broke
                counts["failed"] += 1
            counts.update(replies=1, received=length)
            if counts["replies"] % options.batch == 0:
                batches.put_nowait(None)

    async def trainer() -> None:
        for version in range(1, math.ceil(options.replies / options.batch)):
            await batches.get()
            await client.pause(timeout=0)
            (await http.post(f"{vllm}/pause?mode=abort")).raise_for_status()
            await client.pause(timeout=2)  # in place of the time that weights take to load
            (await http.post(f"{vllm}/resume")).raise_for_status()
            await client.resume(version)
            counts["updates"] += 1

    async with httpx.AsyncClient(timeout=None) as http, AsyncClient(gateway) as client:
        await client.resume(0)
        await ask(1)  # the gateway's own probes are no part of the job
        before = sampled_tokens(vllm)
        await asyncio.gather(trainer(), *(agent() for _ in range(options.agents)))
        counts["sampled"] = sampled_tokens(vllm) - before
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replies", type=int, default=640)
    parser.add_argument("--agents", type=int, default=32)
    parser.add_argument("--batch", type=int, default=128)
    options = parser.parse_args()
    print("| Aborted replies | Calls | Updates | Failed calls | Sampled tokens | Wasted |")
    print("|---|---|---|---|---|---|")
    weights = by_heart.trained() / "seed-0"
    for name, flags in {"Start again": (), "Go on": servers.MIDDLEWARE}.items():
        with servers.start_vllm(by_heart.WINDOW, *flags, model=weights, env=tiny_model.ENV) as vllm:
            for kind in ("Plain", "Streamed"):
                with (
                    tempfile.TemporaryDirectory() as folder,
                    servers.rollfit(vllm.url, f"{folder}/s.db") as gateway,
                ):
                    counts = asyncio.run(play(gateway.url, vllm.url, options, kind == "Streamed"))
                wasted = 1 - counts["received"] / counts["sampled"]
                figures = f"{counts['updates']} | {counts['failed']} | {counts['sampled']:,}"
                print(f"| {name} | {kind} | {figures} | {wasted:.2%} |", flush=True)


if __name__ == "__main__":
    main()
