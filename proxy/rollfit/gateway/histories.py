"""Parse only what is new in a request, and take the rest from its attempt's previous one.

The messages with which both histories begin are cut out of the bytes, and a mark takes their place:

    before    {"model": "m", "messages": [A, B]}
    now       {"model": "m", "messages": [A, B, C, D]}
    parsed    {"model": "m", "messages": ["MARK", C, D]}

If the mark then is the history's first item, those bytes were its first items, and they mean what
they meant before. In any other case the whole body is parsed.
"""

import secrets
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import msgspec
from cachetools import LRUCache
from msgspec import Raw

from rollfit.core.messages import Message
from rollfit.core.request import is_too_deep
from rollfit.core.wire import Json
from rollfit.gateway.heavy import in_thread_if_heavy

MOST_BYTES = 128 << 20
# Larger ones are parsed whole, so that no single body can crowd the others out.
_LARGEST_BODY = 4 << 20
_MOST_MESSAGES = 4096
_LARGEST_TOOLS = 256 << 10
_MOST_TOOLS = 16  # lists of them
_BYTES_PER_BYTE = 2  # as JSON, and as text
_BYTES_PER_MESSAGE = 1500  # its objects, and what is derived from it

Attempt = tuple[str, str | None]  # the ids of a rollout and of its attempt

_MARK = b'"%s"' % secrets.token_hex(16).encode()
_split_object = msgspec.json.Decoder(dict[str, Raw]).decode
_split_array = msgspec.json.Decoder(list[Raw]).decode
_decode = msgspec.json.Decoder().decode


class Read(NamedTuple):
    document: Json
    history: Sequence[Message]
    known_bytes: int  # that did not have to be parsed


class _Found(NamedTuple):
    """Earlier messages, and where they stand in a body."""

    messages: Sequence[Message] = ()
    start: int = 0
    end: int = 0


class _Kept(NamedTuple):
    field: str
    history: Sequence[Message]
    size: int


class Histories:
    """The latest history of each attempt, until it finishes or newer ones need the room."""

    def __init__(self, most_bytes: int = MOST_BYTES) -> None:
        self._kept: LRUCache[Attempt, _Kept] = LRUCache(most_bytes, lambda kept: kept.size)

    async def read(self, attempt: Attempt, data: bytes, field: str) -> Read | None:
        """None for anything unusual, which is left to the parser that has the words for errors."""
        if len(data) > _LARGEST_BODY:
            return None
        kept = self._kept.get(attempt)
        found = _find(data, kept.history) if kept and kept.field == field else _Found()
        new_bytes = len(data) - (found.end - found.start)
        read = await in_thread_if_heavy(new_bytes, _read, data, field, found)
        if read is None:
            self.forget(attempt)
        else:
            size = _BYTES_PER_BYTE * len(data) + _BYTES_PER_MESSAGE * len(read.history)
            self._kept[attempt] = _Kept(field, read.history, size)
        return read

    def forget(self, attempt: Attempt) -> None:
        self._kept.pop(attempt, None)


def _read(data: bytes, field: str, found: _Found) -> Read | None:
    known, start, end = found
    if known:
        data = b"".join([data[:start], _MARK, data[end:]])
    try:
        fields = _split_object(data)
        written = _split_array(fields.get(field, b"[]"))
        if known and not (written and bytes(written.pop(0)) == _MARK):
            return None
        if not 0 < len(known) + len(written) <= _MOST_MESSAGES:
            return None
        tools = _tools(fields)
        unread = (field, "tools") if tools else (field,)
        document = {name: None if name in unread else _decode(fields[name]) for name in fields}
        new = document[field] = [_decode(each) for each in written]
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        return None
    if is_too_deep(document) or not _are_objects(new):
        return None
    history = [*known, *map(Message, new, map(Raw.copy, written))]
    document[field] = history
    if tools:
        document["tools"] = list(tools)
    return Read(document, history, end - start)


def _tools(fields: dict[str, Raw]) -> Sequence[Message]:
    """All rollouts of an agent send the same ones. Empty if they are to be parsed as any field."""
    written = fields.get("tools")
    if written is None or len(written) > _LARGEST_TOOLS:
        return ()
    return _shared_tools(bytes(written))


@lru_cache(_MOST_TOOLS)
def _shared_tools(written: bytes) -> Sequence[Message]:
    tools = _decode(written)
    if type(tools) is not list or not _are_objects(tools) or is_too_deep({"tools": tools}):
        return ()
    return list(map(Message, tools)) if len(tools) <= _MOST_MESSAGES else ()


def _are_objects(items: list[object]) -> bool:
    return all(type(item) is dict for item in items)


def _find(data: bytes, earlier: Sequence[Message]) -> _Found:
    """The longest start of `earlier` that these bytes hold in a row, and where."""
    first = earlier[0].json
    assert first
    start = data.find(first)
    if start < 0:
        return _Found()
    end = start + len(first)
    separator = b", " if data.startswith(b", ", end) else b","
    count = 1
    for message in earlier[1:]:
        written = message.json
        assert written
        at = end + len(separator)
        if not (data.startswith(separator, end) and data.startswith(written, at)):
            break
        end = at + len(written)
        count += 1
    return _Found(earlier[:count], start, end)
