"""A prompt is stored as the bytes that it shares with an earlier one of its episode, plus the rest.

Agents resend their whole history, so whole prompts would grow with the square of an episode's
length. Ids stay the JSON text that upstream sent, which spares decoding them on every call:

    call 1    [11,222,333]
    call 2    [11,222,333,4,55]    stored as: call 1, 11 bytes kept, and the tail `,4,55]`

Under --store-text a request is stored in the same way. The gateway chooses each base.
"""

from collections.abc import Callable
from typing import NamedTuple

from rollfit.store.rows import CallRow


class Base(NamedTuple):
    """The earlier call whose value a new one begins with."""

    call_id: str
    keep: int  # bytes


class Texts(NamedTuple):
    """The two values of a call that grow with every turn, as JSON."""

    ids: bytes | None = None
    request: bytes | None = None


def whole(
    column: str,
    seq: int,
    row_at: Callable[[int | None], CallRow],
    decompress: Callable[[bytes], bytes],
    known: Callable[[int], bytes | None] = lambda _: None,
) -> bytes:
    """Follow a value's bases back until all its bytes are found. `known` may have one whole."""
    base, needed, tail = row_at(seq).delta(column)
    if tail is None:
        return b""
    pieces = [decompress(tail)]
    while needed:
        if (value := known(base or 0)) is not None:
            pieces.append(value[:needed])
            break
        base, keep, tail = row_at(base).delta(column)
        if keep < needed:
            pieces.append(decompress(tail or b"")[: needed - keep])
            needed = keep
    return b"".join(reversed(pieces))
