"""Chats sent straight to a reciter's vLLM."""

import httpx

from tests.support.by_heart import CHAT
from tests.support.clients import events

# A new connection each time, because vLLM 0.24 resets one after some of its own refusals.
_client = httpx.Client(headers={"connection": "close"}, timeout=300, verify=False)


def post(reciter, **fields):
    body = CHAT | {"logprobs": True, "return_token_ids": True} | fields
    if body.get("stream"):
        body["stream_options"] = {"include_usage": True}
    return _client.post(f"{reciter.url}/v1/chat/completions", json=body)


def ask(reciter, **fields):
    """All that the answer says, plain or streamed, but for its random ids and its cached tokens."""
    response = post(reciter, **fields)
    assert response.status_code == 200, response.text
    chunks = events(response)[:-1] if fields.get("stream") else [response.json()]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    messages = [choice.get("delta") or choice.get("message") or {} for choice in choices]
    tokens = [each for one in choices for each in (one.get("logprobs") or {}).get("content", [])]
    usage = chunks[-1]["usage"]
    details = usage.pop("prompt_tokens_details", None) or {}
    assert details.get("cached_tokens", 0) <= usage["prompt_tokens"]
    reasoning = "".join(message.get("reasoning") or "" for message in messages)
    content = "".join(message.get("content") or "" for message in messages)
    if fields.get("stream"):
        # A busy vLLM puts several tokens in a chunk. That changes its count of reasoning tokens,
        # and which of the line ends beside a tag its parsers keep.
        usage.pop("completion_tokens_details", None)
        reasoning, content = reasoning.strip("\n"), content.strip("\n")
    return {
        "prompt_ids": chunks[0]["prompt_token_ids"],
        "ids": [each for choice in choices for each in choice.get("token_ids") or []],
        "logprobs": [token["logprob"] for token in tokens],
        "spelling": [(token["token"], token["bytes"]) for token in tokens],
        "reasoning": reasoning,
        "content": content,
        "calls": _calls(messages),
        "finish_reason": choices[-1]["finish_reason"],
        "stop_reason": choices[-1].get("stop_reason"),
        "usage": usage,
    }


def _calls(messages):
    calls = {}
    for message in messages:
        for place, call in enumerate(message.get("tool_calls") or []):
            whole = calls.setdefault(call.get("index", place), {"name": "", "arguments": ""})
            for field in whole:
                whole[field] += call["function"].get(field) or ""
    return list(calls.values())


def cut(reply, at):
    """The field that goes on from the first tokens of this reply."""
    return {"reply_ids": reply["ids"][:at], "reply_logprobs": reply["logprobs"][:at]}
