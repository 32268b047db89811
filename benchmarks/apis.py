"""A benchmark's chat request in the words of each API. All give upstream the same prompt."""

from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec import json

Json = dict[str, Any]


class Api(NamedTuple):
    route: str
    from_chat: Callable[[bytes], bytes]
    # Their names in a reply's usage:
    prompt_tokens: bytes = b'"input_tokens":'
    reply_tokens: bytes = b'"output_tokens":'


def _with_seed_as_priority(body: bytes) -> bytes:
    """The seed chooses upstream's reply, and a pin would remove it."""
    return body.replace(b',"seed":', b',"priority":', 1)


def _as_responses(body: bytes) -> bytes:
    chat = json.decode(body)
    system, *history = chat["messages"]
    request = {
        "model": chat["model"],
        "seed": chat["seed"],
        "max_output_tokens": chat["max_tokens"],
        "tools": [{"type": "function", **tool["function"]} for tool in chat["tools"]],
        "instructions": system["content"],
        "input": [item for message in history for item in _items(message)],
    }
    return json.encode(request)


def _items(message: Json) -> list[Json]:
    text = message["content"]
    if message["role"] == "user":
        return [message]
    if message["role"] == "tool":
        return [
            {"type": "function_call_output", "call_id": message["tool_call_id"], "output": text}
        ]
    (call,) = message["tool_calls"]
    part = {"type": "output_text", "text": text, "annotations": []}
    return [
        {"type": "message", "role": "assistant", "content": [part]},
        {"type": "function_call", "call_id": call["id"], **call["function"]},
    ]


def _as_messages(body: bytes) -> bytes:
    chat = json.decode(body)
    system, *history = chat["messages"]
    request = {
        "model": chat["model"],
        "seed": chat["seed"],
        "max_tokens": chat["max_tokens"],
        "tools": [_tool(**tool["function"]) for tool in chat["tools"]],
        "system": system["content"],
        "messages": [_message(message) for message in history],
    }
    return json.encode(request)


def _tool(name: str, description: str, parameters: Json) -> Json:
    return {"name": name, "description": description, "input_schema": parameters}


def _message(message: Json) -> Json:
    text = message["content"]
    if message["role"] == "user":
        return message
    if message["role"] == "tool":
        result = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": text}
        return {"role": "user", "content": [result]}
    (call,) = message["tool_calls"]
    name, arguments = call["function"]["name"], json.decode(call["function"]["arguments"])
    use = {"type": "tool_use", "id": call["id"], "name": name, "input": arguments}
    return {"role": "assistant", "content": [{"type": "text", "text": text}, use]}


CHAT = Api("chat/completions", bytes, b'"prompt_tokens":', b'"completion_tokens":')
PINNED_CHAT = CHAT._replace(from_chat=_with_seed_as_priority)
RESPONSES = Api("responses", _as_responses)
MESSAGES = Api("messages", _as_messages)
