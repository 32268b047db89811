"""Rollouts of a coding agent, encoded ahead of time. Only a group's task is shared text."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec import json

from benchmarks.model import NAME, REPLY_TOKENS, Model

GROUP = 4
TASK_TOKENS = 800
RESULT_TOKENS = 480  # on average
_MARKUP_TOKENS = 24  # what the template puts around an exchange
EXCHANGE_TOKENS = REPLY_TOKENS + RESULT_TOKENS + _MARKUP_TOKENS

SYSTEM = {"role": "system", "content": "You maintain a Python code base. Work with the tools."}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": description,
            "parameters": {
                "type": "object",
                "properties": {key: {"type": kind} for key, kind in parameters.items()},
                "required": list(parameters),
            },
        },
    }
    for name, description, parameters in [
        ("read_file", "Show a file from a line on.", {"path": "string", "line": "integer"}),
        (
            "edit_file",
            "Replace text in a file.",
            {"path": "string", "old": "string", "new": "string"},
        ),
        ("search", "Find a pattern under a folder.", {"pattern": "string", "folder": "string"}),
        ("run", "Run a shell command.", {"command": "string", "timeout": "number"}),
    ]
]
_FIELDS = {"model": NAME, "max_tokens": REPLY_TOKENS, "logprobs": True, "return_token_ids": True}
_OPENING = json.encode({**_FIELDS, "tools": TOOLS})[:-1]
_STREAM = b',"stream":true,"stream_options":{"include_usage":true}'


@dataclass(frozen=True)
class Rollout:
    id: str
    group_id: str
    messages: list[bytes]  # system, task, then a reply and a tool result for each exchange
    seeds: list[int]  # one for each call: upstream's reply to it is the next exchange's

    def body(self, turn: int, *, stream: bool = False) -> bytes:
        history = self.messages[: len(self.messages) - 2 * (len(self.seeds) - 1 - turn)]
        fields = (_OPENING, _STREAM * stream, self.seeds[turn], b",".join(history))
        return b'%s%s,"seed":%d,"messages":[%s]}' % fields


class Reader:
    """Reads on through the corpus."""

    def __init__(self, model: Model, offset: int) -> None:
        self._model, self.offset = model, offset

    def text(self, tokens: int) -> str:
        text = self._model.decode(self._model.read(self.offset, tokens))
        self.offset += len(text.encode())
        return text

    def exchange(self, result_tokens: int) -> list[bytes]:
        reply = self._model.reply(self.offset).message
        self.offset += len(reply["content"].encode())
        result = {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"]}
        return [json.encode(reply), json.encode({**result, "content": self.text(result_tokens)})]


def rollouts(
    model: Model, name: str, *, first_prompt: int, turns: int, offset: int = 0
) -> Iterator[Rollout]:
    """Endless rollouts of `turns` calls, group after group, from a byte offset in the corpus.

    The first call already has the history that brings it to about `first_prompt` tokens.
    """
    reader, sizes = Reader(model, offset), random.Random(0)
    opening = len(model.encode(model.render([SYSTEM], TOOLS))) + TASK_TOKENS
    history = max(0, round((first_prompt - opening) / EXCHANGE_TOKENS))
    for number in itertools.count():
        if number % GROUP == 0:
            task = json.encode({"role": "user", "content": reader.text(TASK_TOKENS)})
        messages, seeds = [json.encode(SYSTEM), task], []
        for _ in range(history + turns - 1):
            seeds.append(reader.offset)
            messages += reader.exchange(round(RESULT_TOKENS * sizes.uniform(0.2, 1.8)))
        seeds.append(reader.offset)
        reader.text(REPLY_TOKENS)  # the last reply
        yield Rollout(f"{name}-{number}", f"{name}-{number // GROUP}", messages, seeds[history:])
