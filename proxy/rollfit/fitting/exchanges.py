"""The structure of a conversation: its opening, its exchanges, and whose text fills it."""

from itertools import pairwise
from typing import NamedTuple

from rollfit.core.wire import Json, dumps, valid_text
from rollfit.fitting import texts

INSTRUCTION_ROLES = ("system", "developer")
RESULT_ROLES = ("tool", "function")
_KNOWN_ROLES = (*INSTRUCTION_ROLES, "user", "assistant")

# The agent chooses the names of its tools, so these bound what it can add to a record.
_MOST_SOURCES = 64
_LONGEST_SOURCE = 80


class Conversation(NamedTuple):
    """Messages, divided into ranges of positions.

    Each exchange begins with an assistant message, so removing whole ones keeps roles alternating.
    """

    messages: list[Json]
    opening: range  # all that precedes the first exchange, which includes the task
    exchanges: list[range]

    @classmethod
    def of(cls, messages: list[Json]) -> "Conversation":
        bounds = [*_exchange_starts(messages), len(messages)]
        exchanges = [range(start, stop) for start, stop in pairwise(bounds)]
        return cls(messages, range(bounds[0]), exchanges)


def _exchange_starts(messages: list[Json]) -> list[int]:
    starts: list[int] = []
    called_at: dict[str, int] = {}
    # A greeting before the first user message belongs to the opening.
    first_user = _first_user(messages)
    for position, message in enumerate(messages):
        role = message.get("role")
        if role == "assistant":
            if first_user is None or position > first_user:
                starts.append(position)
            for call, _ in texts.functions(message):
                called_at[str(call.get("id"))] = position
        elif role == "tool":
            # A result that arrives late joins everything since its call into one exchange.
            origin = called_at.get(str(message.get("tool_call_id")), position)
            while starts and starts[-1] > origin:
                starts.pop()
    return starts


def _first_user(messages: list[Json]) -> int | None:
    for position, message in enumerate(messages):
        if message.get("role") == "user":
            return position
    return None


def chars_by_source(body: Json) -> dict[str, int]:
    """Characters per role and tool, for the record: no text of the prompt, only tool names."""
    chars = {}
    if body.get("tools"):
        chars["tool schemas"] = len(dumps(body["tools"]))
    messages = body.get("messages")
    if not isinstance(messages, list):
        return chars

    tool_names: dict[str, object] = {}  # by the id of the call
    for message in messages:
        if not isinstance(message, dict):
            continue
        source = message.get("role")
        if source == "assistant":
            for call, function in texts.functions(message):
                tool_names[str(call.get("id"))] = function.get("name")
        elif source in RESULT_ROLES:
            called = tool_names.get(str(message.get("tool_call_id")))
            name = called or message.get("name") or "unknown"
            source = f"tool:{name}"[:_LONGEST_SOURCE]
            if source not in chars:
                source = _new_source(source, chars)
        elif source not in _KNOWN_ROLES:
            source = "other"

        # This runs for every message of every call, so the commonest shape goes the short way.
        content = message.get("content")
        if source != "assistant" and isinstance(content, str):
            size = len(content)
        else:
            size = texts.size(message, len)
        chars[source] = chars.get(source, 0) + size
    return chars


def _new_source(source: str, chars: dict[str, int]) -> str:
    if len(chars) >= _MOST_SOURCES:
        return "other"
    return valid_text(source)
