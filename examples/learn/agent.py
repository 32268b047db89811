"""An ordinary agent on OpenAI's client. It knows nothing of rollfit or of training."""

import json
from typing import Any

from openai import OpenAI

from examples.learn.vault import Vault

MODEL = "locksmith"
KEY = {"type": "object", "properties": {"key": {"type": "string"}}}
TOOLS: list[Any] = [{"type": "function", "function": {"name": "open", "parameters": KEY}}]

# Rollouts share its connections: a new client costs more than a call to so small a model.
_client = OpenAI(api_key="unused")


def play(base_url: str, task: int) -> float:
    client = _client.with_options(base_url=base_url)
    vault = Vault(task)
    messages: list[Any] = [{"role": "user", "content": vault.look()}]
    while True:
        reply = client.chat.completions.create(model=MODEL, messages=messages, tools=TOOLS)
        calls = reply.choices[0].message.tool_calls
        if not calls:
            return vault.reward
        call = calls[0].model_dump()
        vault.try_key(json.loads(call["function"]["arguments"]).get("key"))
        if vault.over:
            return vault.reward
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": vault.look()})
