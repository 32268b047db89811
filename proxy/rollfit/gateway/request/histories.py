"""Parse only what is new in a request, and take the rest from its episode's previous one.

The messages with which both histories begin are cut out of the bytes, and a mark takes their place:

    before    {"model": "m", "messages": [A, B]}
    now       {"model": "m", "messages": [A, B, C, D]}
    parsed    {"model": "m", "messages": ["MARK", C, D]}

If the mark then is the history's first item, those bytes were its first items, and they mean what
they meant before. In any other case the whole body is parsed.
"""

import secrets
from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import msgspec
from msgspec import Raw

from rollfit.core.messages import Message, Written
from rollfit.core.request import count_containers, is_too_deep
from rollfit.core.wire import Json
from rollfit.gateway.heavy import in_thread_if_heavy

# Larger ones are parsed whole, so that no single body can crowd the others out.
_LARGEST_BODY = 4 << 20
_MOST_ITEMS = 4096
_LARGEST_TOOLS = 256 << 10
_MOST_TOOLS = 16  # lists of them
_SOUGHT_BYTES = 64  # a search for more would first have to study all of them
_BYTES_PER_BYTE = 3  # as JSON, as text, and perhaps as the JSON of its translation
_BYTES_PER_CONTAINER = 500  # an object or an array, and what is derived from it


_MARK = b'"%s"' % secrets.token_hex(16).encode()
_split_object = msgspec.json.Decoder(dict[str, Raw]).decode
_split_array = msgspec.json.Decoder(list[Raw]).decode
_decode = msgspec.json.Decoder().decode


class ParsedHistory(NamedTuple):
    """The messages of a request, kept for the next one of its episode."""

    field: str  # of the request
    messages: Written
    ends: list[int]  # of each message, in their JSON
    containers: int  # about

    @property
    def size(self) -> int:
        return _BYTES_PER_BYTE * self.ends[-1] + _BYTES_PER_CONTAINER * self.containers


class _Repeat(NamedTuple):
    """The start of an earlier history, and where it stands in a body."""

    messages: Sequence[Json] = ()
    ends: Sequence[int] = ()
    span: slice = slice(0, 0)
    containers: int = 0


class Parsed(NamedTuple):
    document: Json
    known_bytes: int  # that did not have to be parsed
    history: ParsedHistory


async def parse(data: bytes, field: str, earlier: ParsedHistory | None) -> Parsed | None:
    """None for anything unusual, which is left to the parser that has the words for errors."""
    if len(data) > _LARGEST_BODY:
        return None
    repeat = _find(data, earlier) if earlier and earlier.field == field else _Repeat()
    known_bytes = repeat.span.stop - repeat.span.start
    parsed = await in_thread_if_heavy(len(data) - known_bytes, _read, data, field, repeat)
    if parsed is None:
        return None
    document, history = parsed
    return Parsed(document, known_bytes, history)


def _find(data: bytes, earlier: ParsedHistory) -> _Repeat:
    """The longest start of the earlier history that these bytes hold."""
    text, ends = memoryview(earlier.messages.json), earlier.ends
    bracket = data.find(text[: min(ends[0], _SOUGHT_BYTES)])
    if bracket < 0 or not data.startswith(text[: ends[0]], bracket):
        return _Repeat()
    count = len(ends)
    if not data.startswith(text[: ends[-1]], bracket):  # as when an agent moves a cache mark
        count = bisect_left(ends, True, key=lambda end: not data.startswith(text[:end], bracket))
    span = slice(bracket + 1, bracket + ends[count - 1])
    containers = earlier.containers * ends[count - 1] // ends[-1]
    return _Repeat(earlier.messages[:count], ends[:count], span, containers)


def _read(data: bytes, field: str, repeat: _Repeat) -> tuple[Json, ParsedHistory] | None:
    span = repeat.span
    marked = data
    if repeat.messages:
        marked = b"".join([data[: span.start], _MARK, data[span.stop :]])
    try:
        fields = _split_object(marked)
        text = bytes(fields.get(field, b"[]"))
        items = _split_array(text)
        if repeat.messages:
            if not text.startswith(_MARK, 1):
                return None
            del items[0]
            text = b"".join([b"[", memoryview(data)[span], text[1 + len(_MARK) :]])
        if not 0 < len(repeat.messages) + len(items) <= _MOST_ITEMS:
            return None
        tools = _tools(fields)
        unread = (field, "tools") if tools else (field,)
        document = {name: None if name in unread else _decode(fields[name]) for name in fields}
        new = list(map(_decode, items))
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        return None
    containers = count_containers({field: new})
    if containers is None or is_too_deep(document) or not _are_objects(new):
        return None
    if tools:
        document["tools"] = tools
    messages = document[field] = Written([*repeat.messages, *map(Message, new)], text)
    ends = list(repeat.ends)
    for item in items:
        ends.append(text.index(b"{", ends[-1] if ends else 0) + len(item))
    return document, ParsedHistory(field, messages, ends, repeat.containers + containers)


def _tools(fields: dict[str, Raw]) -> Written | None:
    """All rollouts of an agent send the same ones. None if they are to be parsed as any field."""
    text = fields.get("tools")
    if text is None or len(text) > _LARGEST_TOOLS:
        return None
    return _shared_tools(bytes(text))


@lru_cache(_MOST_TOOLS)
def _shared_tools(text: bytes) -> Written | None:
    tools = _decode(text)
    if type(tools) is not list or len(tools) > _MOST_ITEMS:
        return None
    if is_too_deep({"tools": tools}) or not _are_objects(tools):
        return None
    return Written(map(Message, tools), text)


def _are_objects(items: list[object]) -> bool:
    return all(type(item) is dict for item in items)
