"""The structure of a conversation: its opening, its exchanges, and whose text fills it."""

from rollfit.core.wire import Json, dumps, valid_text
from rollfit.fitting import texts

INSTRUCTION_ROLES = ("system", "developer")
RESULT_ROLES = ("tool", "function")
_KNOWN_ROLES = (*INSTRUCTION_ROLES, "user", "assistant")
_MOST_SOURCES = 64


def split(messages: list[Json]) -> tuple[range, list[range]]:
    """The opening, which holds the task, and the exchanges after it, as ranges of positions.

    Each exchange begins with an assistant message, so removing whole ones keeps roles alternating.
    """
    task = next((i for i, message in enumerate(messages) if message.get("role") == "user"), -1)
    starts: list[int] = []
    called_at: dict[str, int] = {}
    for position, message in enumerate(messages):
        role = message.get("role")
        if role == "assistant":
            if position > task:
                starts.append(position)
            for call, _ in texts.functions(message):
                called_at[str(call.get("id"))] = position
        elif role == "tool":
            # A result that arrives late joins everything since its call into one exchange.
            origin = called_at.get(str(message.get("tool_call_id")), position)
            while starts and starts[-1] > origin:
                starts.pop()
    ends = [*starts, len(messages)]
    return range(ends[0]), [range(*pair) for pair in zip(starts, ends[1:], strict=True)]


def chars_by_source(body: Json) -> dict[str, int]:
    """Characters per role and tool, for the record: no text of the prompt, only tool names."""
    chars = {"tool schemas": len(dumps(body["tools"]))} if body.get("tools") else {}
    tools: dict[str, object] = {}
    messages = body.get("messages")
    for message in messages if isinstance(messages, list) else ():
        if not isinstance(message, dict):
            continue
        source = message.get("role")
        if source == "assistant":
            for call, function in texts.functions(message):
                tools[str(call.get("id"))] = function.get("name")
        elif source in RESULT_ROLES:
            name = tools.get(str(message.get("tool_call_id"))) or message.get("name") or "unknown"
            source = f"tool:{name}"[:80]
            if source not in chars:
                source = valid_text(source) if len(chars) < _MOST_SOURCES else "other"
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
