"""Whose text fills a prompt, for the record: {"system": 900, "user": 40, "tool:bash": 52000}."""

from rollfit.core.messages import Message, derived_once
from rollfit.core.wire import Json, dumps, valid_text
from rollfit.fitting import texts
from rollfit.fitting.exchanges import INSTRUCTION_ROLES, RESULT_ROLES

_KNOWN_ROLES = (*INSTRUCTION_ROLES, "user", "assistant")

# The agent chooses the names of its tools, so these bound what it can add to a record.
_MOST_SOURCES = 64
_LONGEST_SOURCE = 80


class _Tally:
    def __init__(self) -> None:
        self.chars: dict[str, int] = {}
        self._tool_names: dict[str, object] = {}  # by the id of the call

    def add(self, message: Json) -> None:
        source = message.get("role")
        if source == "assistant":
            for call, function in texts.functions(message):
                self._tool_names[str(call.get("id"))] = function.get("name")
        elif source in RESULT_ROLES:
            source = self._source_of_result(message)
        elif source not in _KNOWN_ROLES:
            source = "other"

        content = message.get("content")
        if source != "assistant" and isinstance(content, str):
            size = len(content)
        else:
            size = texts.size(message, len)
        self.chars[source] = self.chars.get(source, 0) + size

    def _source_of_result(self, message: Json) -> str:
        called = self._tool_names.get(str(message.get("tool_call_id")))
        name = called or message.get("name") or "unknown"
        source = valid_text(f"tool:{name}"[:_LONGEST_SOURCE])
        if source not in self.chars and len(self.chars) >= _MOST_SOURCES:
            return "other"
        return source


def chars_by_source(body: Json, *, is_as_asked: bool = False) -> dict[str, int]:
    """The characters of each role and of each tool's results.

    `is_as_asked` says that no message was cut, so that the previous turn's tally can be continued.
    """
    chars = {}
    if body.get("tools"):
        chars["tool schemas"] = _size_of_tools(body["tools"])
    messages = body.get("messages")
    if not isinstance(messages, list) or not messages:
        return chars

    start, tally = _earlier_tally(messages) if is_as_asked else (0, _Tally())
    for message in messages[start:]:
        if isinstance(message, dict):
            tally.add(message)
    chars |= tally.chars
    if is_as_asked and type(messages[-1]) is Message:
        messages[-1].derived[_Tally] = (len(messages), messages[0], tally)
    return chars


def _earlier_tally(messages: list[Json]) -> tuple[int, _Tally]:
    """The number of messages that an earlier turn has tallied, and its tally.

    The tally is taken off its message, since this call is about to add to it.
    """
    for position in reversed(range(len(messages))):
        message = messages[position]
        if type(message) is Message and (earlier := message.derived.pop(_Tally, None)):
            count, first, tally = earlier
            # Responses and Messages send the system prompt apart, so it may have changed alone.
            if count == position + 1 and first == messages[0]:
                return count, tally
    return 0, _Tally()


@derived_once
def _size_of_tools(tools: object) -> int:
    return len(dumps(tools))
