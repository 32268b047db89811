"""What damage looks like, and the account of what it cost.

Any sign of damage is a `DamageError`, and the answer to it is salvage.py, which copies what is
whole and leaves a *marker*, a row with the checksum LOST, in the place of each record that is not.
So a salvaged store is sound, and still says what it lacks. Reading a marker raises `LostError`.
"""

import sqlite3
import zlib
from collections.abc import Sequence
from itertools import islice

import msgspec
import zstandard

from rollfit.core.errors import StoreError

LOST = -1
_MOST_NAMED = 10
_DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
# SQLite's and Python's words for a garbled schema, header or text, which have no code of their own.
_DAMAGE_WORDS = ("no such ", "unsupported file format", "Could not decode to UTF-8")

_encode = msgspec.msgpack.Encoder().encode


class DamageError(StoreError):
    """Part of the file is not what was written."""


class LostError(StoreError):
    """A record, or one that it builds on, was lost to damage."""


def checksum(values: Sequence[object]) -> int:
    """The values must have the types with which SQLite gives them back."""
    return zlib.crc32(_encode(values))


def is_damage(error: BaseException) -> bool:
    """Whether an error from SQLite, or from decoding one of its rows, means a damaged file."""
    if isinstance(error, sqlite3.Error):
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        return code in _DAMAGE_CODES or str(error).startswith(_DAMAGE_WORDS)
    # SQLite's message can quote the garbage, which Python then fails to decode.
    return isinstance(
        error, DamageError | UnicodeDecodeError | zstandard.ZstdError | msgspec.DecodeError
    )


class DamageReport:
    """What a reader has met so far. Each record counts once, however often it was asked for."""

    def __init__(self) -> None:
        self.cause: str | None = None  # why the file had to be salvaged
        self.calls: dict[int, str | None] = {}  # by cursor, the rollout id if it is known
        self.finishes: dict[int, str] = {}  # by cursor, the rollout id
        self.turns: dict[int, int] = {}  # by a finished rollout's cursor, the calls that it lacks
        self.files: dict[str, str] = {}  # by SHA-256, the id of a rollout that names it
        self._incomplete: dict[str, None] = {}

    def add_incomplete(self, cursor: int, rollout_id: str, calls: int) -> None:
        self.turns[cursor] = calls
        self._incomplete[rollout_id] = None

    def lines(self) -> list[str]:
        """Sentences for a person, and none if nothing was wrong."""
        lines = []
        if self.cause:
            lines.append(f"{self.cause}. All that is whole in it was read.")
        if self.calls:
            line = f"Calls lost to damage, or built on a lost one: {len(self.calls)}"
            if known := [name for name in self.calls.values() if name is not None]:
                line += f", in the rollouts {_named(known)}"
            lines.append(f"{line}.")
        if self.turns:
            lines.append(
                "Finished rollouts that lack a call, and so are not trained on: "
                f"{len(self.turns)} ({_named(list(self._incomplete))})."
            )
        if self.files:
            lines.append(
                f"Files lost to damage, such as images: {len(self.files)}, in the rollouts "
                f"{_named(list(self.files.values()))}. No turn that needs one is trained on."
            )
        if self.finishes:
            lines.append(
                "Rollouts whose finish and reward are lost to damage: "
                f"{len(self.finishes)} ({_named(list(self.finishes.values()))})."
            )
        return lines


def _named(rollout_ids: Sequence[str]) -> str:
    distinct = dict.fromkeys(rollout_ids)
    names = ", ".join(map(repr, islice(distinct, _MOST_NAMED)))
    if len(distinct) > _MOST_NAMED:
        return f"{names} and {len(distinct) - _MOST_NAMED} more"
    return names
