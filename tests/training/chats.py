"""An agent and a gateway in miniature: messages become records, with one id for each word."""

import json
import zlib

from rollfit.core.record import Timing
from rollfit.episode.lineage import lineage_of
from tests.training.records import call, choice, failure, rollout

WIDE = {"max_prompt_tokens": 512, "max_response_tokens": 512}


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def system(text="You fix bugs."):
    return say("system", text)


def user(text):
    return say("user", text)


def tool_call(name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": f"id-{name}-{len(str(arguments))}", "type": "function", "function": function}


def ids(text):
    return [zlib.crc32(word.encode()) % 50_000 + 1 for word in text.split()]


def rendered(message):
    calls = " ".join(each["function"]["arguments"] for each in message.get("tool_calls") or ())
    return f"{message['content'] or ''} {calls} <end>"


class Chat:
    """Each call begins after the one before has ended."""

    def __init__(self, lineage=True):
        self.calls = []
        self._lineage = lineage

    def ask(self, messages, text, *, tools=None, tool_calls=None, forwarded=None, **fields):
        """Records the call, and returns the reply as a message."""
        reply = say("assistant", text, **({"tool_calls": tool_calls} if tool_calls else {}))
        history = " ".join(f"<{each['role']}> {rendered(each)}" for each in forwarded or messages)
        sampled = choice(ids(rendered(reply)), text=text, tool_calls=tool_calls)
        if forwarded:
            fields["outcome"] = "truncated"
        fields = self._fields(messages, tools) | fields
        self.calls.append(call(ids(f"{history} <assistant>"), sampled, **fields))
        return reply

    def fail(self, messages, reason, status, **fields):
        self.calls.append(failure(reason, status=status, **self._fields(messages, None) | fields))

    def play(self, turns, history=None, *, edit=lambda history, _: history, **fields):
        """`edit` turns the true history into what the agent sends. Returns the true one."""
        history = list(history or [system(), user("Fix the parser.")])
        for turn in range(turns):
            step = len(history)
            text = f"Step {step} is to look at the next file in the list."
            history.append(self.ask(edit(history, turn), text, **fields))
            history.append(user(f"File {step} has nothing."))
        return history

    def rollout(self, reward=1.0, **fields):
        return rollout(reward, *self.calls, **fields)

    def _fields(self, messages, tools):
        lineage = lineage_of({"messages": messages, "tools": tools}) if self._lineage else None
        timing = Timing(started_at=2.0 * len(self.calls), total=1.0)
        return {"lineage": lineage, "timing": timing, "model": "policy"}
