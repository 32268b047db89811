"""How three ways of cutting a long rollout treat real vLLM's prefix cache.

scripts/python -m benchmarks.prefix_cache [--window 1024] [--turns 72]
"""

import argparse
import inspect
import random
import re
import tempfile
import uuid
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

from rollfit.fitting.budget import default_min_reply
from tests.support import servers

Messages = list[dict[str, Any]]
_AROUND = 15  # tokens of a turn that are not its tool result


def rollout(turns: int, turn_tokens: int, size: Callable[[str], int]) -> Iterator[Messages]:
    """Each turn's history. Results are real prose, and vary by a third around their mean."""
    rng = random.Random(0)
    words = iter(" ".join(inspect.getdoc(v) or "" for v in vars(argparse).values()).split() * 99)
    messages: Messages = [
        {"role": "system", "content": "You read files."},
        {"role": "user", "content": "Summarise the manual."},
    ]
    for turn in range(turns):
        yield messages
        page, wanted = "", (turn_tokens - _AROUND) * rng.uniform(2 / 3, 4 / 3)
        while size(page) < wanted:
            page += f" {next(words)}"
        call = {
            "id": f"c{turn}",
            "type": "function",
            "function": {"name": "next", "arguments": "{}"},
        }
        messages = [
            *messages,
            {"role": "assistant", "content": f"Page {turn}", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": f"c{turn}", "content": page},
        ]


def sliding(messages: Messages, most: int, count: Callable[[Messages], int]) -> Messages:
    """Remove just enough of the oldest exchanges."""
    while count(messages) > most:
        messages = messages[:2] + messages[4:]
    return messages


def extending(prompts: list[list[int]]) -> float:
    """The share of prompts, after the first, that begin with the whole of the one before."""
    return sum(new[: len(old)] == old for old, new in pairwise(prompts)) / (len(prompts) - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--window", type=int, default=1024)
    parser.add_argument("--turns", type=int, default=72)
    options = parser.parse_args()
    most = options.window - default_min_reply(options.window)
    # The CPU backend's default block of 128 tokens would blur so small a window.
    with servers.start_vllm(options.window * 4, "--block-size", 32) as vllm:

        def count(**request: Any) -> int:
            return int(servers.fetch(f"{vllm.url}/tokenize", request)["count"])

        def cache() -> list[float]:
            text = servers.fetch(f"{vllm.url}/metrics")
            pattern = r"^vllm:prefix_cache_(?:queries|hits)_total\S* (\S+)$"
            return [float(value) for value in re.findall(pattern, text, re.M)]

        histories = list(
            rollout(options.turns, options.window * 3 // 100, lambda t: count(prompt=t))
        )
        first = next(n for n, messages in enumerate(histories) if count(messages=messages) > most)

        def measure(name: str, url: str, request: Callable[[Messages], dict[str, Any]]) -> None:
            fixed = {"return_token_ids": True, "cache_salt": uuid.uuid4().hex}
            # The reply is one end token: only the prompt matters here.
            fixed |= {"max_tokens": default_min_reply(options.window), "allowed_token_ids": [2]}
            prompts = []
            for turn, messages in enumerate(histories[first - 1 :]):
                reply = servers.fetch(
                    f"{url}/v1/chat/completions", fixed | request(messages), timeout=600
                )
                prompts.append(reply["prompt_token_ids"])
                if turn == 0:
                    before = cache()
            queries, hits = (after - start for after, start in zip(cache(), before, strict=True))
            used = sum(map(len, prompts[1:])) / (len(prompts) - 1) / options.window
            print(
                f"| {name} | {hits / queries:.0%} | {extending(prompts):.0%} | {used:.0%} |",
                flush=True,
            )

        print(f"{len(histories) - first} turns over the budget, in a window of {options.window}.\n")
        print("| Cut by | Cache hit rate | Turns that extend | Window used |\n|---|---|---|---|")
        with tempfile.TemporaryDirectory() as folder:
            flags = ("--max-model-len", options.window)
            with servers.rollfit(vllm.url, f"{folder}/s.db", *flags) as gateway:
                measure("rollfit", gateway.url, lambda messages: {"messages": messages})
        measure(
            "A just-enough sliding window",
            vllm.url,
            lambda messages: {"messages": sliding(messages, most, lambda m: count(messages=m))},
        )
        measure(
            "vLLM's `truncate_prompt_tokens`",
            vllm.url,
            lambda messages: {"messages": messages, "truncate_prompt_tokens": most},
        )


if __name__ == "__main__":
    main()
