"""JSON in and out: msgspec for speed, and the standard library for what only it accepts."""

import json
from typing import Any

import msgspec

Json = dict[str, Any]

_LARGEST = 1 << 40  # beyond any limit or count, and within what every format can hold
_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode


def loads(data: bytes | str) -> Any:
    """Parse what vLLM would parse, which includes NaN and lone surrogates. Raises ValueError."""
    try:
        try:
            return _decode(data)
        except (msgspec.MsgspecError, UnicodeError):
            return json.loads(data)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def dumps(value: Any, *, valid_unicode: bool = False) -> bytes:
    """Valid JSON: NaN becomes null. A lone surrogate stays escaped, or becomes a question mark."""
    try:
        return _encode(value)
    except UnicodeEncodeError:
        finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
        return json.dumps(finite, ensure_ascii=not valid_unicode).encode(errors="replace")


def valid_text(text: str) -> str:
    """Text that can be stored and logged: a lone surrogate becomes a question mark."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def whole_number(value: object) -> int | None:
    """Read a number as a server's validation does, where "2" and 2.0 are 2."""
    if isinstance(value, str):
        try:
            value = float(value)
        except ValueError:
            return None
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return max(-_LARGEST, min(int(value), _LARGEST))
    return None
