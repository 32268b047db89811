"""The messages of a chat request, built from another API's items.

An agent sends its whole history on every turn, and a turn shares its items with the turn before
(see core/messages.py). So each translation is kept on its item, and only new items are translated.
"""

from collections.abc import Callable
from typing import NamedTuple

from rollfit.apis.translation.fields import Fields
from rollfit.apis.translation.prompt import text_part
from rollfit.core.messages import Message, Written
from rollfit.core.record import Note
from rollfit.core.wire import Json, dumps


def _content(parts: list[Json]) -> str | list[Json]:
    if len(parts) == 1 and parts[0]["type"] == "text":
        return str(parts[0]["text"])
    return parts or ""


def _without_brackets(messages: list[Json]) -> bytes:
    return dumps(messages)[1:-1]


class _Translated(NamedTuple):
    """What became of a run of items. It is kept on the last of them."""

    messages: list[Json]
    json: bytes  # the same, without the brackets
    notes: frozenset[Note]  # of all items so far
    context: int
    start: int  # the position of the first of those items


class ChatBuilder:
    """Chat messages. The pieces of one assistant turn, sent apart, become one message again."""

    def __init__(self) -> None:
        self.messages: list[Json] = []
        self._kept = slice(0, 0)  # the messages that are kept on their items
        self._kept_json: list[bytes] = []
        self._ends_in_text = False  # whether the latest assistant message does, so far

    def whole(self) -> list[Json]:
        """All the messages, with their JSON where earlier turns have already written most of it."""
        if not self._kept_json:
            return self.messages
        before = _without_brackets(self.messages[: self._kept.start])
        after = _without_brackets(self.messages[self._kept.stop :])
        pieces = filter(None, [before, *self._kept_json, after])
        return Written(self.messages, b"[%s]" % b",".join(pieces))

    def add_items(
        self, request: Fields, name: str, add: Callable[[Fields], None], context: int = 0
    ) -> None:
        """`add` each item of a list, or take what became of it on an earlier turn.

        `context` is a digest of all that `add` depends on, beside the items.
        """
        items = request.get(name, list) or []
        first = len(self.messages)
        start, notes = self._resume(items, context)
        done = len(self.messages)
        for position in range(start, len(items)):
            add(request.child_at(name, position, notes))
            is_open = self.messages and self.messages[-1]["role"] == "assistant"
            if type(items[position]) is Message and not is_open:
                closed: list[Json] = list(map(Message, self.messages[done:]))
                self.messages[done:] = closed
                translated = _Translated(
                    closed, _without_brackets(closed), frozenset(notes), context, start
                )
                items[position].derived[ChatBuilder] = translated
                self._kept_json.append(translated.json)
                start, done = position + 1, len(self.messages)
        self._kept = slice(first, done)
        request.notes |= notes

    def _resume(self, items: list[object], context: int) -> tuple[int, set[Note]]:
        """Returns the position of the first item that is left, and the notes of those before."""
        start, notes = 0, frozenset[Note]()
        for position, item in enumerate(items):
            if type(item) is not Message:
                break
            if earlier := item.derived.get(ChatBuilder):
                # Another thread may have translated items that this loop has already passed.
                if earlier.context != context or earlier.start != start:
                    break
                self.messages += earlier.messages
                self._kept_json.append(earlier.json)
                start, notes = position + 1, earlier.notes
        return start, set(notes)

    def say(self, role: str, parts: list[Json]) -> None:
        if role != "assistant":
            self.messages.append({"role": role, "content": _content(parts)})
            return
        message = self._assistant(is_text=True)
        earlier = message["content"] or []
        if isinstance(earlier, str):
            earlier = [text_part(earlier)]
        message["content"] = _content(earlier + parts)
        self._ends_in_text = bool(parts)

    def reason(self, text: str) -> None:
        # `reasoning` is the one name that every vLLM from 0.12 reads.
        message = self._assistant()
        message["reasoning"] = message.get("reasoning", "") + text

    def call(self, call_id: str, name: str, arguments: str) -> None:
        function = {"name": name, "arguments": arguments}
        calls = self._assistant().setdefault("tool_calls", [])
        calls.append({"id": call_id, "type": "function", "function": function})

    def result(self, call_id: str, parts: list[Json]) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": _content(parts)})

    def _assistant(self, is_text: bool = False) -> Json:
        """The turn under way, whose reasoning, text and calls may come in any order.

        Only a text right after a text begins another, unless the results of calls are still due.
        """
        follows_text, self._ends_in_text = self._ends_in_text, False
        if self.messages and (last := self.messages[-1])["role"] == "assistant":
            begins_another = is_text and follows_text and "tool_calls" not in last
            if not begins_another:
                return last
        self.messages.append({"role": "assistant", "content": None})
        return self.messages[-1]
