"""What the manual's play of a shop leaves to its reader: the shop, its customer and a judge."""

import itertools
from collections import defaultdict

from datasets import Dataset
from openai import OpenAI


def dataset():
    prompt = [{"role": "user", "content": "Play."}]
    return Dataset.from_list([{"id": name, "prompt": prompt} for name in ("refund", "exchange")])


def names():
    return {"shop": Shop(), "agent": agent, "customer": customer, "grade": grade}


class Shop:
    """It fails to start once, and has every other order of a task."""

    def __init__(self):
        self._starts = itertools.count()
        self._orders = defaultdict(itertools.count)

    def start(self):
        return next(self._starts) > 0

    def has_order(self, task):
        return next(self._orders[task["id"]]) % 2


def agent(base_url, dialogue):
    return _say(base_url, "You run a shop.", dialogue)


def customer(url, task, dialogue):
    return _say(url, f"You want a {task['id']}.", ["Hello.", *dialogue])


def grade(url, dialogue):
    return 1 + len(_say(url, "Was the shop polite?", [" ".join(dialogue)]))


def _say(url, system, lines):
    """The other side has said the first line, and the last."""
    messages = [{"role": "system", "content": system}]
    for role, line in zip(itertools.cycle(["user", "assistant"]), lines):
        messages.append({"role": role, "content": line})
    with OpenAI(base_url=url, api_key="unused", timeout=300) as model:
        reply = model.chat.completions.create(model="policy", messages=messages, max_tokens=3)
    return reply.choices[0].message.content or ""
