"""The texts inside a message, and how one loses its middle."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from rollfit.core.wire import Json, loads, valid_text

Measure = Callable[[str], int]

# Markers state a fact and ask for nothing: agents obey instructions.
GAP = "\n[... omitted ...]\n"
OMITTED = "[omitted]"
# No text is cut below this many tokens, which hold the marker and a little of each end.
FLOOR = 16

_TEXT_FIELDS = ("content", "reasoning", "reasoning_content")
_PART_FIELDS = ("text", "thinking", "refusal")


def without_middle(text: str, keep: int) -> str:
    return text[: keep - keep // 2] + GAP + text[len(text) - keep // 2 :]


def shorten(text: str, cap: int, measure: Measure) -> str:
    """The start and end of `text` in at most `cap` tokens, cut between code points."""
    size, keep, result = measure(text), len(text), text
    while size > cap and keep > 2:
        keep = max(2, min(keep - 1, keep * (cap - measure(GAP)) // size))
        result = without_middle(text, keep)
        size = measure(result)
    return result if result is text or size < measure(text) else text


def level(sizes: list[int], excess: float) -> int:
    """The highest cap that takes `excess` off the sizes, so that the largest are cut first."""
    ordered = [*sorted(sizes, reverse=True), 0]
    total = 0
    for count, size in enumerate(ordered[:-1], 1):
        total += size
        cap = int((total - excess) // count)
        if cap >= ordered[count]:
            return max(cap, FLOOR)
    return FLOOR


def functions(message: Json) -> Iterator[tuple[Json, Json]]:
    """Each well-formed tool call of a message, with its `function`."""
    calls = message.get("tool_calls")
    for call in calls if isinstance(calls, list) else ():
        if isinstance(call, dict) and isinstance(function := call.get("function"), dict):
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
            if isinstance(arguments := function.get("arguments"), str):
                total += measure(arguments)
    return total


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
    if calls and len(calls) == len(message["tool_calls"]):
        new["tool_calls"] = calls
    return message if new == message else new


def _rewrite_part(part: Any, change: Callable[[str], str]) -> Any:
    if isinstance(part, str):
        return change(part)
    if not isinstance(part, dict):
        return part
    # Media parts have none of these fields, so they are never split.
    return part | {key: change(part[key]) for key in _PART_FIELDS if isinstance(part.get(key), str)}


def _rewrite_arguments(function: Json, change: Callable[[str], str]) -> Json:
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
        if (changed := walk(arguments)) == arguments:
            return function
    except (ValueError, RecursionError):
        return function
    return {**function, "arguments": valid_text(json.dumps(changed, ensure_ascii=False))}
