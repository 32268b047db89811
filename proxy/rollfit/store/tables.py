"""Every write to the store. Runs on the writer's thread, inside its transaction."""

import sqlite3
import time
from typing import NamedTuple

import msgspec
import zstandard

from rollfit.core.errors import ConflictError
from rollfit.core.record import Call, Rollout
from rollfit.store.codec import Codec
from rollfit.store.delta import Delta, Prefixes

OF_ATTEMPT = "WHERE rollout_id = ? AND attempt_id = ?"

_INSERT_CALL = f"INSERT INTO calls VALUES (NULL{', ?' * 16})"

# Which of an attempt's large values: the column, the rollout's id and the attempt's.
_Chain = tuple[str, str, str]


class NewCall(NamedTuple):
    """A call as it is written: its two large fields stay JSON, outside `call`."""

    call: Call
    prompt_ids: bytes | None = None
    request: bytes | None = None
    digest: int = 0
    retry_count: int = 0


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

    def insert(self, new: NewCall) -> None:
        call = new.call
        deltas: dict[_Chain, Delta] = {}
        ids_base, ids_keep, ids = self._split("ids", new.prompt_ids, call, deltas)
        request_base, request_keep, request = self._split("request", new.request, call, deltas)
        row = (
            call.id,
            call.rollout_id,
            call.attempt_id or "",
            call.mode,
            call.timing.started_at,
            call.is_drop,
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
        )
        seq = self.db.execute(_INSERT_CALL, row).lastrowid or 0
        for chain, delta in deltas.items():
            self._prefixes.remember(chain, seq, delta)

    def _split(
        self, column: str, value: bytes | None, call: Call, deltas: dict[_Chain, Delta]
    ) -> tuple[int | None, int, bytes | None]:
        """A value as its base, the bytes of that which it keeps, and the rest, compressed.

        What later values can build on is added to `deltas`, to remember once the row has a `seq`.
        """
        if value is None:
            return None, 0, None
        if call.rollout_id is None:
            return None, 0, self._compress(value)
        chain = (column, call.rollout_id, call.attempt_id or "")
        delta = deltas[chain] = self._prefixes.match(chain, value)
        return delta.base, delta.keep, self._compress(value[delta.keep :])

    def calls_with_digest(
        self, rollout_id: str, attempt_id: str | None, *digests: int
    ) -> list[EarlierCall]:
        """The attempt's calls that have any of these digests, oldest first."""
        marks = ", ".join("?" * len(digests))
        rows = self.db.execute(
            "SELECT id, retry_count, retry_of, is_drop FROM calls "
            f"{OF_ATTEMPT} AND digest IN ({marks}) ORDER BY seq",
            (rollout_id, attempt_id or "", *digests),
        )
        return [EarlierCall(*row) for row in rows]

    def finish(self, rollout: Rollout) -> tuple[str | None, int]:
        """Returns the attempt that was finished and its number of calls."""
        attempt_id = rollout.attempt_id
        if attempt_id is None:
            attempt_id = self._only_attempt(rollout.rollout_id)
        attempt = (rollout.rollout_id, attempt_id)
        asked = (rollout.group_id, rollout.step, rollout.reward)
        self.db.execute(
            "INSERT OR IGNORE INTO rollouts "
            "SELECT NULL, ?, ?, ?, ?, ?, ?, coalesce(max(seq), 0) FROM calls",
            (*attempt, *asked, time.time()),
        )
        query = f"SELECT group_id, step, reward, last_call FROM rollouts {OF_ATTEMPT}"
        group_id, step, reward, last_call = self.db.execute(query, attempt).fetchone()
        if (group_id, step, reward) != asked:
            raise ConflictError(
                f"Rollout {rollout.rollout_id!r} was already finished with group_id {group_id!r}, "
                f"step {step} and reward {reward}. Give each episode its own rollout id, or "
                "each try its own attempt id."
            )
        query = f"SELECT count(*) FROM calls {OF_ATTEMPT} AND seq <= ?"
        (calls,) = self.db.execute(query, (*attempt, last_call)).fetchone()
        return attempt_id or None, calls

    def _only_attempt(self, rollout_id: str) -> str:
        query = "SELECT DISTINCT attempt_id, mode FROM calls WHERE rollout_id = ?"
        rows = self.db.execute(query, (rollout_id,)).fetchall()
        # A judge's calls often name the rollout but no attempt.
        attempts: list[str] = [attempt for attempt, mode in rows if mode == "train"]
        if not attempts:
            attempts = [attempt for attempt, _ in rows]
        if not attempts:
            return ""
        if len(attempts) > 1:
            raise ConflictError(
                f"Rollout {rollout_id!r} has {len(attempts)} attempts, and attempts never merge. "
                'Name the one to finish in attempt_id ("" for calls that named none).'
            )
        return attempts[0]

    def remove(self, rollout_id: str, attempt_id: str) -> int:
        """Remove one attempt whole, since its prompts build on each other. Returns its calls."""
        attempt = (rollout_id, attempt_id)
        for column in ("ids", "request"):
            self._prefixes.forget((column, rollout_id, attempt_id))
        self.db.execute(f"DELETE FROM rollouts {OF_ATTEMPT}", attempt)
        return self.db.execute(f"DELETE FROM calls {OF_ATTEMPT}", attempt).rowcount

    def set_state(self, name: str, value: object) -> None:
        self.db.execute("REPLACE INTO state VALUES (?, ?)", (name, msgspec.json.encode(value)))

    def state(self, name: str) -> object:
        row = self.db.execute("SELECT value FROM state WHERE name = ?", (name,)).fetchone()
        if row is None:
            return None
        return msgspec.json.decode(row[0])

    def used_bytes(self) -> int:
        pages = self._pragma("page_count") - self._pragma("freelist_count")
        return pages * self._pragma("page_size")

    def _pragma(self, name: str) -> int:
        return int(self.db.execute(f"PRAGMA {name}").fetchone()[0])
