"""Every write to the store. Runs on the writer's thread, inside its transaction."""

import sqlite3
import time
from typing import NamedTuple

import msgspec
import zstandard

from rollfit.core.errors import ConflictError
from rollfit.core.record import Call, Rollout
from rollfit.store.codec import Codec
from rollfit.store.delta import Prefixes


class Entry(NamedTuple):
    """A call as it is written: its two large fields stay JSON, outside `call`."""

    call: Call
    prompt_ids: bytes | None = None
    request: bytes | None = None
    digest: int = 0
    retry_count: int = 0


class Sent(NamedTuple):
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

    def insert(self, entry: Entry) -> None:
        call, attempt = entry.call, entry.call.attempt_id or ""
        record = self._codec.encode(call)
        links: list[int | None] = []
        tails, deltas = [], {}
        for column, value in (("ids", entry.prompt_ids), ("request", entry.request)):
            base, keep = None, 0
            if value is not None and call.rollout_id is not None:
                key = (column, call.rollout_id, attempt)
                base, keep, _ = deltas[key] = self._prefixes.match(key, value)
            links += [base, keep]
            tails.append(None if value is None else self._compress(value[keep:]))
        head = (call.id, call.rollout_id, attempt, call.mode, call.timing.started_at, call.is_drop)
        row = (*head, call.retry_of, entry.retry_count, entry.digest, *links, *tails, record)
        seq = self.db.execute(f"INSERT INTO calls VALUES (NULL{', ?' * len(row)})", row).lastrowid
        for key, delta in deltas.items():
            self._prefixes.remember(key, seq or 0, delta)

    def sent(self, rollout_id: str, attempt_id: str | None, *digests: int) -> list[Sent]:
        rows = self.db.execute(
            "SELECT id, retry_count, retry_of, is_drop FROM calls "
            "WHERE rollout_id = ? AND attempt_id = ? AND digest IN (?, ?) ORDER BY seq",
            (rollout_id, attempt_id or "", *digests),
        )
        return [Sent(*row) for row in rows]

    def finish(self, rollout: Rollout) -> tuple[str | None, int]:
        """Returns the attempt that was finished and its number of calls."""
        name = rollout.rollout_id
        attempt = self._only_attempt(name) if rollout.attempt_id is None else rollout.attempt_id
        asked = (rollout.group_id, rollout.step, rollout.reward)
        where = "WHERE rollout_id = ? AND attempt_id = ?"
        self.db.execute(
            "INSERT OR IGNORE INTO rollouts "
            "SELECT NULL, ?, ?, ?, ?, ?, ?, coalesce(max(seq), 0) FROM calls",
            (name, attempt, *asked, time.time()),
        )
        query = f"SELECT group_id, step, reward, last_call FROM rollouts {where}"
        *stored, last_call = self.db.execute(query, (name, attempt)).fetchone()
        if tuple(stored) != asked:
            raise ConflictError(
                f"Rollout {name!r} was already finished with group_id {stored[0]!r}, step "
                f"{stored[1]} and reward {stored[2]}. Give each episode its own rollout id, or "
                "each try its own attempt id."
            )
        query = f"SELECT count(*) FROM calls {where} AND seq <= ?"
        return attempt or None, self.db.execute(query, (name, attempt, last_call)).fetchone()[0]

    def _only_attempt(self, rollout_id: str) -> str:
        query = "SELECT DISTINCT attempt_id, mode FROM calls WHERE rollout_id = ?"
        rows = self.db.execute(query, (rollout_id,)).fetchall()
        # A judge's calls often name the rollout but no attempt.
        attempts: list[str] = [attempt for attempt, mode in rows if mode == "train"]
        attempts = attempts or [attempt for attempt, _ in rows] or [""]
        if len(attempts) > 1:
            raise ConflictError(
                f"Rollout {rollout_id!r} has {len(attempts)} attempts, and attempts never merge. "
                'Name the one to finish in attempt_id ("" for calls that named none).'
            )
        return attempts[0]

    def remove(self, rollout_id: str, attempt_id: str) -> int:
        """Remove one attempt whole, since its prompts build on each other. Returns its calls."""
        key, where = (rollout_id, attempt_id), "WHERE rollout_id = ? AND attempt_id = ?"
        for column in ("ids", "request"):
            self._prefixes.forget((column, *key))
        self.db.execute(f"DELETE FROM rollouts {where}", key)
        return self.db.execute(f"DELETE FROM calls {where}", key).rowcount

    def set_state(self, name: str, value: object) -> None:
        self.db.execute("REPLACE INTO state VALUES (?, ?)", (name, msgspec.json.encode(value)))

    def state(self, name: str) -> object:
        row = self.db.execute("SELECT value FROM state WHERE name = ?", (name,)).fetchone()
        return msgspec.json.decode(row[0]) if row else None

    def used_bytes(self) -> int:
        pages, free, size = (
            int(self.db.execute(f"PRAGMA {name}").fetchone()[0])
            for name in ("page_count", "freelist_count", "page_size")
        )
        return (pages - free) * size
