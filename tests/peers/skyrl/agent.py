"""Agents whose rollouts take the roles that their task lists, and write down what vLLM said."""

import asyncio
import itertools
import json
import os
from collections import defaultdict
from pathlib import Path

from openai import OpenAI

from rollfit.training import keys
from tests.peers.skyrl.relay import FAILING_LIMIT
from tests.support.servers import wait_for

LONG = "word " * 200  # above the prompt cap
REWARDS = {
    "one_turn": 2.0,
    "brief": 1.5,
    "extends": 1.0,
    "cut_history": 0.75,
    "masked_last": 0.5,
    "overflow": -0.5,
    "late_overflow": 0.25,
    "waits": 1.0,
    "outlasts": 0.0,
    "lingers": 0.0,
}
WITH_IDS = {"return_token_ids": True}
_turns = defaultdict(itertools.count)
_first_calls = []


class Rollout:
    def __init__(self, base_url, task):
        self.client = OpenAI(base_url=base_url, api_key="none", max_retries=0)
        self.task = task
        self.messages = task["prompt"]
        self.calls = []
        self.replies = []  # the text of each, and why it ended

    def chat(self, messages, loss=True, **more):
        # The trainer's sampling and model must win over these.
        reply = self.client.chat.completions.create(
            model="tiny", messages=messages, temperature=0.1, extra_body=WITH_IDS, **more
        )
        (choice,) = reply.choices
        self.replies.append((choice.message.content, choice.finish_reason))
        if loss is not None:
            self.calls.append((reply.prompt_token_ids, choice.token_ids, loss))
        return choice.message.content or ""

    def turn(self, observation, **more):
        self.messages.append({"role": "assistant", "content": self.chat(self.messages, **more)})
        self.messages.append({"role": "user", "content": observation})

    def one_turn(self):
        self.turn("Thanks.")

    def brief(self):
        self.turn("Thanks.", max_tokens=1)

    def extends(self):
        self.turn("Go on.")
        prompt, reply, _ = self.calls[-1]
        longer = [*prompt, *reply, 100, 101, 102]
        answer = self.client.completions.create(model="tiny", prompt=longer, extra_body=WITH_IDS)
        (choice,) = answer.choices
        self.calls.append((longer, choice.token_ids, True))

    def cut_history(self):
        for _ in range(3):
            self.turn("look " * 30)

    def masked_last(self):
        """Its last call's task is cut, so that row has no loss."""
        self.turn("Thanks.")
        self.chat([{"role": "user", "content": LONG}], loss=False)

    def overflow(self):
        """No system prompt is ever cut. The reply is a placeholder, which is in no row."""
        self.chat([{"role": "system", "content": LONG}, *self.messages], loss=None)

    def late_overflow(self):
        self.turn("Go on.")
        self.overflow()

    def crash(self):
        self.turn("Go on.")
        raise KeyError("the agent's own bug")

    def early_crash(self):
        raise KeyError("the agent's own bug")

    def fault(self):
        self.turn("Go on.")
        self.chat(self.messages, max_tokens=FAILING_LIMIT)

    def waits(self):
        """Its group ends the first step, but not before those that outlast it have begun."""
        wait_for(lambda: len(_first_calls) == 4, timeout=300)
        self.turn("Thanks.")

    def lingers(self):
        """Its first turn is two updates old when it is trained, and its second only one."""
        self.outlasts(loss=False)
        wait_for(Path(self.task["folder"], "exports/update-2").exists, timeout=300)

    def outlasts(self, loss=True):
        self.turn("Go on.", loss=loss)
        _first_calls.append(self)
        wait_for(Path(self.task["folder"], "exports/update-1").exists, timeout=300)
        self.turn("Thanks.")


def play(base_url, task):
    number = next(_turns[task["folder"], task["name"]])
    role = task["roles"][number % len(task["roles"])]
    rollout = Rollout(base_url, task)
    try:
        getattr(rollout, role)()
        return REWARDS[role]
    finally:
        note = {"task": task["name"], "number": number, "role": role, "calls": rollout.calls}
        note["replies"] = rollout.replies
        note["trainer_has_key"] = keys.ADMIN in keys.exported()
        note["tools_have_key"] = keys.ADMIN in os.environ
        with open(Path(task["folder"], "plays.jsonl"), "a") as plays:
            plays.write(json.dumps(note) + "\n")


async def play_async(base_url, task):
    return await asyncio.to_thread(play, base_url, task)
