"""Stored calls in their packed form, made from the deltas without building each whole prompt.

The store cuts the JSON text of a prompt's ids at any byte, and the packed form cuts between ids:

    the base's text       [11,222,333,4]
    this call's           [11,222,35,66]      stored as 9 bytes kept, and the tail `5,66]`
    packed                2 ids kept, and 35 and 66 added

Each comma in the kept bytes ends a kept id, and the bytes after the last one begin the first added
id. So a call needs only the piece of earlier text in which its cut falls.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec

from rollfit.core.packed import PackedPrompt, pack_ids
from rollfit.store.damage import DamageError

_decode_ids = msgspec.json.Decoder(list[int]).decode


class StoredPrompt(NamedTuple):
    base: int | None  # the `seq` of an earlier call
    keep: int  # bytes of its text
    tail: bytes


class _Piece(NamedTuple):
    """The end of a prompt's text, from the start of an id."""

    before: "_Piece | None"  # has the text up to `start`
    start: int
    ids_before: int
    text: bytes


class Prompts:
    """Packs the prompts of one rollout in their order, beginning at any of them."""

    def __init__(self, members: Sequence[int], whole_text: Callable[[int], bytes]) -> None:
        """`members` has the `seq` of each of its calls, and `whole_text` takes one."""
        self._positions = {seq: position for position, seq in enumerate(members)}
        self._whole_text = whole_text
        self._pieces: dict[int, _Piece | None] = {}  # None where the text is no list of ids

    def pack(self, seq: int, stored: StoredPrompt) -> PackedPrompt | None:
        """None if upstream's text was no list of ids."""
        base = None
        if stored.base is None:
            piece = _whole(stored.tail)
        elif end_of_base := self._end_of(stored.base):
            base = self.position(stored.base)
            piece = _continuation(end_of_base, stored.keep, stored.tail)
        else:
            piece = _whole(self._whole_text(seq))
        added = _ids_in(piece)
        if added is None:
            self._pieces[seq] = None
            return None
        self._pieces[seq] = piece
        return PackedPrompt(base, piece.ids_before, pack_ids(added))

    def position(self, base: int) -> int:
        """In the rollout, of the call with this `seq`."""
        if base not in self._positions:
            raise DamageError("a prompt builds on a call that its rollout lacks")
        return self._positions[base]

    def _end_of(self, seq: int) -> _Piece | None:
        if seq not in self._pieces:  # it came before the first that was packed here
            piece = _whole(self._whole_text(seq))
            self._pieces[seq] = None if _ids_in(piece) is None else piece
        return self._pieces[seq]


def _whole(text: bytes) -> _Piece:
    return _Piece(None, 0, 0, text)


def _continuation(piece: _Piece, keep: int, tail: bytes) -> _Piece:
    """The text that ends in `piece`, cut after `keep` bytes, and then `tail`."""
    while piece.before and piece.start > keep:
        piece = piece.before
    cut = keep - piece.start
    last_id = piece.text.rfind(b",", 0, cut) + 1
    text = piece.text[last_id:cut] + tail
    if not last_id:
        return piece._replace(text=text)
    ids_before = piece.ids_before + piece.text.count(b",", 0, cut)
    return _Piece(piece, piece.start + last_id, ids_before, text)


def _ids_in(piece: _Piece) -> list[int] | None:
    text = piece.text
    if piece.start:
        text = b"[" + text
    try:
        return _decode_ids(text)
    except msgspec.MsgspecError:
        return None
