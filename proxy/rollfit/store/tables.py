"""Write calls and the gateway's state. Runs on the writer's thread, inside its transaction."""

import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import zstandard
from cachetools import LRUCache

from rollfit.core.record import Call
from rollfit.store.damage import DamageError, checksum
from rollfit.store.delta import Delta, Prefixes
from rollfit.store.rows import (
    INSERT_CALL,
    Codec,
    select_calls,
)

OF_EPISODE = "WHERE rollout_id = ? AND attempt_id = ? AND era = ?"
_MOST_COUNTED = 32_768  # episodes


class EpisodeKey(NamedTuple):
    """One attempt, apart from any that had its ids before a discard. See schema.py."""

    rollout_id: str
    attempt_id: str  # '' for none
    era: int


_Chain = tuple[str, EpisodeKey]  # which of an episode's large values, by its column


class NewCall(NamedTuple):
    """A call as it is written: its two large fields stay JSON, outside `call`."""

    call: Call
    prompt_ids: bytes | None = None
    request: bytes | None = None
    digest: int = 0
    retry_count: int = 0
    era: int = 0


class EarlierCall(NamedTuple):
    """An earlier sending of the same body, which a retry may supersede."""

    id: str
    retry_count: int
    retry_of: str | None
    is_drop: bool


class Tables:
    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db
        self._compress = zstandard.ZstdCompressor(level=1).compress
        self._codec = Codec()
        self.forget_prefixes()

    def forget_prefixes(self) -> None:
        """After a rollback: the rows that they point to may never have been written."""
        self._prefixes = Prefixes()
        self._inserted: LRUCache[EpisodeKey, int] = LRUCache(_MOST_COUNTED)

    def insert(self, new: NewCall) -> None:
        call = new.call
        deltas: dict[_Chain, Delta] = {}
        ids_base, ids_keep, ids = self._split("ids", new.prompt_ids, new, deltas)
        request_base, request_keep, request = self._split("request", new.request, new, deltas)
        row = (
            call.id,
            call.rollout_id,
            call.attempt_id or "",
            call.mode,
            float(call.timing.started_at),
            int(call.is_drop),
            call.retry_of,
            new.retry_count,
            new.digest,
            ids_base,
            ids_keep,
            request_base,
            request_keep,
            ids,
            request,
            self._codec.encode(call),
            new.era,
        )
        seq = self.db.execute(INSERT_CALL, (None, *row, checksum(row))).lastrowid or 0
        for chain, delta in deltas.items():
            self._prefixes.remember(chain, seq, delta)
        if call.rollout_id is not None:
            episode = EpisodeKey(call.rollout_id, call.attempt_id or "", new.era)
            self._inserted[episode] = self._inserted.get(episode, 0) + 1

    def check_count(self, episode: EpisodeKey, calls: int) -> None:
        """An index has no checksum, and a garbled one can hide a call from its rollout's finish."""
        if calls < self._inserted.pop(episode, 0):
            raise DamageError("the index lacks calls that were written")

    def _split(
        self, column: str, value: bytes | None, new: NewCall, deltas: dict[_Chain, Delta]
    ) -> tuple[int | None, int, bytes | None]:
        """A value as its base, the bytes of that which it keeps, and the rest, compressed.

        What later values can build on is added to `deltas`, to remember once the row has a `seq`.
        """
        if value is None:
            return None, 0, None
        if new.call.rollout_id is None:
            return None, 0, self._compress(value)
        chain = (column, EpisodeKey(new.call.rollout_id, new.call.attempt_id or "", new.era))
        delta = deltas[chain] = self._prefixes.match(chain, value)
        return delta.base, delta.keep, self._compress(value[delta.keep :])

    def calls_with_digest(self, episode: EpisodeKey, *digests: int) -> list[EarlierCall]:
        """The episode's calls that have any of these digests, oldest first."""
        marks = ", ".join("?" * len(digests))
        rows = self.db.execute(
            "SELECT id, retry_count, retry_of, is_drop FROM calls "
            f"{OF_EPISODE} AND digest IN ({marks}) ORDER BY seq",
            (*episode, *digests),
        )
        return [EarlierCall(*row) for row in rows]

    def call(self, condition: str, *arguments: object) -> Call | None:
        """The first that this SQL selects, without its prompt ids and its request."""
        return next(self._records(f"WHERE {condition} LIMIT 1", arguments), None)

    def calls(self, episode: EpisodeKey) -> Iterator[Call]:
        """Oldest first, and likewise without those two."""
        return self._records(f"{OF_EPISODE} ORDER BY seq", episode)

    def latest_calls(self, episode: EpisodeKey, most: int) -> Iterator[Call]:
        """The same, newest first."""
        return self._records(f"{OF_EPISODE} ORDER BY seq DESC LIMIT {most}", episode)

    def _records(self, clauses: str, arguments: Sequence[object]) -> Iterator[Call]:
        rows = select_calls(self.db, clauses, *arguments)
        return (row.call(self._codec) for row in rows if not row.is_marker)

    def suspect(self, episode: EpisodeKey) -> None:
        """Note that a lost call may have been this unfinished episode's."""
        self.set_state(_suspicion(episode), True)

    def is_suspect(self, episode: EpisodeKey) -> bool:
        return bool(self.state(_suspicion(episode)))

    def clear_suspicion(self, episode: EpisodeKey) -> None:
        self.db.execute("DELETE FROM state WHERE name = ?", (_suspicion(episode),))

    def remove(self, episode: EpisodeKey) -> int:
        """Remove an episode whole, since its prompts build on each other. Returns its calls."""
        for column in ("ids", "request"):
            self._prefixes.forget((column, episode))
        self._inserted.pop(episode, None)
        self.clear_suspicion(episode)
        query = "DELETE FROM openings WHERE rollout_id = ? AND '' = ? AND era = ?"
        self.db.execute(query, episode)
        self.db.execute(f"DELETE FROM rollouts {OF_EPISODE}", episode)
        return self.db.execute(f"DELETE FROM calls {OF_EPISODE}", episode).rowcount

    def set_state(self, name: str, value: object) -> None:
        self.db.execute("REPLACE INTO state VALUES (?, ?)", (name, msgspec.json.encode(value)))

    def state(self, name: str) -> Any:
        row = self.db.execute("SELECT value FROM state WHERE name = ?", (name,)).fetchone()
        if row is None:
            return None
        return msgspec.json.decode(row[0])

    def used_bytes(self) -> int:
        pages = self._pragma("page_count") - self._pragma("freelist_count")
        return pages * self._pragma("page_size")

    def _pragma(self, name: str) -> int:
        return int(self.db.execute(f"PRAGMA {name}").fetchone()[0])


def _suspicion(episode: EpisodeKey) -> str:
    return f"suspect:{msgspec.json.encode(episode).decode()}"
