"""Late system messages, for a chat template that accepts one only at the start."""

from typing import Any

from rollfit.core.wire import Json
from rollfit.fitting.exchanges import INSTRUCTION_ROLES, RESULT_ROLES

_SEPARATOR = "\n\n"


def with_system_folded(body: Json) -> Json | None:
    """Each later system message joins the message beside it. None if there is no such message.

    It stays in its place, and does not move to the front, so that turns still extend each other.
    """
    messages = body.get("messages")
    if not isinstance(messages, list) or not all(isinstance(each, dict) for each in messages):
        return None
    folded = messages[:1]
    is_stand_in = False  # the last of them is a user message made here
    for message in messages[1:]:
        role = message.get("role")
        if role in INSTRUCTION_ROLES and folded[-1].get("role") == "assistant":
            folded.append({"role": "user", "content": message.get("content")})
            is_stand_in = True
        elif role in INSTRUCTION_ROLES or (role == "user" and is_stand_in):
            content = _joined(folded[-1].get("content"), message.get("content"))
            folded[-1] = folded[-1] | {"content": content}
            is_stand_in = is_stand_in and role != "user"
        elif role in RESULT_ROLES and is_stand_in:  # nothing may part a call from its results
            content = _joined(folded[-1].get("content"), message.get("content"))
            folded[-1] = message | {"content": content}
            is_stand_in = False
        else:
            folded.append(message)
            is_stand_in = False
    if folded == messages:
        return None
    return body | {"messages": folded}


def _joined(first: Any, second: Any) -> Any:
    if not first or not second:
        return first or second
    if isinstance(first, str) and isinstance(second, str):
        return first + _SEPARATOR + second
    return [*_as_parts(first), *_as_parts(second)]


def _as_parts(content: Any) -> list[Any]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}]
