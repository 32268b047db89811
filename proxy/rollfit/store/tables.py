"""Write calls and the gateway's state. Runs on the writer's thread, inside its transaction."""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import zstandard
from cachetools import LRUCache

from rollfit.core.media import Media, PackedMedia, media_of, pack_media
from rollfit.core.packed import files_named
from rollfit.core.record import Call
from rollfit.store import delta, files
from rollfit.store.damage import DamageError, LostError, checksum
from rollfit.store.delta import Base, Texts
from rollfit.store.media import StoredMedia
from rollfit.store.rows import (
    INSERT_CALL,
    CallRow,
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


class NewCall(NamedTuple):
    """A call as it is written: its two large fields stay JSON, outside `call`."""

    call: Call
    prompt_ids: bytes | None = None
    request: bytes | None = None
    digest: int = 0
    retry_count: int = 0
    era: int = 0
    ids_base: Base | None = None
    request_base: Base | None = None
    files: Mapping[str, bytes] = {}  # by SHA-256: those of the call's that the store may lack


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
        self._decompress = zstandard.ZstdDecompressor().decompress
        self._first_written: int | None = None  # the `seq` of the first call that was inserted here
        self.forget_counts()

    def forget_counts(self) -> None:
        """After a rollback, some of the calls that were remembered are not in the store."""
        self._inserted: LRUCache[EpisodeKey, int] = LRUCache(_MOST_COUNTED)
        self._media = StoredMedia(lambda seq: self._row(seq).decode(self._codec).media)

    def insert(self, new: NewCall) -> None:
        call = new.call
        episode = None
        if call.rollout_id is not None:
            episode = EpisodeKey(call.rollout_id, call.attempt_id or "", new.era)
        ids_base, ids_keep, ids = self._split("ids", new.prompt_ids, episode, new.ids_base)
        request_base, request_keep, request = self._split(
            "request", new.request, episode, new.request_base
        )
        media = self._packed_media(call, ids_base)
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
            self._codec.encode(call, media),
            new.era,
        )
        values = (None, *row, checksum(row))
        named = files_named(call, media)
        if named or new.files:
            seq = self._insert_with_files(values, episode, named, new.files)
        else:
            seq = self.db.execute(INSERT_CALL, values).lastrowid or 0
        if media:
            self._media.remember(seq, media_of(call), instead_of=ids_base)
        self._first_written = self._first_written or seq
        if episode is not None:
            self._inserted[episode] = self._inserted.get(episode, 0) + 1

    def _packed_media(self, call: Call, base: int | None) -> PackedMedia | None:
        """Against the base of its ids, so that the call depends on no further row."""
        if not (call.images or call.media):
            return None
        return pack_media(media_of(call), base, self._media.whole(base) if base else Media())

    def _insert_with_files(
        self,
        values: Sequence[object],
        episode: EpisodeKey | None,
        named: Sequence[str],
        given: Mapping[str, bytes],
    ) -> int:
        """A lone insert runs in no transaction, and a call must not be there without its files."""
        self.db.execute("SAVEPOINT with_files")
        try:
            user = seq = self.db.execute(INSERT_CALL, values).lastrowid or 0
            if episode:
                query = f"SELECT min(seq) FROM calls {OF_EPISODE}"
                (user,) = self.db.execute(query, episode).fetchone()
            files.add(self.db, user, named, given)
        except Exception:
            if self.db.in_transaction:  # a full disk has rolled it back already
                self.db.execute("ROLLBACK TO with_files")
            raise
        finally:
            if self.db.in_transaction:
                self.db.execute("RELEASE with_files")
        return seq

    def check_count(self, episode: EpisodeKey, calls: int) -> None:
        """An index has no checksum, and a garbled one can hide a call from its rollout's finish."""
        if calls < self._inserted.pop(episode, 0):
            raise DamageError("the index lacks calls that were written")

    def _split(
        self, column: str, value: bytes | None, episode: EpisodeKey | None, base: Base | None
    ) -> tuple[int | None, int, bytes | None]:
        """A value as the `seq` of its base, the bytes of that which it keeps, and the rest."""
        if value is None:
            return None, 0, None
        if episode and base and self._first_written:
            # The base's write may have failed, or have been made again without this value. And a
            # row from before a repair may build on a lost one.
            is_usable = f"{column} NOTNULL AND seq >= {self._first_written}"
            seq = self._seq_of(episode, base.call_id, is_usable)
            if seq is not None:
                return seq, base.keep, self._compress(value[base.keep :])
        return None, 0, self._compress(value)

    def _seq_of(self, episode: EpisodeKey, call_id: str, condition: str = "TRUE") -> int | None:
        query = f"SELECT seq FROM calls {OF_EPISODE} AND id = ? AND {condition} ORDER BY seq DESC"
        row = self.db.execute(f"{query} LIMIT 1", (*episode, call_id)).fetchone()
        return None if row is None else int(row[0])

    def texts(self, episode: EpisodeKey, call_id: str) -> Texts:
        """Each is None if the store does not have it."""
        seq = self._seq_of(episode, call_id)
        if seq is None:
            return Texts()
        try:
            ids = delta.whole("ids", seq, self._row, self._decompress)
            request = delta.whole("request", seq, self._row, self._decompress)
        except LostError:
            return Texts()
        return Texts(ids or None, request or None)

    def _row(self, seq: int | None) -> CallRow:
        rows = select_calls(self.db, "WHERE seq = ?", seq)
        if not rows or rows[0].is_marker:
            raise LostError("A call was lost when the store was damaged.")
        return rows[0]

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
        """The first that this SQL selects, without its prompt ids, its request and its media."""
        return next(self._records(f"WHERE {condition} LIMIT 1", arguments), None)

    def calls(self, episode: EpisodeKey) -> Iterator[Call]:
        """Oldest first, and likewise without those three."""
        return self._records(f"{OF_EPISODE} ORDER BY seq", episode)

    def _records(self, clauses: str, arguments: Sequence[object]) -> Iterator[Call]:
        rows = select_calls(self.db, clauses, *arguments)
        return (row.decode(self._codec).call for row in rows if not row.is_marker)

    def suspect(self, episode: EpisodeKey) -> None:
        """Note that a lost call may have been this unfinished episode's."""
        self.set_state(_suspicion(episode), True)

    def is_suspect(self, episode: EpisodeKey) -> bool:
        return bool(self.state(_suspicion(episode)))

    def clear_suspicion(self, episode: EpisodeKey) -> None:
        self.db.execute("DELETE FROM state WHERE name = ?", (_suspicion(episode),))

    def remove(self, episode: EpisodeKey) -> int:
        """Remove an episode whole, since its prompts build on each other. Returns its calls."""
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
