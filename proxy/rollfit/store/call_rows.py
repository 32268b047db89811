"""A call as a row of the table `calls`."""

import sqlite3
from typing import NamedTuple

import msgspec

from rollfit.core.errors import ConfigError
from rollfit.core.record import Call
from rollfit.store.codec import Codec
from rollfit.store.damage import LOST, DamageError, checksum


class CallRow(NamedTuple):
    """The table's columns, in their order."""

    seq: int
    id: str
    rollout_id: str | None
    attempt_id: str
    mode: str  # '' in a marker
    started_at: float
    is_drop: int
    retry_of: str | None
    retry_count: int
    digest: int
    ids_base: int | None
    ids_keep: int
    request_base: int | None
    request_keep: int
    ids: bytes | None
    request: bytes | None
    record: bytes
    era: int = 0
    checksum: int | None = None  # of all but `seq`; format 1 had none

    @property
    def is_marker(self) -> bool:
        return self.checksum == LOST

    @property
    def is_garbled(self) -> bool:
        if self.checksum is None:  # zeros in a row's header make its last columns NULL
            return not isinstance(self.record, bytes)
        return self.checksum not in (LOST, checksum(self[1:-1]))

    def call(self, codec: Codec) -> Call:
        """Without its prompt ids and its request."""
        try:
            return codec.decode(self.record)
        except msgspec.ValidationError as error:
            if self.checksum is None:
                raise
            # It is as it was written, so this is no damage, and no repair would help.
            raise ConfigError(
                f"The store has a call from a newer rollfit ({error}). Upgrade this one."
            ) from None

    def delta(self, column: str) -> tuple[int | None, int, bytes | None]:
        """The base, the bytes kept of it, and the compressed rest, of `ids` or of `request`."""
        if column == "ids":
            return self.ids_base, self.ids_keep, self.ids
        return self.request_base, self.request_keep, self.request


INSERT = f"INSERT INTO calls VALUES ({', '.join('?' * len(CallRow._fields))})"
_SELECT = f"SELECT {', '.join(CallRow._fields)} FROM calls "


def select(db: sqlite3.Connection, clauses: str, *arguments: object) -> list[CallRow]:
    """Raises DamageError."""
    rows = [CallRow(*values) for values in db.execute(_SELECT + clauses, arguments)]
    if any(row.is_garbled for row in rows):
        raise DamageError("a call does not match its checksum")
    return rows


def marker(seq: int, rollout_id: str | None, attempt_id: str, era: int, now: float) -> CallRow:
    no_deltas = (None, 0, None, 0, None, None)
    return CallRow(
        seq, "", rollout_id, attempt_id, "", now, 1, None, 0, 0, *no_deltas, b"", era, LOST
    )
