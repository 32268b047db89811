"""A request's messages, in the form in which SGLang hands them to the chat template.

Key order matters, because templates print these objects as JSON. Nothing is validated beyond what
counting needs: a malformed request may raise anything, and the caller reports it.
"""

from typing import Any

from rollfit.core.errors import UncountableError
from rollfit.core.wire import Json, loads
from rollfit.engines.sglang.rules import Rules

_THINKING_PARTS = ("thinking", "reasoning")


def messages_for_template(body: Json, rules: Rules, *, keeps_parts: bool) -> list[Json]:
    """`keeps_parts` leaves a list of parts a list. Otherwise content is one string."""
    messages = body["messages"]
    if not isinstance(messages, list) or not messages:
        raise UncountableError("`messages` must be a list of at least one message")
    conversation = []
    for message in messages:
        role, content = message["role"].lower(), message.get("content")
        if type(content) is not str:
            content = _content(content, keeps_parts and role != "tool")
        entry = {"role": role, "content": content}
        # This loop runs over every message of every turn, so plain text takes a short cut.
        if role != "user" and (len(message) > 2 or type(message.get("content")) is not str):
            entry |= _other_fields(message, rules)
            if keeps_parts and type(message.get("content")) is list:
                entry["content"] = entry.pop("content")  # SGLang writes it last
        conversation.append(entry)
    final = conversation[-1]
    if final["role"] == "assistant" and type(final["content"]) is str:
        if body.get("continue_final_message"):
            raise UncountableError("SGLang tokenises an open final message apart from the rest")
        if not (rules.keeps_final_reasoning and "reasoning_content" in final):
            conversation[-1] = {"role": "user", "content": final["content"]}
    return conversation


def _content(parts: list[Json] | None, keeps_parts: bool) -> str | list[Json]:
    if parts is None:
        return ""
    texts = []
    for part in parts:
        if part["type"] == "text":
            texts.append(part["text"])
        elif part["type"] not in _THINKING_PARTS:
            raise UncountableError("a content part is not text, and only the server knows its size")
    if keeps_parts:
        return [{"type": "text", "text": text} for text in texts]
    return " ".join(texts)


def _other_fields(message: Json, rules: Rules) -> Json:
    if message.get("tools") is not None:
        raise UncountableError("a message has tools of its own")
    calls = message.get("tool_calls")
    fields = {
        "tool_call_id": message.get("tool_call_id"),
        "name": message.get("name"),
        "phase": message.get("phase") if rules.keeps_phase else None,
        "reasoning_content": _reasoning(message, rules),
        "tool_calls": calls and [_tool_call(call) for call in calls],
    }
    return {name: value for name, value in fields.items() if value is not None}


def _reasoning(message: Json, rules: Rules) -> Any:
    reasoning = message.get("reasoning_content")
    if reasoning is not None or message["role"].lower() != "assistant":
        return reasoning
    if rules.reads_reasoning and type(message.get("reasoning")) is str:
        return message["reasoning"]
    if rules.reads_thinking_parts and type(message.get("content")) is list:
        parts = [part for part in message["content"] if part["type"] in _THINKING_PARTS]
        if parts:
            return "".join([part.get("thinking") or part.get("text") or "" for part in parts])
    return None


def _tool_call(call: Json) -> Json:
    arguments = call["function"].get("arguments")
    if type(arguments) is str:
        arguments = loads(arguments)
    return {
        "id": call.get("id"),
        "index": call.get("index"),
        "type": "function",
        "function": {"name": call["function"]["name"], "arguments": arguments},
    }
