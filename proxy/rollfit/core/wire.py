"""The two formats on the wire: JSON, and the server-sent events that carry it in a stream.

JSON goes through msgspec for speed, and through the standard library for what only that accepts.
"""

import json
from typing import Any

import msgspec

Json = dict[str, Any]

_LARGEST = 1 << 40  # beyond any limit or count, and within what every format can hold
_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode


def parse(data: bytes | str) -> tuple[Any, bool]:
    """The value, and whether it was strict JSON. Raises ValueError.

    Servers written in Python also accept NaN, Infinity and lone surrogates, so rollfit does too.
    """
    try:
        try:
            return _decode(data), True
        except (msgspec.MsgspecError, UnicodeError):
            return json.loads(data), False
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def loads(data: bytes | str) -> Any:
    return parse(data)[0]


def dumps(value: Any, *, valid_unicode: bool = False) -> bytes:
    """Valid JSON: NaN becomes null. A lone surrogate stays escaped, or becomes a question mark."""
    try:
        return _encode(value)
    except UnicodeEncodeError:
        text = json.dumps(value, default=_decode)  # the only other type here is msgspec.Raw
        finite = json.loads(text, parse_constant=lambda _: None)
        return json.dumps(finite, ensure_ascii=not valid_unicode).encode(errors="replace")


def dumps_as_python(value: Any) -> bytes:
    """JSON as Python's servers read it, which keeps an infinite logit bias."""
    return json.dumps(value, default=_decode).encode()


def compact_ids(ids: bytes) -> bytes:
    """A JSON array of numbers, without any white space."""
    return ids.translate(None, b" \t\r\n")


def valid_text(text: str) -> str:
    """Text that can be stored and logged: a lone surrogate becomes a question mark."""
    if text.isascii():
        return text
    return text.encode(errors="replace").decode()


def whole_number(value: object) -> int | None:
    """Read a number as a server's validation does, where "2" and 2.0 are 2."""
    if isinstance(value, str):
        try:
            value = float(value)
        except ValueError:
            return None
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, int):
        return max(-_LARGEST, min(int(value), _LARGEST))
    return None


def is_true(value: object) -> bool:
    """Read a boolean as a server's validation does, where "yes" and 1 are true."""
    if isinstance(value, str):
        return value.lower() in ("1", "true", "t", "yes", "y", "on")
    return value == 1


# Server-sent events. They stay bytes: text splitters also split on U+2028, which JSON may hold.

SSE_DONE = b"[DONE]"
SSE_KEEP_ALIVE = b": keep-alive\n\n"  # a comment, which clients skip


def sse_event(data: bytes, name: str | None = None) -> bytes:
    body = b"data: " + data.replace(b"\n", b"\ndata: ") + b"\n\n"
    return body if name is None else b"event: " + name.encode() + b"\n" + body


class SseParser:
    """Gives each event's data. However the bytes are split, the events are the same."""

    def __init__(self) -> None:
        self._partial: list[bytes] = []
        self._data: list[bytes] = []
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[bytes]:
        if not chunk:
            return []
        if self._after_cr and chunk.startswith(b"\n"):
            chunk = chunk[1:]
        self._after_cr = chunk.endswith(b"\r")
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *lines, rest = chunk.split(b"\n")
        if lines and self._partial:
            lines[0] = b"".join([*self._partial, lines[0]])
            self._partial.clear()
        if rest:
            self._partial.append(rest)
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[6:] if line.startswith(b"data: ") else line[5:])
            elif not line and self._data:
                events.append(b"\n".join(self._data))
                self._data.clear()
        return events
