"""Keep the store within its limit, oldest first, and say what went."""

import sqlite3
from collections import Counter
from typing import Literal, NamedTuple

from rollfit.store.tables import OF_ATTEMPT, Tables

State = Literal["finished", "unfinished", "no_rollout"]

# An unfinished rollout this quiet has been abandoned; any other may still be running.
ABANDONED_AFTER = 24 * 3600
READ_WITHIN = 3600  # the time that the trainer gets to read a finished rollout
_ROWS_PER_PASS = 200  # calls wait behind a pass, so it is short


class Pass(NamedTuple):
    removed: Counter[State]  # calls
    resume_after: int | None  # None once the store is within its limit or nothing more may go
    over_limit: bool


def prune(tables: Tables, limit: int, now: float, after: int) -> Pass:
    db = tables.db
    removed: Counter[State] = Counter()
    query = "SELECT seq, rollout_id, attempt_id FROM calls WHERE seq > ? ORDER BY seq LIMIT ?"
    rows = db.execute(query, (after, _ROWS_PER_PASS)).fetchall()
    seen = set()
    for seq, rollout_id, attempt_id in rows:
        if tables.used_bytes() <= limit:
            return Pass(removed, resume_after=None, over_limit=False)
        attempt = (rollout_id, attempt_id)
        if rollout_id is None:
            deleted = db.execute("DELETE FROM calls WHERE seq = ?", (seq,))
            removed["no_rollout"] += deleted.rowcount
        elif attempt not in seen:
            seen.add(attempt)
            if state := _expired(db, attempt, now):
                removed[state] += tables.remove(rollout_id, attempt_id)
    over_limit = tables.used_bytes() > limit
    resume_after = None
    if over_limit and rows:
        resume_after = rows[-1][0]
    return Pass(removed, resume_after, over_limit)


def _expired(db: sqlite3.Connection, attempt: tuple[str, str], now: float) -> State | None:
    """The state of an attempt that may go, and None for one that must stay."""
    finish = db.execute(f"SELECT finished_at FROM rollouts {OF_ATTEMPT}", attempt).fetchone()
    if finish:
        if finish[0] <= now - READ_WITHIN:
            return "finished"
        return None
    (latest,) = db.execute(f"SELECT max(started_at) FROM calls {OF_ATTEMPT}", attempt).fetchone()
    if latest < now - ABANDONED_AFTER:
        return "unfinished"
    return None
