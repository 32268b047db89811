"""The task: multiply two numbers and add a third. A small model often slips, and can learn."""

import random
import re
from collections.abc import Iterator, Mapping
from typing import Any

from openai import DefaultHttpxClient, OpenAI

# One client for all plays, so that they share its connections. It ignores HTTP_PROXY, since a
# proxy could not reach the gateway on this machine.
CLIENT = OpenAI(api_key="none", http_client=DefaultHttpxClient(trust_env=False))


def tasks(count: int, seed: int) -> Iterator[dict[str, Any]]:
    """Rows of verl's data set."""
    numbers = random.Random(seed)
    for _ in range(count):
        a, b, c = (numbers.randint(11, 99) for _ in range(3))
        question = f"What is {a} * {b} + {c}? Work it out briefly, and end with the number."
        yield {
            "prompt": [{"role": "user", "content": question}],
            "data_source": "sums",
            "reward_model": {"ground_truth": str(a * b + c)},
        }


def compute_score(solution_str: str, ground_truth: str, **_: object) -> float:
    """1 if the reply's last number is right. verl's reward workers call this in both jobs."""
    numbers = re.findall(r"\d+", solution_str.replace(",", ""))
    return float(numbers[-1:] == [ground_truth])


def play(base_url: str, task: Mapping[str, Any]) -> None:
    """One turn, as in verl's own loop. It returns no reward, so verl scores the reply."""
    client = CLIENT.with_options(base_url=base_url)
    client.chat.completions.create(model="policy", messages=task["prompt"])
