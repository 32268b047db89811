"""The texts inside a message, and how one loses its middle."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from rollfit.core.images import is_image
from rollfit.core.wire import Json, loads, valid_text

Measure = Callable[[str], int]

# Markers state a fact and ask for nothing: agents obey instructions.
GAP = "\n[... omitted ...]\n"
OMITTED = "[omitted]"
# No text is cut below this many tokens, which hold the marker and a little of each end.
FLOOR = 16
# Whatever the cap, a text keeps its first and its last character.
_LEAST_CHARACTERS = 2

_TEXT_FIELDS = ("content", "reasoning", "reasoning_content")
_PART_FIELDS = ("text", "thinking", "refusal")


def shorten(text: str, cap: int, measure: Measure) -> str:
    """The start and end of `text` in at most `cap` tokens, cut between code points."""
    full_size = measure(text)
    shorter = text
    size = full_size
    keep = len(text)
    while size > cap and keep > _LEAST_CHARACTERS:
        # Tokens are not spread evenly over the characters, so one guess may not be enough.
        guess = keep * (cap - measure(GAP)) // size
        keep = max(_LEAST_CHARACTERS, min(keep - 1, guess))
        shorter = _without_middle(text, keep)
        size = measure(shorter)
    if size < full_size:
        return shorter
    return text  # it fits, or the marker costs more than the cut saves


def _without_middle(text: str, keep: int) -> str:
    tail = keep // 2
    head = keep - tail
    return text[:head] + GAP + text[len(text) - tail :]


def functions(message: Json) -> Iterator[tuple[Json, Json]]:
    """Each well-formed tool call of a message, with its `function`."""
    calls = message.get("tool_calls")
    if not isinstance(calls, list):
        return
    for call in calls:
        if not isinstance(call, dict):
            continue
        function = call.get("function")
        if isinstance(function, dict):
            yield call, function


def size(message: Json, measure: Measure) -> int:
    """Tokens of the message's own text, without what the template puts around it."""
    total = 0
    for field in _TEXT_FIELDS:
        value = message.get(field)
        if isinstance(value, str):
            total += measure(value)
        elif isinstance(value, list):
            total += sum(map(measure, texts({field: value})))
    if "tool_calls" in message:
        for _, function in functions(message):
            arguments = function.get("arguments")
            if isinstance(arguments, str):
                total += measure(arguments)
    return total


def other_media(message: Json) -> int:
    """How many parts of the message's content are neither text nor an image, such as sounds."""
    content = message.get("content")
    if not isinstance(content, list):
        return 0
    return sum(not is_image(part) and not texts({"content": [part]}) for part in content)


def texts(message: Json) -> list[str]:
    """Every text that may be cut."""
    found: list[str] = []

    def collect(text: str) -> str:
        found.append(text)
        return text

    rewrite(message, collect)
    return found


def rewrite(message: Json, change: Callable[[str], str]) -> Json:
    """The message with each text passed through `change`; the same object if none changed."""
    new = dict(message)
    for field in _TEXT_FIELDS:
        value = message.get(field)
        if isinstance(value, str):
            new[field] = change(value)
        elif isinstance(value, list):
            new[field] = [_rewrite_part(part, change) for part in value]
    calls = [
        {**call, "function": _rewrite_arguments(function, change)}
        for call, function in functions(message)
    ]
    # A list with a malformed call in it is left as it is, for upstream to judge.
    if calls and len(calls) == len(message["tool_calls"]):
        new["tool_calls"] = calls
    if new == message:
        return message
    return new


def _rewrite_part(part: Any, change: Callable[[str], str]) -> Any:
    if isinstance(part, str):
        return change(part)
    if not isinstance(part, dict):
        return part
    # Media parts have none of these fields, so they are never split.
    new = dict(part)
    for field in _PART_FIELDS:
        if isinstance(part.get(field), str):
            new[field] = change(part[field])
    return new


def _rewrite_arguments(function: Json, change: Callable[[str], str]) -> Json:
    """Only the strings inside the arguments change, so that they stay valid JSON."""

    def walk(value: Any) -> Any:
        if isinstance(value, str):
            return change(value)
        if isinstance(value, list):
            return [walk(item) for item in value]
        if isinstance(value, dict):
            return {key: walk(item) for key, item in value.items()}
        return value

    if not isinstance(function.get("arguments"), str):
        return function
    try:
        arguments = loads(function["arguments"])
        changed = walk(arguments)
        if changed == arguments:
            return function
    except (ValueError, RecursionError):
        return function
    encoded = json.dumps(changed, ensure_ascii=False)
    return function | {"arguments": valid_text(encoded)}
